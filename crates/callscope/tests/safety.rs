//! A launched program behaves as it does untraced.

use callscope_testkit::{Scratch, Trace, wait_until};

fn hard() -> Scratch {
    let scratch = Scratch::with_fixtures("safety");
    scratch.sh("gcc -g -O2 -pthread -Wl,-z,now hard.c -o hard");
    scratch
}

/// Traces one mode of `hard.c`, and checks that it saw what it sees untraced.
fn unharmed(probes: &[&str], mode: &str) -> Trace {
    let scratch = hard();
    let untraced = scratch.sh(&format!("./hard {mode}"));
    assert!(untraced.contains(" bad 0 "), "{untraced}");
    let trace = scratch.trace(&[probes, &["--", "./hard", mode]].concat());
    let findings =
        |output: &str| output.rsplit_once(" calls ").map(|(findings, _)| findings.to_owned());
    assert_eq!(
        (trace.run.status, findings(&trace.run.stdout)),
        (0, findings(&untraced)),
        "{}",
        trace.run.stderr
    );
    trace
}

/// Also checks that every call that the program counted was traced.
fn unharmed_and_complete(mode: &str) -> Trace {
    let trace = unharmed(&["work", "peek"], mode);
    let counts = trace
        .run
        .stdout
        .lines()
        .map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap());
    let calls: usize = counts.sum();
    assert_eq!((trace.of("call", "work").len(), trace.of("return", "work").len()), (calls, calls));
    assert_eq!(trace.summary()["lost"], 0);
    trace
}

#[test]
fn a_seccomp_filter_that_allows_only_write_and_exit() {
    let trace = unharmed_and_complete("filter");
    assert!(trace.of("call", "work")[0]["args"]["text"]["unavailable"].is_string());
    assert_eq!(trace.of("call", "work")[1]["args"]["text"], "text");
}

#[test]
fn seccomp_strict_mode_which_forbids_reading_the_clock() {
    assert_eq!(unharmed_and_complete("strict").of("return", "work")[2]["value"], 4.0);
}

#[test]
fn signal_handlers_see_only_the_programs_own_code() {
    unharmed_and_complete("ticks");
}

#[test]
fn a_handled_fault_in_a_displaced_instruction_is_one_call() {
    let trace = unharmed_and_complete("faults");
    assert_eq!(trace.outline(), [">peek", "<peek", ">work", "<work"]);
}

#[test]
fn a_dangling_string_with_faults_blocked() {
    let trace = unharmed_and_complete("dangling");
    assert!(trace.of("call", "work")[1]["args"]["text"]["unavailable"].is_string());
}

#[test]
fn a_string_whose_page_went_behind_the_c_librarys_back() {
    let trace = unharmed_and_complete("stale");
    for pair in trace.of("call", "work").chunks(2) {
        assert_eq!(pair[0]["args"]["text"], "");
        assert!(pair[1]["args"]["text"]["unavailable"].is_string());
    }
}

#[test]
fn an_ignored_signal_interrupts_nothing() {
    unharmed_and_complete("ignored");
}

/// musl blocks signals during a fork, so the child must not get ahead of its parent.
#[test]
fn a_child_that_ends_at_once_interrupts_no_other_thread() {
    let scratch = Scratch::with_fixtures("safety");
    scratch.sh("musl-gcc -g -O2 forks.c -o forks");
    assert_eq!(scratch.callscope(&["record", "--", "./forks"]).ok(), "0 failed\n");
}

/// The manual admits that this race is sometimes lost. A busy machine makes one or two waits fail,
/// and a tracer that takes no care makes over a hundred.
#[test]
fn children_that_end_during_the_next_fork_seldom_interrupt_another_thread() {
    let scratch = Scratch::with_fixtures("safety");
    scratch.sh("gcc -g -O2 -pthread forks.c -o forks");
    let output = scratch.callscope(&["record", "--", "./forks", "overlap"]).ok();
    let failed: u32 = output.strip_suffix(" failed\n").unwrap().parse().unwrap();
    assert!(failed <= 15, "{failed} waits failed in 1,000 forks");
}

#[test]
fn a_stack_of_512_bytes() {
    unharmed_and_complete("tiny");
}

#[test]
fn more_threads_than_one_pool_holds() {
    unharmed_and_complete("crowd");
}

#[test]
fn exec_from_a_thread_that_outlived_main() {
    unharmed_and_complete("orphaned");
}

#[test]
fn vfork_and_posix_spawn() {
    unharmed_and_complete("spawns");
}

#[test]
fn a_limit_on_address_space() {
    unharmed_and_complete("limited");
}

#[test]
fn a_program_that_takes_gs_is_left_and_its_calls_are_counted_lost() {
    let trace = unharmed(&["work"], "own_gs");
    assert!(trace.run.stderr.contains("GS register"), "{}", trace.run.stderr);
    assert!(trace.summary()["lost"].as_u64().unwrap() > 0);
}

#[test]
fn a_scribbled_ring_is_a_counted_loss() {
    assert!(unharmed(&["work"], "scribble").summary()["lost"].as_u64().unwrap() > 0);
}

#[test]
fn every_function_of_every_object() {
    for mode in ["faults", "spawns", "crowd"] {
        assert!(!unharmed(&["*!*"], mode).of("return", "work").is_empty());
    }
}

