//! `--sched` as root, and as a user whom the kernel refuses.

use callscope_testkit::{Guest, Scratch};

#[test]
fn an_fsync_names_jbd2_and_a_sleep_its_interrupt() {
    let scratch = Scratch::with_fixtures("analysis");
    scratch.sh("gcc -g -O0 -pthread waits.c -o waits");
    let script = r#"
        trace --sched nap save syscall:fsync -- ./waits /mnt/ext4/saved || exit
        echo 3 > /proc/sys/kernel/perf_event_paranoid
        cp "$(command -v callscope)" waits /dev/shm
        setpriv --reuid 65534 /dev/shm/callscope trace --sched nap -- /dev/shm/waits; echo status $?"#;
    let trace = Guest::Linux6_12.trace(&scratch, script);

    // The innermost call and the waker of each time that the thread was blocked.
    let mut open = Vec::new();
    let mut woken = Vec::new();
    for event in &trace.events {
        match event["event"].as_str().unwrap() {
            "call" => open.push(event["function"].as_str().unwrap()),
            "return" => drop(open.pop()),
            "offcpu" => woken.push((*open.last().unwrap(), &event["waker"])),
            _ => {}
        }
    }
    assert!(!trace.run.stderr.contains("no wakers"), "{:?}", trace.run);
    let is_journal = |comm: Option<&str>| comm.is_some_and(|comm| comm.starts_with("jbd2/"));
    assert!(
        woken.iter().any(|(call, by)| *call == "fsync" && is_journal(by["comm"].as_str())),
        "{woken:?}"
    );
    assert!(
        woken.iter().any(|(call, by)| *call == "nap" && by["interrupt"] == "hardirq"),
        "{woken:?}"
    );

    let run = &trace.run;
    assert!(run.stdout.ends_with("status 125\n"), "{run:?}");
    assert!(run.stderr.contains("sysctl kernel.perf_event_paranoid=2"), "{run:?}");
}
