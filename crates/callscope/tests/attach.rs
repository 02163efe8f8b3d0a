//! Attaching to a running process, leaving it, and being killed meanwhile.
//!
//! `CALLSCOPE_SOAK=1` runs the stress tests at full length.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use callscope_testkit::{Background, Scratch, Trace, wait_until};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

const NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";

fn built(program: &str) -> Scratch {
    let scratch = Scratch::with_fixtures("attach");
    scratch.sh(&format!("gcc -g -O2 -pthread {program}.c -o {program}"));
    scratch
}

const BUILDS: [&str; 3] = ["./glibc", "./musl", "./static-musl"];

fn built_with_each_library(program: &str) -> Scratch {
    let scratch = Scratch::with_fixtures("attach");
    for (compiler, name) in ["gcc", "musl-gcc", "musl-gcc -static"].iter().zip(BUILDS) {
        scratch.sh(&format!("{compiler} -g -O2 -pthread {program}.c -o {name}"));
    }
    scratch
}

fn start(scratch: &Scratch, command: &str) -> Background {
    Background::start(scratch.command("bash").args(["-c", &format!("exec {command}")]))
}

fn start_ready(scratch: &Scratch, command: &str) -> Background {
    let target = start(scratch, command);
    wait_until("the target to be ready", || target.stdout().contains("ready"));
    target
}

/// Runs callscope, and returns once its probes are in place.
fn attach(scratch: &Scratch, arguments: &str) -> Background {
    let mut tracer = start(scratch, &format!("callscope {arguments}"));
    wait_until("the attach", || tracer.stderr().contains("attached to") || tracer.has_ended());
    assert!(tracer.stderr().contains("attached to"), "{}", tracer.stderr());
    tracer
}

fn attach_json(scratch: &Scratch, pid: u32, arguments: &str) -> Background {
    attach(scratch, &format!("trace --format json -p {pid} {arguments}"))
}

fn leave(tracer: Background, signal: &str) -> Trace {
    tracer.signal(signal);
    let run = tracer.wait();
    assert_eq!(run.status, 0, "{}", run.stderr);
    Trace::new(&run.stdout.clone(), run)
}

fn step(target: &mut Background, n: u32, count: u32) {
    writeln!(target.stdin(), "{n} {count}").unwrap();
    wait_until("the step", || target.stdout().contains(&format!("did {n}\n")));
}

fn arguments(trace: &Trace, function: &str) -> Vec<u64> {
    trace.of("call", function).iter().map(|call| call["args"]["n"].as_u64().unwrap()).collect()
}

/// Every executable or callscope mapping of a process, with the contents of the former.
fn code_of(pid: u32) -> Vec<(String, Vec<u8>)> {
    let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let contents = |line: &str| {
        let mut bounds = line.split([' ', '-']).map(|hex| u64::from_str_radix(hex, 16));
        let start = bounds.next().unwrap().unwrap();
        let end = bounds.next().unwrap().unwrap();
        let mut bytes = vec![0; if line.contains("r-xp") { (end - start) as usize } else { 0 }];
        memory.read_exact_at(&mut bytes, start).unwrap();
        (line.to_owned(), bytes)
    };
    maps.lines()
        .filter(|line| line.contains("xp ") || line.contains("callscope"))
        .map(contents)
        .collect()
}

fn tracer_of(pid: u32) -> u32 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix("TracerPid:")).unwrap().trim().parse().unwrap()
}

/// Unlike an id, this cannot come to stand for another process.
fn handle_of(pid: u32) -> Option<OwnedFd> {
    pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()
}

fn keeper_of(target: &Background, tracer: &mut Background) -> Option<OwnedFd> {
    let mut keeper = None;
    while keeper.is_none() && !tracer.has_ended() {
        let pid = tracer_of(target.pid());
        // For an instant during an attach, the kernel gives the real parent as the tracer.
        let is_keeper = || pid != std::process::id() && tracer_of(target.pid()) == pid;
        keeper = handle_of(pid).filter(|_| is_keeper());
    }
    keeper
}

