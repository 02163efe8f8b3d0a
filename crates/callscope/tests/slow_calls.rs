//! Keeping only the calls that turn out slow, or fail.

use std::net::TcpListener;

use callscope_testkit::{Background, Scratch, Trace, wait_until};
use serde_json::Value;

/// The tests ask for calls of half a second, which no busy machine makes of the quick ones. A wait
/// for room in the buffer could, so they give it one that holds the whole run.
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
    const LAUNCH: &str = "--no-libcalls --buffer 16M";
    scratch.sh(&format!("callscope record {LAUNCH} -o whole -- ./server"));
    for (options, expected, is_small) in [
        ("-t 'handle if $duration > 500ms'", "handle(700) parse(700) query(700)", true),
        ("-t 'handle if id < 99 && $retval < 0'", "handle(30) parse(30) query(30)", true),
        ("--min-time 500ms", "main(null) handle(700) query(700)", true),
        ("-D 1", "main(null)", true),
        ("'query if $duration > 0.5s'", "query(700)", false),
    ] {
        let live = format!("callscope trace {LAUNCH} --format json {options} -- ./server");
        let recorded = format!(
            "callscope record {LAUNCH} -o part {options} -- ./server && callscope replay part --format json"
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

/// The slow command sleeps for a second, which no busy machine makes of a quick one.
#[test]
fn redis_under_load_leaves_only_its_slow_command() {
    let scratch = Scratch::empty();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let start = |command: String| Background::start(scratch.command("bash").args(["-c", &command]));
    // Where Yama is on, only root could otherwise attach to it.
    scratch.write("open.c", "#include <sys/prctl.h>
        __attribute__((constructor)) void allow(void) { prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); }");
    scratch.sh("gcc -shared -fPIC open.c -o open.so");
    let redis = start(format!(
        "LD_PRELOAD=./open.so exec redis-server --bind 127.0.0.1 --port {port} --save '' --enable-debug-command local"
    ));
    wait_until("redis", || redis.stdout().contains("Ready to accept connections"));
    let load = |requests| {
        format!("redis-benchmark -h 127.0.0.1 -p {port} -n {requests} -c 4 -t set,get -q")
    };

    let mut sizes = Vec::new();
    for requests in [100, 2000] {
        // A small buffer keeps each wait for room short.
        let trigger = "-t 'call if $duration > 900ms' --on-full wait --buffer 512K";
        let recorder = start(format!("exec callscope record {trigger} -p {}", redis.pid()));
        wait_until("the attach", || recorder.stderr().contains("attached"));
        scratch.sh(&format!(
            "{0} && redis-cli -h 127.0.0.1 -p {port} debug sleep 1 && {0}",
            load(requests)
        ));
        recorder.signal("INT");
        recorder.wait().ok();
        sizes.push(scratch.join("trace.callscope").metadata().unwrap().len());

        let run = scratch.callscope(&["replay", "--format", "json"]);
        let trace = Trace::new(&run.stdout.clone(), run);
        let outline = trace.outline();
        let outermost = Vec::from_iter(outline.iter().filter(|line| !line.starts_with(' ')));
        assert_eq!(outermost, [">call", "<call"]);
        for callee in [" >debugCommand", "  >nanosleep", "  >addReply"] {
            assert!(outline.iter().any(|line| line == callee), "{callee}: {outline:#?}");
        }
        assert_eq!(trace.summary()["lost"], 0);
    }
    // Stored, the further 7,600 commands would take over a megabyte.
    assert!(sizes[1] < sizes[0] + 20_000, "{sizes:?}");
}
