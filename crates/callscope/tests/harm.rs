//! Programs whose stacks, code, children or limits a tracer could upset. Each behaves as it does
//! untraced, and the summary admits any calls that were missed.

use std::fs;

use callscope_testkit::{Background, Scratch, Trace, wait_until};

const NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";

/// A folder with the program, and with a copy of callscope that any user can run.
fn built(program: &str) -> Scratch {
    let scratch = Scratch::with_fixtures("safety");
    scratch.sh(&format!("gcc -g -O2 -pthread {program}.c -o {program}"));
    scratch.sh("chmod 777 . && cp \"$(command -v callscope)\" .");
    scratch
}

/// Runs a command untraced and then traced, both under `wrapper`, and compares what it prints.
fn unharmed_under(wrapper: &str, scratch: &Scratch, probes: &str, command: &str) -> Trace {
    let untraced = scratch.shell(&format!("{wrapper} {command}"));
    let run = scratch.shell(&format!(
        "rm -f json; {wrapper} ./callscope trace --format json -o json {probes} -- {command}"
    ));
    assert_eq!((run.status, &run.stdout), (untraced.status, &untraced.stdout), "{}", run.stderr);
    Trace::new(&scratch.read("json"), run)
}

fn unharmed(scratch: &Scratch, probes: &str, command: &str) -> Trace {
    unharmed_under("", scratch, probes, command)
}

fn skipped(trace: &Trace) -> Vec<String> {
    let skipped = trace.summary()["skipped"].as_array().unwrap().iter();
    skipped.map(|event| format!("{} {}", event["function"], event["message"])).collect()
}

fn assert_admits(trace: &Trace, words: &str) {
    let skipped = skipped(trace);
    assert!(skipped.iter().any(|line| line.contains(words)), "{words}: {skipped:?}");
}

fn assert_complete(trace: &Trace, function: &str, calls: usize) {
    assert_eq!(trace.of("call", function).len(), calls);
    assert_eq!(trace.of("return", function).len(), calls);
    assert_eq!(trace.summary()["lost"], 0);
}

fn start(scratch: &Scratch, command: &str, ready: &str) -> Background {
    let started =
        Background::start(scratch.command("bash").args(["-c", &format!("exec {command}")]));
    wait_until(ready, || started.stdout().contains(ready));
    started
}

#[test]
fn a_stack_that_ends_at_a_guard_page() {
    let scratch = built("stacks");
    for probe in ["leaf", "'leaf $stack $comm'"] {
        let trace = unharmed(&scratch, probe, "./stacks guarded");
        assert_complete(&trace, "leaf", 40);
        for (call, room) in trace.of("call", "leaf").iter().zip((8..).step_by(8)) {
            assert!(
                probe != "leaf" || (call["args"]["text"] == "lime" && call["args"]["n"] == room)
            );
        }
    }
}

#[test]
fn a_fibre_of_256_bytes_with_data_below_it() {
    let scratch = built("stacks");
    for probe in ["leaf", "leaf+0"] {
        let command =
            format!("callscope record --buffer 128K '{probe} text $comm' -- ./stacks unguarded");
        assert_eq!(scratch.sh(&command), "damaged 0\n");
    }
}

#[test]
fn a_handler_sees_a_stack_overflow_in_the_programs_own_code_and_may_return() {
    let trace = unharmed(&built("stacks"), "descend", "./stacks overflow");
    assert_eq!(trace.run.stdout, "depth 1200 faults 12 strange 0\n");
    assert_eq!(trace.of("return", "descend").len(), 4 * 301);
}

#[test]
fn probes_that_vanish_or_are_bypassed_are_admitted() {
    let scratch = built("own_code");
    for (mode, words) in [("dropped", "dropped"), ("remapped", "again"), ("twice", "second time")] {
        let trace = unharmed(&scratch, "real fake", &format!("./own_code {mode}"));
        assert_complete(&trace, "real", 1);
        assert_admits(&trace, words);
        assert!(skipped(&trace).iter().all(|line| line.starts_with("\"real\"")), "{mode}");
    }
}

#[test]
fn code_that_is_moved_to_anonymous_pages_stays_traced() {
    let trace = unharmed(&built("own_code"), "real", "./own_code anonymous");
    assert_complete(&trace, "real", 2);
    assert_eq!(skipped(&trace), [""; 0]);
}

#[test]
fn code_that_is_known_to_be_hashed_or_copied_is_not_patched() {
    let trace = unharmed(&built("sealed"), "", "./sealed");
    assert_complete(&trace, "main", 1);
    assert_admits(&trace, "\"hashed\" \"the program hashes or copies");
    assert_admits(&trace, "\"copied\" \"the program hashes or copies");
}

