//! The ids and the CPU of a thread, inlined calls, and what is said at the start of a trace.

use callscope_testkit::{Scratch, Trace};

fn with_program() -> Scratch {
    let scratch = Scratch::with_fixtures("probes");
    scratch.sh("gcc -g -O2 -pthread tasks.c -o tasks");
    scratch
}

fn trace(scratch: &Scratch, probes: &str) -> Trace {
    let run =
        scratch.shell(&format!("callscope trace --format json -o events {probes} -- ./tasks"));
    assert_eq!(run.status, 0, "{}", run.stderr);
    Trace::new(&scratch.read("events"), run)
}

#[test]
fn a_user_probe_knows_its_process_thread_and_cpu() {
    let trace = trace(&with_program(), "'work $pid $tid $cpu if $tid != $pid'");
    let [call] = trace.of("call", "work")[..] else { panic!("{:?}", trace.events) };
    let shown = ["$pid", "$tid", "$cpu"].map(|name| call["args"][name].to_string()).join(" ");
    assert_eq!(Some(&*shown), trace.run.stderr.lines().nth(1));
}

#[test]
fn inlined_calls_are_hits_with_their_arguments_unless_excluded() {
    let scratch = with_program();
    for probes in ["--inlined work", "--inlined work store"] {
        let trace = trace(&scratch, probes);
        assert_eq!(trace.outline(), [">work", " *store", "<work"].repeat(2));
        let hits = trace.of("hit", "store");
        assert!(hits.iter().zip(1..).all(|(hit, number)| hit["args"]["number"] == number));
    }
    assert_eq!(
        trace(&scratch, "--inlined work --exclude store").outline(),
        [">work", "<work"].repeat(2)
    );
}

#[test]
fn a_slip_in_a_set_that_is_off_is_reported_at_the_start() {
    let scratch = with_program();
    scratch.write("sets.toml", "sets.good.probes = ['work']\nsets.bad.probes = ['wrok']\n");
    let stderr = trace(&scratch, "--probes sets.toml --only ''").run.stderr;
    let warnings = Vec::from_iter(stderr.lines().filter(|line| line.contains("warning")));
    assert!(
        matches!(warnings[..], [only] if only.contains("set bad") && only.contains("work")),
        "{stderr}"
    );
}

#[test]
fn json_that_shares_a_pipe_with_the_command_is_pointed_out() {
    let scratch = with_program();
    let notices = |rest: &str| {
        let run = scratch.shell(&format!("callscope trace --format json work {rest}"));
        run.stderr.matches("-o FILE").count()
    };
    assert_eq!(notices("-- ./tasks | cat"), 1);
    assert_eq!(notices("-o events -- ./tasks | cat"), 0);
    assert_eq!(notices("-- ./tasks > events"), 0);
}