#[test]
fn interposing_with_rtld_next() {
    let scratch = Scratch::with_fixtures("safety");
    scratch.sh(r#"gcc -g -O2 -shared -fPIC interpose.c -o libwrap.so
        gcc -g -O0 "$ROOT/bench/fib.c" -o fib -L. -lwrap -Wl,-rpath,'$ORIGIN'"#);
    let trace = scratch.trace(&["--", "./fib", "5"]);
    assert_eq!(trace.run.stdout, "8\n");
    assert_eq!(trace.of("return", "atoi").last().unwrap()["value"], 6);
}

#[test]
fn musl_static_and_stripped_programs() {
    let scratch = Scratch::empty();
    for compiler in
        ["musl-gcc -g", "musl-gcc -g -static", "gcc -g -static", "gcc -s", "gcc -s -static"]
    {
        scratch.sh(&format!(r#"{compiler} -O1 "$ROOT/bench/fib.c" -o fib"#));
        let trace = scratch.trace(&["--", "./fib", "10"]);
        assert_eq!(trace.run.stdout, "55\n", "{compiler}");
        let returns = trace.events.iter().filter(|event| event["event"] == "return");
        let names: Vec<_> = returns.map(|event| event["function"].as_str().unwrap()).collect();
        let fib =
            names.iter().find(|name| names.iter().filter(|other| other == name).count() == 177);
        assert!(
            fib.is_some_and(|name| *name == "fib" || name.starts_with("fib+0x")),
            "{compiler}: {fib:?}"
        );
    }
}

#[test]
fn the_command_inherits_what_it_would_untraced() {
    let show = "sh -c 'grep -E \"^Sig(Blk|Ign)\" /proc/self/status; ls /proc/self/fd; ulimit -n; env | grep -v ^_= | sort'";
    let scratch = Scratch::empty();
    for setting in ["", "trap '' PIPE HUP INT;"] {
        let traced = scratch.sh(&format!("{setting} callscope record -- {show}; true"));
        assert_eq!(traced, scratch.sh(&format!("{setting} {show}; true")));
    }
}

#[test]
fn no_aslr_gives_a_command_the_same_addresses_each_time() {
    let scratch = Scratch::empty();
    let command = "callscope record --no-aslr -- grep -E 'grep|heap|stack' /proc/self/maps";
    let first = scratch.sh(command);
    assert!(first.starts_with("555555554000-"), "{first}");
    assert_eq!(scratch.sh(command), first);
}

#[test]
fn a_setuid_program_is_refused_or_left_its_privilege() {
    // The temporary folder may be on a file system that ignores the bit, and Debian's `mount` has it.
    let scratch = Scratch::empty();
    scratch.sh("chmod 777 . && cp \"$(command -v callscope)\" .");
    let as_nobody =
        "setpriv --reuid=65534 --regid=65534 --clear-groups ./callscope trace -o tree --";
    let run = scratch.shell(&format!("{as_nobody} /usr/bin/mount --version"));
    assert_eq!((run.status, run.stdout.as_str()), (125, ""));
    assert!(run.stderr.contains("setuid"), "{}", run.stderr);

    let status = "passwd -S";
    let untraced =
        scratch.sh(&format!("setpriv --reuid=65534 --regid=65534 --clear-groups {status}"));
    let run = scratch.shell(&format!("{as_nobody} sh -c '{status}'"));
    assert!(run.stderr.contains("ran untraced"), "{}", run.stderr);
    assert_eq!(run.ok(), untraced);
}

#[test]
fn an_interactive_program_under_job_control() {
    let scratch = Scratch::empty();
    let tmux = |arguments: &str| scratch.sh(&format!("tmux -S socket {arguments}"));
    let type_and_see = |keys: &str, wanted: &str| {
        tmux(&format!("send-keys {keys}"));
        wait_until(wanted, || tmux("capture-pane -p").contains(wanted));
    };
    tmux("new-session -d -x 100 -y 50 'timeout --foreground 600 bash --norc'");
    type_and_see("'callscope record -- sqlite3' Enter", "sqlite>");
    type_and_see("'select 6 * 70\\;' Enter", "420");
    type_and_see("C-z", "Stopped");
    type_and_see("'fg' Enter", " fg\ncallscope");
    type_and_see(
        "'select 7 * 70; with recursive n as (select 1 union all select 1 from n) select count(*) from n\\;' Enter",
        "490",
    );
    // One that comes between the two statements interrupts nothing.
    wait_until("the query to be interrupted", || {
        tmux("send-keys C-c");
        std::thread::sleep(std::time::Duration::from_secs(2));
        tmux("capture-pane -p").contains("interrupted")
    });
    type_and_see("'.exit 3' Enter", "events lost");
    type_and_see("'echo status $?' Enter", "status 3");
    tmux("kill-server");
}

#[test]
#[ignore = "long"]
fn real_programs_give_their_usual_results() {
    let scratch = Scratch::empty();
    scratch.sh(r#"cp -R "$ROOT/tests/cases" origin && tar -cf cases.tar origin && cd origin && git init -q && git add . &&
        git -c user.name=test -c user.email=test@localhost commit -qm cases"#);
    let jobs = [
        "git clone -q --no-local origin copy && git -C copy gc -q && git -C copy fsck && git -C copy rev-parse HEAD && rm -r copy",
        "xz -T2 -1 --block-size=65536 <cases.tar | cksum",
        "gcc -O1 -S origin/tail_calls/main.c -o - | cksum",
    ];
    for job in jobs {
        let run = scratch.callscope(&["record", "--last", "1M", "--", "sh", "-c", job]);
        assert!(run.stderr.contains(" 0 events lost"), "{job}: {}", run.stderr);
        assert_eq!(run.ok(), scratch.sh(job), "{job}");
    }
}
