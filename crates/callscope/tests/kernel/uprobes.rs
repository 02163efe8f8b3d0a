//! The uprobe engine, against the cases' expected trees and against the patch engine.

use callscope_testkit::{Guest, Scratch, Trace, on_current_kernels, root};
use serde_json::Value;

use crate::{AWAIT, path_to, with_program};

/// Checks the first optimised build of each case. They are built here, as the guest is slow.
fn check_cases(guest: Guest, names: &[&str]) {
    let scratch = Scratch::empty();
    let tests = root().join("tests");
    scratch.sh(&format!("cp {0}/run-cases {0}/cases/t.h .", tests.display()));
    for name in names {
        scratch.sh(&format!("cp -R {}/cases/{name} .", tests.display()));
        let path = format!("{name}/case.toml");
        let mut case: toml::Table = scratch.read(&path).parse().unwrap();
        let mut builds = case["builds"].as_array().unwrap().iter().filter_map(|it| it.as_str());
        let build = builds.find(|build| !build.contains("-O0")).unwrap();
        scratch.sh(&format!("cd {name} && cp ../t.h . && {build}"));
        case["builds"] = vec!["chmod +x prog"].into();
        scratch.write(&path, case.to_string());
    }
    let report =
        guest.sh(&scratch, "CASE_TIME_LIMIT=600 python3 run-cases callscope . --engine uprobe");
    assert_eq!(report, format!("{} passed, 0 failed\n", names.len()));
}

/// The events, less what differs from run to run.
fn tree(trace: &Trace) -> Vec<Value> {
    let mut events = trace.events.clone();
    for event in &mut events {
        let event = event.as_object_mut().unwrap();
        event.retain(|key, _| !["time_ns", "duration_ns", "pid", "tid"].contains(&key.as_str()));
    }
    events
}

on_current_kernels! {
    fn programs_that_uretprobes_break_run_and_are_traced(guest) {
        check_cases(guest, &[
            "cxx_exceptions", "deep_recursion", "backtrace", "tail_calls", "go_stack_growth",
            "fork_exec", "untouched_page",
        ]);
    }

    /// The program's output shows whether its AVX instructions ran, which a uprobe would skip.
    fn the_tree_is_that_of_the_patch_engine(guest) {
        let scratch = with_program("engines");
        let probes = "-t outer 'leaf $stack counter' '*'";
        let run = |engine| guest.trace(&scratch, &format!("trace --engine {engine} {probes} -- ./engines"));
        let patched = run("patch");
        let uprobed = run("uprobe");
        assert_eq!((&*patched.run.stdout, &*uprobed.run.stdout), ("255 7\n", "255 7\n"));
        let mut wanted = tree(&patched);
        let mut got = tree(&uprobed);
        for events in [&mut wanted, &mut got] {
            events.retain(|event| event["function"].as_str().is_some_and(|it| it != "half" && it != "fill"));
            // Whether the C library's frames can be named depends on when its address is learnt.
            for stack in events.iter_mut().filter_map(|event| event.pointer_mut("/args/$stack")) {
                stack.as_array_mut().unwrap().truncate(2);
            }
        }
        assert_eq!(got, wanted);
        let skipped = &uprobed.summary()["skipped"][0];
        assert!(skipped["function"] == "fill" && skipped["reason"] == "unsupported", "{skipped}");
        assert_eq!(patched.of("call", "half")[0]["args"]["value"].to_string(), "14.0");
        assert!(uprobed.of("call", "half")[0]["args"]["value"]["unavailable"].is_string());
    }

    fn a_uprobe_trigger_gates_kernel_probes(guest) {
        let trace = guest.trace(
            &with_program("engines"),
            "trace --engine uprobe -t outer 'syscall:*' kernel:__task_pid_nr_ns -- ./engines",
        );
        assert_eq!(path_to(&trace, "__task_pid_nr_ns"), ["outer", "getppid", "__task_pid_nr_ns"]);
        assert_eq!(trace.summary()["calls"], 3);
    }

    /// One process was running before the trace began, and the other starts during it.
    fn every_process_that_runs_a_file_is_seen(guest) {
        let trace = guest.trace(&with_program("waiter"), &format!(r#"{AWAIT}
            mkfifo go; ./waiter 1 < go > ready & early=$!
            exec 3> go; await test -s ready
            callscope trace --format json -o "$events" -a './waiter!work' 2> log 3>&- & tracer=$!
            await grep -q 'every process' log
            exec 3>&-; wait $early
            ./waiter 2 > /dev/null & late=$!; wait $late
            kill -INT $tracer; wait $tracer; echo $early 1 $late 2"#));
        let seen = |call: &&Value| format!("{} {}", call["pid"], call["args"]["number"]);
        let seen: Vec<String> = trace.of("call", "work").iter().map(seen).collect();
        assert_eq!(seen.join(" "), trace.run.stdout.trim());
    }

    fn a_running_process_is_traced_and_its_twin_is_not(guest) {
        let trace = guest.trace(&with_program("waiter"), &format!(r#"{AWAIT}
            mkfifo go; ./waiter 1 < go > ready & target=$!
            exec 3> go; await test -s ready
            trace --engine uprobe work -p $target 2> log 3>&- &
            await grep -q attached log
            ./waiter 2 > /dev/null; exec 3>&-; wait"#));
        assert_eq!(trace.outline(), [">work", "<work"]);
        assert_eq!(trace.of("return", "work")[0]["value"], 10);
    }
}