#[test]
fn a_mock_may_be_taken_out_after_callscope_has_left() {
    let scratch = built("own_code");
    let trace = start(&scratch, "callscope trace --duration 2s real -- ./own_code mocked", "-2\n");
    wait_until("the summary", || trace.stderr().contains("events lost"));
    assert!(trace.stderr().contains("wrote over"), "{}", trace.stderr());
    let output = trace.wait().ok();
    assert_eq!(output.lines().last(), Some("30"), "{output}");
}

#[test]
fn children_that_ask_not_to_be_traced_have_their_own_calls() {
    let trace = unharmed(&built("processes"), "'work if who < 9'", "./processes untraced_clones");
    assert_complete(&trace, "work", 4000);
    let calls = trace.of("call", "work");
    let mut makers: Vec<_> =
        calls.iter().map(|call| (call["pid"].as_u64(), call["args"]["who"].as_u64())).collect();
    makers.sort_unstable();
    makers.dedup();
    assert_eq!(makers.len(), 4, "{makers:?}");
    makers.dedup_by_key(|(pid, _)| *pid);
    assert_eq!(makers.len(), 4, "{makers:?}");
}

#[test]
fn a_program_that_needs_ptrace_is_left_in_time() {
    let scratch = built("processes");
    for mode in ["fork_debugger", "vfork_debugger"] {
        let trace = unharmed(&scratch, "work", &format!("./processes {mode}"));
        assert_eq!(trace.run.stdout, "status 57f\nstatus 0\n");
        assert_admits(&trace, "needed ptrace");
        assert_complete(&trace, "work", 2);
    }
    let trace = unharmed(&scratch, "work", "./processes attacher");
    assert!(trace.run.stdout.starts_with("seize 0\n"));
    assert_admits(&trace, "began to trace");
}

#[test]
fn leak_sanitizer_still_finds_a_leak() {
    let scratch = built("processes");
    scratch
        .write("leak.c", "void *malloc(); int main() { for (int i = 0; i < 9; i++) malloc(7); }");
    scratch.sh("gcc -w -g -fsanitize=leak leak.c -o leak");
    scratch
        .sh("mkdir stripped && strip -o stripped/liblsan.so.0 $(gcc -print-file-name=liblsan.so)");
    for wrapper in ["", "env LD_LIBRARY_PATH=stripped"] {
        let trace = unharmed_under(wrapper, &scratch, "main", "./leak");
        assert!(trace.run.stderr.contains("detected memory leaks"), "{}", trace.run.stderr);
        assert_complete(&trace, "main", 1);
        assert_admits(&trace, "needed ptrace");
    }
}

#[test]
fn a_small_program_can_lock_all_its_memory() {
    let wrapper = format!("prlimit --memlock=8388608 {NOBODY}");
    let trace = unharmed_under(&wrapper, &built("processes"), "work", "./processes locked");
    assert_eq!(trace.run.stdout, "mlockall 0\n");
}

#[test]
fn an_undumpable_program_keeps_its_threads_traced_and_its_libraries_are_admitted() {
    let trace = unharmed_under(NOBODY, &built("processes"), "work", "./processes undumpable");
    assert_complete(&trace, "work", 9);
    assert_admits(&trace, "unreadable");
}

#[test]
fn a_restore_that_fails_is_reported_and_the_program_runs_on() {
    let scratch = built("processes");
    let command =
        format!("{NOBODY} ./callscope record --duration 2s work -- ./processes closed_child");
    let trace = start(&scratch, &command, "ready");
    wait_until("the failure", || trace.stderr().contains("cannot restore the code of process"));
    let run = trace.wait();
    assert_eq!((run.status, run.stdout.as_str()), (125, "ready\nstatus 0\n"), "{}", run.stderr);
    assert!(scratch.sh("callscope replay").contains("work(who=9)"));
}

#[test]
fn a_core_dump_shows_every_threads_stack() {
    let pattern = fs::read_to_string("/proc/sys/kernel/core_pattern").unwrap();
    let scratch = built("processes");
    let run = scratch
        .shell("ulimit -c unlimited; callscope -v record --last 1M work -- ./processes crash");
    assert_eq!(run.status, 128 + 6);
    assert!(run.stderr.contains("keeper: process") && run.stderr.contains("about to crash"));
    // Elsewhere the system keeps cores for itself, and only the keeper's word can be checked.
    if pattern.trim() == "core" {
        let stacks = scratch.sh("gdb -q -nx -batch -ex 'thread apply all bt' processes core*");
        assert_eq!(stacks.matches(" spin (").count(), 4, "{stacks}");
    }
}

