//! What a trace says about a process that a signal kills.

use callscope_testkit::Scratch;
use serde_json::{Value, json};

const PROGRAM: &str = r#"#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
int get(int *p) { return *p; }
void *measure(void *text) { return (void *)strlen(text); }
int forever(int n) { return forever(n + 1) + 1; }
void leave(int signal) { _exit(3); }
int main(int argc, char **argv) {
    pthread_t thread;
    switch (*argv[1]) {
    case 't': pthread_create(&thread, 0, measure, 0); return pthread_join(thread, 0);
    case 'c': if (fork() == 0) abort(); return wait(0) < 0;
    case 'o': return forever(0);
    case 'h': signal(SIGSEGV, leave);
    }
    return get((int *)16);
}"#;

/// The exit status, the summary as text, and the crashes of a recording made with these arguments.
fn record(arguments: &str) -> (i32, String, Value) {
    let scratch = Scratch::empty();
    scratch.write("app.c", PROGRAM);
    scratch.sh("gcc -g -O0 -pthread app.c -o app");
    let run = scratch.shell(&format!("ulimit -c 0; callscope record {arguments}"));
    let summary: Value = scratch.sh("callscope replay --format json | tail -1").parse().unwrap();
    (run.status, run.stderr, summary["crashes"].clone())
}

fn functions(crash: &Value) -> Vec<&str> {
    crash["stack"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|frame| frame["function"].as_str())
        .collect()
}

#[test]
fn a_fault_has_its_signal_address_line_and_callers() {
    let (status, text, crashes) = record("-- ./app fault");
    assert_eq!(status, 128 + 11);
    assert!(text.contains("killed by SIGSEGV at address 0x10\n    in get at "), "{text}");
    let crash = &crashes[0];
    assert_eq!([&crash["signal"], &crash["address"]], [&json!("SIGSEGV"), &json!("0x10")]);
    assert_eq!(functions(crash)[..2], ["get", "main"]);
    assert_eq!([&crash["stack"][0]["line"], &crash["stack"][1]["line"]], [7, 19]);
}

#[test]
fn a_thread_crashes_in_a_library_that_has_no_probe() {
    let (_, _, crashes) = record("main --last 1M -- ./app thread");
    assert_ne!(crashes[0]["pid"], crashes[0]["tid"]);
    assert_eq!(crashes[0]["stack"][0]["object"], "libc.so.6");
    assert_eq!(crashes[0]["stack"][1]["function"], "measure");
}

#[test]
fn a_child_that_aborts_is_reported_though_the_command_succeeds() {
    let (status, _, crashes) = record("-- ./app child");
    assert_eq!(
        (status, &crashes[0]["signal"], &crashes[0]["address"]),
        (0, &json!("SIGABRT"), &Value::Null)
    );
    assert!(functions(&crashes[0]).contains(&"main"), "{crashes}");
}

#[test]
fn an_overflow_of_the_stack_shows_the_recursion() {
    let (_, _, crashes) = record("main -- ./app overflow");
    assert_eq!(functions(&crashes[0])[..100], ["forever"; 100]);
}

#[test]
fn a_fault_that_is_handled_is_no_crash() {
    let (status, _, crashes) = record("-- ./app handled");
    assert_eq!((status, crashes), (3, Value::Null));
}