fn rounds(short: u64, whole: u64) -> u64 {
    if std::env::var_os("CALLSCOPE_SOAK").is_some() { whole } else { short }
}

/// A seeded number below `limit`.
fn draw(round: u64, limit: u64) -> u64 {
    ((round + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) % limit
}

#[test]
fn only_calls_made_while_attached_are_shown() {
    let scratch = built("steps");
    let mut target = start_ready(&scratch, "./steps");
    let before = code_of(target.pid());
    for (n, signal) in [(1, "INT"), (3, "TERM")] {
        let tracer = attach_json(&scratch, target.pid(), "");
        step(&mut target, n, 1);
        let trace = leave(tracer, signal);
        step(&mut target, n + 1, 1);
        assert_eq!(arguments(&trace, "first"), [u64::from(n)]);
        assert_eq!(trace.of("call", "first")[0]["depth"], 0);
        assert!(trace.run.stderr.contains("was stopped for"));
        assert!(code_of(target.pid()) == before);
    }
    scratch.callscope(&["record", "--duration", "50ms", "-p", &target.pid().to_string()]).ok();
    assert!(code_of(target.pid()) == before);
    target.wait().ok();
}

#[test]
fn repeated_attaches_leave_a_busy_process_as_it_was() {
    let scratch = built_with_each_library("busy");
    BUILDS.iter().for_each(|build| attach_repeatedly(&scratch, build));
}

fn attach_repeatedly(scratch: &Scratch, build: &str) {
    let mut target = start_ready(scratch, build);
    let before = code_of(target.pid());
    for round in 0..rounds(12, 500) {
        let probes = if round % 4 == 3 { "-t pick" } else { "" };
        let tracer = attach(scratch, &format!("record --buffer 128K -p {} {probes}", target.pid()));
        std::thread::sleep(Duration::from_micros(draw(round, 20_000)));
        tracer.signal("INT");
        tracer.wait().ok();
        assert!(!target.has_ended(), "{build}, round {round}: {}", target.stdout());
        assert!(code_of(target.pid()) == before, "{build}, round {round}");
    }
    assert_eq!(target.wait().ok(), "ready\nok\n");
}

#[test]
fn the_target_outlives_any_of_callscopes_processes() {
    let scratch = built_with_each_library("busy");
    // How often the front end, the keeper and both were killed before the trace had ended.
    let mut hits = [0; 3];
    for round in 0..rounds(27, 200) {
        let kind = round as usize % 3;
        let build = BUILDS[round as usize / 3 % BUILDS.len()];
        let allowance = if kind == 0 { "" } else { "one-eintr" };
        let mut target = start_ready(&scratch, &format!("{build} {allowance}"));
        let mut tracer = start(
            &scratch,
            &format!("callscope record --buffer 128K --duration 20ms -p {}", target.pid()),
        );
        let front_end = handle_of(tracer.pid());
        let keeper = keeper_of(&target, &mut tracer);
        std::thread::sleep(Duration::from_micros(draw(round, 60_000)));
        let victims = match kind {
            0 => [front_end, None],
            1 => [keeper, None],
            _ => [keeper, front_end],
        };
        for victim in victims.into_iter().flatten() {
            // It may have ended by itself.
            let _ = pidfd_send_signal(victim, Signal::KILL);
        }
        let run = tracer.wait();
        if run.status == 128 + 9 || run.stderr.contains("keeper process") {
            hits[kind] += 1;
        }
        wait_until("the keeper to leave", || target.has_ended() || tracer_of(target.pid()) == 0);
        std::thread::sleep(Duration::from_millis(30));
        assert_eq!(target.wait().ok(), "ready\nok\n", "round {round}");
    }
    assert!(!hits.contains(&0), "some kills always came too late: {hits:?}");
}

#[test]
fn a_stopped_callscope_drops_events_and_counts_them_exactly() {
    let scratch = built("steps");
    let mut target = start_ready(&scratch, "./steps");
    let tracer = attach_json(&scratch, target.pid(), "--buffer 128K first");
    tracer.signal("STOP");
    step(&mut target, 1, 100_000);
    tracer.signal("CONT");
    let trace = leave(tracer, "INT");
    let shown = trace.records_of("first");
    let lost = trace.summary()["lost"].as_u64().unwrap() as usize;
    // The one return that can follow the gap has no call to be shown with.
    assert!(
        lost > 0 && (199_999..=200_000).contains(&(shown + lost)),
        "{shown} shown, {lost} lost"
    );
}

#[test]
fn a_stalled_reader_or_a_full_disk_does_not_hold_the_target() {
    let scratch = built("steps");
    let mut target = start_ready(&scratch, "./steps");
    let pid = target.pid();
    let before = code_of(target.pid());
    scratch.sh("mkfifo stalled");
    let _unread = File::options().read(true).write(true).open(scratch.join("stalled")).unwrap();
    let tracer = attach(&scratch, &format!("trace --no-fold -p {pid} >stalled"));
    step(&mut target, 1, 1_000_000);
    tracer.signal("INT");
    wait_until("the keeper to leave", || tracer_of(pid) == 0);
    assert!(code_of(pid) == before);

    let tracer = start(&scratch, &format!("callscope trace --format json -o /dev/full -p {pid}"));
    wait_until("the attach", || !tracer.stderr().is_empty());
    step(&mut target, 2, 100_000);
    let run = tracer.wait();
    assert!(run.status == 125 && run.stderr.contains("No space left"), "{}", run.stderr);
    assert!(code_of(pid) == before);
}

#[test]
fn a_process_in_other_namespaces_whose_binary_is_gone() {
    let scratch = built("steps");
    let inside = "mount -t tmpfs tmpfs /mnt && cp steps /mnt/ && exec /mnt/steps";
    let mut outer = start_ready(
        &scratch,
        &format!("unshare --mount --pid --fork --kill-child sh -c '{inside}'"),
    );
    let pid = scratch.sh(&format!("pgrep -P {}", outer.pid())).trim().parse().unwrap();
    scratch
        .sh(&format!("rm /proc/{pid}/root/mnt/steps && cp /bin/true /proc/{pid}/root/mnt/steps"));
    let tracer = attach_json(&scratch, pid, "first");
    step(&mut outer, 5, 1);
    assert_eq!(arguments(&leave(tracer, "INT"), "first"), [5]);
    outer.wait().ok();
}

#[test]
fn several_processes_at_once() {
    let scratch = built("steps");
    let mut targets = [(); 2].map(|()| start_ready(&scratch, "./steps"));
    let [first, second] = targets.each_ref().map(Background::pid);
    let before = code_of(first);
    let unfit = start_ready(&scratch, "./steps gs");
    let run = scratch.shell(&format!("callscope trace first -p {first} -p {}", unfit.pid()));
    assert!(run.status == 125 && run.stderr.contains("GS register"), "{}", run.stderr);
    wait_until("the keeper to leave", || tracer_of(first) == 0);
    assert!(code_of(first) == before);

    let tracer = attach_json(&scratch, first, &format!("-p {second} -p {first} first"));
    step(&mut targets[0], 1, 1);
    step(&mut targets[1], 2, 1);
    let trace = leave(tracer, "INT");
    let pid_of = |n: u32| {
        let calls = trace.of("call", "first");
        Vec::from_iter(calls.iter().filter(|it| it["args"]["n"] == n).map(|it| it["pid"].clone()))
    };
    assert_eq!([pid_of(1), pid_of(2)], [[first], [second]]);
    assert!(code_of(first) == before);
}

#[test]
fn children_that_run_already_are_traced_or_mentioned() {
    let scratch = built("steps");
    let inner = "mkfifo input; ./steps gs <input >unfit & exec 3>input; ./steps";
    let mut outer = start_ready(&scratch, &format!("sh -c \"sh -c '{inner}; true'; true\""));
    wait_until("the other grandchild", || scratch.shell("grep ready unfit").status == 0);

    let alone = leave(attach_json(&scratch, outer.pid(), "first"), "INT");
    assert!(alone.run.stderr.contains("--children"), "{}", alone.run.stderr);
    let tracer = attach_json(&scratch, outer.pid(), "--children first");
    step(&mut outer, 7, 1);
    let trace = leave(tracer, "INT");
    assert_eq!(arguments(&trace, "first"), [7]);
    assert!(trace.summary()["skipped"].to_string().contains("GS register"), "{}", trace.summary());
    outer.wait().ok();
}

/// Those threads never run user code, so no system call can be made through them.
#[test]
fn a_process_with_io_urings_threads() {
    let scratch = built("uring");
    let mut target = start_ready(&scratch, "./uring");
    let tracer = attach_json(&scratch, target.pid(), "first");
    step(&mut target, 5, 1);
    assert_eq!(arguments(&leave(tracer, "INT"), "first"), [5]);
    target.wait().ok();
}

#[test]
fn a_stopped_process_stays_stopped() {
    let scratch = built("steps");
    let mut target = start_ready(&scratch, "./steps");
    let state = |pid: u32| scratch.sh(&format!("ps -o state= -p {pid}"));
    target.signal("STOP");
    wait_until("the stop", || state(target.pid()) == "T\n");
    leave(attach_json(&scratch, target.pid(), "first"), "INT");
    wait_until("the stop to be back in force", || state(target.pid()) == "T\n");
    target.signal("CONT");
    step(&mut target, 1, 1);
}

#[test]
fn what_cannot_be_traced_is_refused_and_untouched() {
    let scratch = built("steps");
    scratch.sh("chmod 777 . && cp \"$(command -v callscope)\" .");
    let refuses = |target: &mut Background, user: &str, cause: &str| {
        let before = code_of(target.pid());
        let run = scratch.shell(&format!("{user} ./callscope trace -p {}", target.pid()));
        assert!(run.status == 125 && run.stderr.contains(cause), "{cause}: {}", run.stderr);
        assert!(code_of(target.pid()) == before);
        step(target, 1, 1);
    };
    refuses(&mut start_ready(&scratch, "./steps"), NOBODY, "another user");
    refuses(&mut start_ready(&scratch, "./steps gs"), "", "GS register");
    refuses(&mut start_ready(&scratch, "./steps modified"), "", "code differs");

    let mut target = start_ready(&scratch, "./steps");
    let other = attach_json(&scratch, target.pid(), "first");
    refuses(&mut target, "", "already being traced");
    leave(other, "INT");
    assert!(scratch.callscope(&["trace", "-p", "2147483647"]).stderr.contains("no such process"));
}

#[test]
fn sets_are_switched_on_and_off_in_a_running_program() {
    let scratch = built("steps");
    scratch.sh("chmod 777 . && cp \"$(command -v callscope)\" .");
    scratch.write(
        "sets.toml",
        "[sets.one]\nprobes = ['first', 'next']\n[sets.two]\nprobes = ['second']\n",
    );
    let mut target = start_ready(&scratch, "./steps");
    let name = format!("--name test-{}", target.pid());
    let own_code = |pid: u32| code_of(pid).into_iter().find(|(line, _)| line.ends_with("/steps"));
    let before = own_code(target.pid());
    let tracer =
        attach_json(&scratch, target.pid(), &format!("--probes sets.toml --only two {name}"));
    for (n, switch) in
        [(1, "enable two"), (2, "enable one"), (3, "disable one two"), (4, "enable one")]
    {
        scratch.sh(&format!("callscope {switch} {name}"));
        assert_eq!(
            own_code(target.pid()) == before,
            n == 3,
            "a set that is off has no probes in place"
        );
        step(&mut target, n, 1);
    }
    let fails = |command: &str, cause: &str| {
        let run = scratch.shell(&format!("{command} {name}"));
        assert!(run.status == 125 && run.stderr.contains(cause), "{command}: {}", run.stderr);
    };
    fails("callscope enable three", "the sets are: one, two");
    fails(&format!("{NOBODY} ./callscope disable one"), "permission denied");
    let trace = leave(tracer, "INT");
    fails("callscope enable one", "no running trace");
    assert_eq!(arguments(&trace, "first"), [2, 4]);
    assert_eq!(arguments(&trace, "second"), [1, 2]);
    assert!(trace.of("call", "first").iter().all(|call| call["depth"] == 0));
}