#[test]
fn signals_sent_to_callscope_reach_the_command() {
    let scratch = built("processes");
    let trace = start(&scratch, "callscope record work -- ./processes signals", "ready");
    for signal in [1, 2, 3, 6, 10, 11, 14, 17, 18, 24, 28, 30, 34, 64] {
        scratch.sh(&format!("kill -{signal} {}", trace.pid()));
        wait_until("the signal", || trace.stdout().ends_with(&format!("got {signal} 0\n")));
    }
    scratch.sh(&format!("env kill --queue 77 -s 35 {}", trace.pid()));
    wait_until("the signal's value", || trace.stdout().ends_with("got 35 77\n"));
    trace.signal("TERM");
    trace.wait().ok();
}

#[test]
fn closed_standard_descriptors_stay_closed() {
    let scratch = Scratch::empty();
    let list =
        "sh -c 'for n in 0 1 2; do [ -e /proc/$$/fd/$n ] && open=$open$n; done; echo $open >open'";
    for (closed, open) in [("<&-", "12\n"), (">&-", "02\n"), ("<&- 2>&-", "1\n")] {
        scratch.sh(&format!("callscope record main -- {list} {closed}"));
        assert_eq!(scratch.read("open"), open);
    }
}

#[test]
fn a_child_keeps_its_file_capabilities() {
    let scratch = built("processes");
    // The temporary folder may be on a file system that ignores capabilities. The attribute grants
    // CAP_NET_RAW.
    scratch.write(
        "setup.sh",
        "mkdir -p own && mount -t tmpfs tmpfs own && cp /bin/grep own/ && ./grant own/grep && exec \"$@\"",
    );
    scratch.write(
        "grant.c",
        r#"int main(int c, char **v) { int a[5] = {0x2000001, 1 << 13};
           return setxattr(v[1], "security.capability", a, sizeof a, 0); }"#,
    );
    scratch.sh("gcc -include sys/xattr.h grant.c -o grant");
    let wrapper = format!("unshare --mount sh setup.sh {NOBODY}");
    let command = "sh -c 'own/grep CapEff /proc/self/status; true'";
    let trace = unharmed_under(&wrapper, &scratch, "main", command);
    assert!(trace.run.stdout.ends_with("2000\n"), "{}", trace.run.stdout);
    assert_admits(&trace, "capabilities");
}

#[test]
fn a_proc_of_another_pid_namespace_is_refused() {
    let scratch = Scratch::empty();
    let run = scratch.shell("unshare --pid --fork callscope record -- touch ran");
    assert!(run.status == 125 && run.stderr.contains("pid namespace"), "{}", run.stderr);
    assert!(!scratch.join("ran").exists());
}

#[test]
fn under_any_limit_on_processes_a_trace_works_or_is_refused() {
    let scratch = built("processes");
    for limit in 1..=7 {
        // No other process counts against this user's limit.
        let user = 100_000 + 8 * std::process::id() + limit;
        let run = scratch.shell(&format!(
            "setpriv --reuid={user} --regid={user} --clear-groups prlimit --nproc={limit} \
             ./callscope trace work -- ./processes once"
        ));
        let output = format!("{}{}", run.stdout, run.stderr);
        if limit < 4 {
            assert!(
                run.status == 125 && output.contains("limit on processes"),
                "{limit}: {output}"
            );
        } else {
            assert!(run.status == 0 && output.contains("work(who=9)"), "{limit}: {output}");
        }
    }
}

#[test]
fn programs_that_have_been_deleted_are_let_go() {
    let scratch = Scratch::empty();
    let script =
        "for i in 1 2 3 4 5; do cp /bin/true gone$i; ./gone$i; rm gone$i; done; echo ready; read x";
    let trace = start(&scratch, &format!("callscope record main -- sh -c '{script}'"), "ready");
    let maps = format!("/proc/{}/maps", trace.pid());
    wait_until("the files to go", || !fs::read_to_string(&maps).unwrap().contains("/gone"));
    assert_eq!(trace.wait().status, 1);
}

#[test]
fn ctrl_c_stops_a_shell_loop_of_traces() {
    let scratch = Scratch::empty();
    let tmux = |arguments: &str| scratch.sh(&format!("tmux -S socket {arguments}"));
    let wait_for = |text: &str| wait_until(text, || tmux("capture-pane -p").contains(text));
    scratch.write(
        "loop.sh",
        "for i in 1 2; do callscope record -- sh -c \"echo round $i; exec sleep 600\"; done",
    );
    tmux("new-session -d -x 100 -y 50 'timeout --foreground 600 bash --norc'");
    tmux("send-keys 'bash loop.sh' Enter");
    wait_for("round 1");
    tmux("send-keys C-c");
    wait_for("events lost");
    tmux("send-keys 'echo status $?' Enter");
    wait_for("status 130");
    assert!(!tmux("capture-pane -p").contains("round 2"));
    tmux("kill-server");
}
