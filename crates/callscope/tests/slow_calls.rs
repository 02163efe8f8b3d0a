//! Keeping only the calls that turn out slow, or fail.

use callscope_testkit::Scratch;
use serde_json::Value;

/// The tests ask for calls of half a second, which no busy machine makes of the quick ones.
const SERVER: &str = r#"
#include <fcntl.h>
#include <unistd.h>
void parse(int id) {}
int query(int id) { return id == 700 ? usleep(600000) : 0; }
int handle(int id) { parse(id); query(id); return id == 30 ? -1 : 0; }
int main(void) {
    for (int id = 0; id < 20000; id++) handle(id);
    open("/", O_RDONLY);
    open("/absent", O_RDONLY);
}"#;

fn server() -> Scratch {
    let scratch = Scratch::empty();
    scratch.write("server.c", SERVER);
    scratch.sh("gcc -g -O0 server.c -o server");
    scratch
}

/// The calls that a command prints, each with its `id`.
fn calls(scratch: &Scratch, command: &str) -> String {
    let events = scratch.sh(command);
    let events = events.lines().map(|line| line.parse::<Value>().unwrap());
    let describe =
        |call: Value| format!("{}({})", call["function"].as_str().unwrap(), call["args"]["id"]);
    events.filter(|event| event["event"] == "call").map(describe).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_trace_its_recording_and_a_filter_keep_the_same_calls() {
    let scratch = server();
    let size = |file: &str| scratch.sh(&format!("wc -c <{file}")).trim().parse::<u64>().unwrap();
    scratch.sh("callscope record --no-libcalls -o whole -- ./server");
    for (options, expected, is_small) in [
        ("-t 'handle if $duration > 500ms'", "handle(700) parse(700) query(700)", true),
        ("-t 'handle if id < 99 && $retval < 0'", "handle(30) parse(30) query(30)", true),
        ("--min-time 500ms", "main(null) handle(700) query(700)", true),
        ("-D 1", "main(null)", true),
        ("'query if $duration > 0.5s'", "query(700)", false),
    ] {
        let live = format!("callscope trace --no-libcalls --format json {options} -- ./server");
        let recorded = format!(
            "callscope record --no-libcalls -o part {options} -- ./server && callscope replay part --format json"
        );
        let filtered = format!("callscope replay whole --format json {options}");
        for command in [live, recorded, filtered] {
            assert_eq!(calls(&scratch, &command), expected, "{command}");
        }
        assert!(!is_small || size("part") * 20 < size("whole"), "{options}: {}", size("part"));
    }
}

#[test]
fn a_library_function_is_a_deferred_trigger_under_any_of_its_names() {
    let scratch = server();
    for name in ["open", "open64", "__open"] {
        let command = format!(
            "callscope trace --format json -t 'libc.so.6!{name} if $retval < 0' parse -- ./server"
        );
        assert_eq!(calls(&scratch, &command).split(' ').count(), 1, "{name}");
    }
}

#[test]
fn a_duration_that_cannot_be_tested_is_refused() {
    let scratch = server();
    for probe in ["handle $duration", "server.c:6 if $duration > 1ms", "handle if $duration > %rdi"]
    {
        let run = scratch.callscope(&["trace", probe, "--", "./server"]);
        assert!(run.status == 125 && run.stderr.contains("$duration"), "{probe}: {run:?}");
    }
}
