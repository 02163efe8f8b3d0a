//! Forks, execs, signals and exits, and why calls end without returning.

use callscope_testkit::{Background, Scratch, Trace, callscope, wait_until};
use serde_json::{Value, json};

const PROGRAM: &str = r#"#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
static jmp_buf back;
void handler(int) {}
void *worker(void *) { return 0; }
void signals() { signal(SIGUSR1, handler); raise(SIGUSR1); }
void throws() { throw 1; }
void jumps() { longjmp(back, 1); }
void execs() { execl("/bin/sh", "sh", "-c", "exit 7", (char *)0); }
void exits() { exit(3); }
void dies() { raise(SIGTERM); }
void blocks() { puts("blocked"); fflush(stdout); getchar(); }
int crashes(int *p) { return *p; }
int main(int argc, char **argv) {
    if (argc > 1 && *argv[1] == 'b') { blocks(); return 0; }
    if (argc > 1) return crashes((int *)16);
    pthread_t thread;
    pthread_create(&thread, 0, worker, 0);
    pthread_join(thread, 0);
    signals();
    try { throws(); } catch (int) {}
    if (!setjmp(back)) jumps();
    if (!fork()) execs();
    wait(0);
    if (!fork()) dies();
    wait(0);
    exits();
}"#;

fn built() -> Scratch {
    let scratch = Scratch::empty();
    scratch.write("app.cpp", PROGRAM);
    scratch.sh("g++ -g -O0 -pthread app.cpp -o app");
    scratch
}

fn of_kind<'a>(trace: &'a Trace, kind: &str) -> Vec<&'a Value> {
    trace.events.iter().filter(|event| event["event"] == kind).collect()
}

#[test]
fn an_unwind_says_why_and_json_keeps_its_kinds_of_event() {
    let trace = built().trace(&["--no-libcalls", "--", "./app"]);
    for (function, cause) in [
        ("throws", "exception"),
        ("jumps", "longjmp"),
        ("execs", "exec"),
        ("dies", "signal"),
        ("exits", "exit"),
    ] {
        assert_eq!(trace.of("unwind", function)[0]["cause"], cause, "{function}");
    }
    for event in &trace.events {
        assert!(
            ["call", "return", "unwind", "summary"].contains(&event["event"].as_str().unwrap())
        );
    }
    assert_eq!(trace.summary()["exit"], json!({"code": 3}));
}

#[test]
fn a_recording_holds_each_milestone_at_its_place() {
    let scratch = built();
    let run = scratch.shell("callscope record --no-libcalls -- ./app");
    let trace = Trace::new(&scratch.sh("callscope replay --format json --lifecycle"), run);
    let command = &trace.events[0]["pid"];
    let forks = of_kind(&trace, "fork");
    assert_eq!([&forks[0]["pid"], &forks[1]["pid"]], [command; 2]);
    assert_eq!(of_kind(&trace, "thread")[0]["child"], trace.of("call", "worker")[0]["tid"]);

    let life_of = |pid: &Value| -> Vec<Value> {
        let own = trace.events.iter().filter(|event| event["pid"] == *pid);
        let fact = |event: &Value| {
            let field = ["argv", "code", "signal"].iter().find_map(|name| event.get(name))?;
            Some(json!([event["event"], field]))
        };
        own.filter_map(fact).collect()
    };
    assert_eq!(
        life_of(&forks[0]["child"]),
        [json!(["exec", ["sh", "-c", "exit 7"]]), json!(["exit", 7])]
    );
    assert_eq!(
        life_of(&forks[1]["child"]),
        [json!(["signal", "SIGTERM"]), json!(["exit", "SIGTERM"])]
    );
    assert_eq!(life_of(command).last(), Some(&json!(["exit", 3])));

    assert!(scratch.sh("callscope replay").contains(r#"** exec ["sh", "-c", "exit 7"]"#));
    // A condition on the result holds calls back, and the signal with them.
    for filter in ["", "'* if $duration >= 0ns'"] {
        let tree = scratch.sh(&format!(
            "callscope replay trace.callscope {filter} | grep 'app/{command} ' | cut -c23-"
        ));
        let rows: Vec<&str> =
            tree.lines().filter_map(|line| Some(line.split_once("  ")?.1)).collect();
        let at = rows.iter().position(|row| row.ends_with("signals() {")).expect(&tree);
        let indent = rows[at].len() - "signals() {".len();
        assert_eq!(&rows[at + 1][indent..], "  ** received SIGUSR1", "{tree}");
        assert!(rows[at + 2].contains("handler("), "{tree}");
        assert!(tree.contains("jumps() <unwound> by longjmp"), "{tree}");
    }
}

#[test]
fn the_summary_says_where_the_command_crashed() {
    let scratch = built();
    let run = scratch.shell("ulimit -c 0; callscope trace --format json -o events -- ./app crash");
    let trace = Trace::new(&scratch.read("events"), run);
    let exit = &trace.summary()["exit"];
    assert_eq!(
        [&exit["signal"], &exit["address"], &exit["function"]],
        ["SIGSEGV", "0x10", "crashes"]
    );
    assert_eq!(exit["line"], 18);
    assert!(exit["file"].as_str().unwrap().ends_with("app.cpp"), "{exit}");
}

#[test]
fn a_call_that_still_runs_is_ended_by_the_dump_or_the_detach() {
    let scratch = built();
    let options = ["record", "--last", "1M", "-o", "flight", "--", "./app", "block"];
    let recorder = Background::start(scratch.command(callscope()).args(options));
    wait_until("the program to block", || recorder.stdout().contains("blocked"));
    recorder.signal("USR1");
    wait_until("the dump", || scratch.shell("callscope replay flight").stdout.contains("blocks"));
    assert!(scratch.sh("callscope replay flight").contains("} blocks <unwound> by dump"));
    recorder.wait().ok();

    // The program is let go only once the trace is over.
    scratch.sh("mkfifo input");
    let script = "exec callscope trace --duration 3s -o tree -- ./app block 0<>input";
    let tracer = Background::start(scratch.command("bash").args(["-c", script]));
    wait_until("the detach", || tracer.stderr().contains("probed"));
    scratch.sh("echo >input");
    tracer.wait().ok();
    assert!(scratch.read("tree").contains("} main <unwound> by detach"));
}
