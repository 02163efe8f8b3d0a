//! Every test that traces a kernel. They are one binary so that each guest boots once.

mod answers;
mod diagnoses;
mod engine;
mod events;
mod function_graph;
mod functions;
mod kinds;
mod lines;
mod manual;
mod modules;
mod omissions;
mod plans;
mod python;
mod runner;
mod tasks;
mod triggers;
mod uprobes;
mod wakers;

use callscope_testkit::{Scratch, Trace};
use serde_json::Value;

/// Queues `refresh_vm_stats` on each processor and waits for it to run.
const REFRESH_STATS: &str = "echo 1 > /proc/sys/vm/stat_refresh";
/// A mount that calls orangefs's `service_operation`, and times out since there is no server.
const SERVERLESS_MOUNT: &str = "echo 1 > /sys/fs/orangefs/op_timeout_secs; mkdir -p /mnt/orangefs;
    mount -t pvfs2 tcp://localhost:3334/orangefs /mnt/orangefs";

/// Defines `await COMMAND...`, which repeats the command until it succeeds, or ends the script.
const AWAIT: &str =
    r#"await() { for _ in {1..3000}; do "$@" && return; sleep 0.1; done; exit 1; }"#;

/// A folder with one of the programs of `tests/fixtures/kernel`, built.
fn with_program(name: &str) -> Scratch {
    let scratch = Scratch::with_fixtures("kernel");
    scratch.sh(&format!("gcc -g -O2 -pthread -o {name} {name}.c"));
    scratch
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

/// The only event of this kind for this function.
#[track_caller]
fn only<'a>(trace: &'a Trace, kind: &str, function: &str) -> &'a Value {
    match trace.of(kind, function)[..] {
        [event] => event,
        ref all => panic!("{} {kind} events for {function}: {}", all.len(), trace.run.stderr),
    }
}

/// The functions that are open at the first call of `function`, outermost first, and then itself.
#[track_caller]
fn path_to<'a>(trace: &'a Trace, function: &str) -> Vec<&'a str> {
    let mut path = Vec::new();
    for event in trace.events.iter().filter(|event| event["event"] == "call") {
        path.truncate(event["depth"].as_u64().unwrap() as usize);
        path.push(event["function"].as_str().unwrap());
        if event["function"] == function {
            return path;
        }
    }
    panic!("{function} was not called: {}", trace.run.stderr)
}
