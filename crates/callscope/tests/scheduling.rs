//! `--sched` without root. `kernel/wakers.rs` has what root adds.

use callscope_testkit::{Background, Scratch, Terminal, wait_until};
use serde_json::Value;

const MILLISECOND: u64 = 1_000_000;

fn lines(json: &str) -> Vec<Value> {
    json.lines().map(|line| line.parse().expect(line)).collect()
}

fn row(scratch: &Scratch, arguments: &str, function: &str) -> [u64; 4] {
    let rows = lines(&scratch.sh(&format!("callscope report --format json {arguments}")));
    let row = rows.iter().find(|row| row["function"] == function).expect(function);
    ["total_ns", "cpu_ns", "blocked_ns", "preempted_ns"].map(|field| row[field].as_u64().unwrap())
}

fn waits() -> (Scratch, &'static str) {
    let scratch = Scratch::with_fixtures("analysis");
    scratch.sh("gcc -g -O0 -pthread waits.c -o waits");
    let callscope = scratch.unprivileged_callscope();
    (scratch, callscope)
}

#[test]
fn a_function_that_computes_and_sleeps_is_reported_so() {
    let (scratch, callscope) = waits();
    let counted = scratch.sh(&format!("{callscope} record --sched work nap helper -- ./waits"));
    let counted: u64 = counted.trim().parse().unwrap();
    let figures @ [total, cpu, blocked, preempted] = row(&scratch, "", "work");
    assert_eq!(total, cpu + blocked + preempted);
    // A busy machine adds only to the times off the CPU. Its host can take the CPU unseen, though.
    assert!(blocked > 199 * MILLISECOND && cpu > counted * 9 / 10, "{figures:?} {counted}");
    let [total, cpu, ..] = row(&scratch, "", "nap");
    assert!(cpu < total / 2);
    assert!(row(&scratch, "", "helper")[2] > 49 * MILLISECOND);
    for filter in ["-D 1", "-e nap", "--hide nap", "--min-time 250ms"] {
        assert_eq!(row(&scratch, filter, "work"), figures, "{filter}");
    }

    let events = lines(&scratch.sh("callscope replay -t nap --format json"));
    let is_sleep = |it: &&Value| {
        it["state"] == "blocked" && it["duration_ns"].as_u64() > Some(199 * MILLISECOND)
    };
    let sleep = events.iter().find(is_sleep).expect("the sleep");
    assert!(sleep["event"] == "offcpu" && sleep["depth"] == 1 && sleep.get("waker").is_none());
    let times = events.iter().filter_map(|event| event["time_ns"].as_u64());
    assert!(times.is_sorted(), "{events:?}");
    assert!(scratch.sh("callscope replay -t nap").contains("  ~ blocked\n"));
    assert!(scratch.sh("callscope report").contains("BLOCKED  PREEMPTED"));
    Terminal::new(&scratch, 100).press("'callscope view -t nap' Enter", "~ blocked");
}

#[test]
fn a_call_that_is_not_stored_still_counts_its_sleep_for_its_caller() {
    let (scratch, callscope) = waits();
    for options in ["-D 1", "--min-time 250ms", "-t 'work if $duration > 250ms'"] {
        scratch.sh(&format!("{callscope} record --sched {options} work nap -- ./waits"));
        assert!(row(&scratch, "", "work")[2] > 199 * MILLISECOND, "{options}");
    }
}

#[test]
fn a_thread_that_shares_its_cpu_is_preempted() {
    let (scratch, callscope) = waits();
    let first_cpu = "$(grep Cpus_allowed_list /proc/self/status | grep -oE '[0-9]+' | head -n 1)";
    let both = "./waits & ./waits; wait";
    scratch.sh(&format!(
        "{callscope} record --sched 'waits!work' -- taskset -c {first_cpu} sh -c '
        while [ ! -e done ]; do :; done & ({both}); touch done; wait'"
    ));
    assert!(row(&scratch, "", "work")[3] > 20 * MILLISECOND);
}

#[test]
fn a_running_process_is_followed_until_the_detach() {
    let scratch = Scratch::empty();
    scratch.write(
        "idle.c",
        "#include <stdio.h>\n#include <sys/prctl.h>
        int next(void) { puts(\"next\"); fflush(stdout); return getchar(); }
        int main(void) { prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); while (next() != EOF) {} }",
    );
    scratch.sh("gcc -g idle.c -o idle");
    let callscope = scratch.unprivileged_callscope();
    let start = |command: String| Background::start(scratch.command("bash").args(["-c", &command]));
    let as_user = callscope.trim_end_matches("./callscope").trim_end_matches("callscope");
    let mut idle = start(format!("exec {as_user} ./idle"));
    wait_until("the program", || idle.stdout() == "next\n");
    let recorder = start(format!("exec {callscope} record --sched next -p {}", idle.pid()));
    wait_until("the attach", || recorder.stderr().contains("attached"));
    std::io::Write::write_all(idle.stdin(), b"x").unwrap();
    wait_until("the second call", || idle.stdout() == "next\nnext\n");
    std::thread::sleep(std::time::Duration::from_millis(200));
    recorder.signal("INT");
    recorder.wait().ok();
    let [_, cpu, blocked, preempted] = row(&scratch, "", "next");
    assert!(blocked + preempted > cpu && blocked > 0);
}

#[test]
fn a_trace_without_it_has_no_such_columns() {
    let scratch = Scratch::empty();
    scratch.sh("gcc -g -pthread $ROOT/examples/shop.c -o shop && callscope record nap -- ./shop 1");
    assert!(!scratch.sh("callscope report --format json").contains("cpu_ns"));
    let run = scratch.callscope(&["report", "--sort", "blocked"]);
    assert!(run.status == 125 && run.stderr.contains("--sched"), "{run:?}");
}
