//! Each kind of probe on each kind of kernel, and the trials that notice when a kernel differs.

use callscope_testkit::{Guest, Scratch, Trace, on_every_kernel};
use serde_json::{Value, json};

use crate::{json_lines, only, with_program};

/// Probes of each kind in the kernel, on a program that writes three times and syncs.
const EACH_KIND: &str = "taskset -c 1 callscope trace --format json -o \"$events\" \
    syscall:write 'kernel:vfs_write bx=%bx' 'kernel:vfs_write+0 bx=%bx' \
    'kernel:rw_verify_area%return count if $retval == 0 && count == 3' kernel:ext4_file_write_iter \
    'kernel:ext4_buffered_write_iter $caller' 'kernel:ext4_sync_file own=@this_cpu_off:x64 \
    second=@__per_cpu_offset+8:x64' tp:ext4:ext4_sync_file_enter tp:syscalls:sys_enter_openat \
    -- ./appender /mnt/ext4/each-kind 3";

fn is_unavailable(value: &Value) -> bool {
    value["unavailable"].is_string()
}

#[track_caller]
fn check_each_kind(trace: &Trace) {
    let write = [
        ">write",
        " >vfs_write",
        "  >rw_verify_area",
        "  <rw_verify_area",
        "  >ext4_file_write_iter",
        "   >ext4_buffered_write_iter",
        "   <ext4_buffered_write_iter",
        "  <ext4_file_write_iter",
        " <vfs_write",
        "<write",
    ];
    let sync = [">ext4_sync_file", " *ext4:ext4_sync_file_enter", "<ext4_sync_file"];
    let mut outline = trace.outline();
    outline.retain(|line| !line.ends_with("*vfs_write") && !line.ends_with("sys_enter_openat"));
    assert_eq!(outline, [&write.repeat(3)[..], &sync].concat(), "{}", trace.run.stderr);
    assert_eq!(trace.summary()["lost"], 0);
    for function in ["write", "vfs_write", "ext4_file_write_iter", "ext4_buffered_write_iter"] {
        assert!(trace.of("return", function).iter().all(|end| end["value"] == 3), "{function}");
    }
    assert!(trace.of("return", "rw_verify_area").iter().all(|end| end["args"]["count"] == 3));

    // A kprobe on the same instruction has every register.
    let calls = trace.of("call", "vfs_write");
    let hits = trace.of("hit", "vfs_write");
    assert_eq!(hits.len(), 3);
    for (call, hit) in calls.iter().zip(hits) {
        assert_eq!((&call["args"]["buf"], &call["args"]["count"]), (&json!("abc"), &json!(3)));
        let shown = &call["args"]["bx"];
        let known = &hit["args"]["bx"];
        assert!(!is_unavailable(known) && (shown == known || is_unavailable(shown)), "{call}");
    }
    // Its probed caller jumps to it, so its return address is that probe's trampoline.
    let caller = &trace.of("call", "ext4_buffered_write_iter")[0]["args"]["$caller"];
    let is_real = caller.as_str().is_some_and(|name| name.contains("write"));
    assert!(is_real || is_unavailable(caller), "{caller}");
    // Each CPU's copy of this variable holds that CPU's offset, which the kernel also lists.
    let per_cpu = &only(trace, "call", "ext4_sync_file")["args"];
    assert!(per_cpu["own"] == per_cpu["second"] && !is_unavailable(&per_cpu["own"]), "{per_cpu}");

    let opens = trace.of("hit", "syscalls:sys_enter_openat");
    let fields = opens.last().unwrap()["args"].as_object().unwrap();
    assert_eq!(Vec::from_iter(fields.keys()), ["dfd", "filename", "flags", "mode"]);
}

on_every_kernel! {
    fn each_kind_of_kernel_probe_is_right(guest) {
        let trace = guest.trace(&with_program("appender"), EACH_KIND);
        check_each_kind(&trace);
        assert!(!trace.run.stderr.contains("cannot be trusted"), "{}", trace.run.stderr);
    }

    /// From Linux 6.13 the threads would share one stack inside the probe, and crash the kernel.
    fn threads_that_sleep_in_a_uprobe_on_one_cpu_keep_their_values(guest) {
        let script = "taskset -c 1 callscope trace --format json -o \"$events\" --engine uprobe note \
            -- ./sleepers /mnt/ext4/sleepers";
        let trace = guest.trace(&with_program("sleepers"), script);
        let calls = trace.of("call", "note");
        assert_eq!((calls.len(), trace.of("return", "note").len()), (100, 100));
        for call in calls {
            assert_eq!(call["args"]["text"], call["args"]["number"].to_string());
        }
    }
}

/// Ubuntu's 6.8 has multi links but no sessions.
#[test]
fn plain_multi_links_are_right() {
    let script =
        format!("CALLSCOPE_KERNEL_LINKS=multi {}", EACH_KIND.replace(" trace ", " -v trace "));
    let trace = Guest::Linux6_12.trace(&with_program("appender"), &script);
    check_each_kind(&trace);
    let says = |text| trace.run.stderr.contains(text);
    assert!(says("KprobeMulti") && !says("cannot be trusted"), "{}", trace.run.stderr);
}

/// On this kernel a return has no stack pointer, and only sessions can do without.
#[test]
fn a_kind_of_link_that_fails_its_trial_is_replaced() {
    let script = format!("CALLSCOPE_KERNEL_LINKS=multi {EACH_KIND}");
    let trace = Guest::Linux6_16.trace(&with_program("appender"), &script);
    check_each_kind(&trace);
    let was_replaced = trace.run.stderr.contains("multi links cannot be trusted");
    assert_eq!(was_replaced, Guest::Linux6_16.version() <= (6, 17), "{}", trace.run.stderr);
}

/// The kernel is made to misdescribe itself: two functions and two tracepoints change places.
#[test]
fn a_kind_of_probe_that_fails_its_trial_is_refused_and_doctor_says_so() {
    let script = r#"
        events=/sys/kernel/tracing/events/raw_syscalls
        sed 's/ __x64_sys_mmap$/ misplaced/; s/ __x64_sys_munmap$/ __x64_sys_mmap/' /proc/kallsyms >symbols
        cat $events/sys_exit/format >format
        unshare --mount sh -c "
            mount --bind symbols /proc/kallsyms && mount --bind format $events/sys_enter/format
            callscope trace tp:sched_process_exit -- echo ran >&2; echo status \$? >&2
            callscope doctor --format json""#;
    let run = Guest::Newest.shell(&Scratch::empty(), script);
    let [refusal, status] = run.stderr.lines().collect::<Vec<_>>()[..] else { panic!("{run:?}") };
    assert!(refusal.contains("tracepoint probes cannot be trusted on this kernel"), "{refusal}");
    assert_eq!(status, "status 125");

    let checks = json_lines(&run.stdout);
    let check = |name: &str| checks.iter().find(|check| check["check"] == name).unwrap();
    for name in ["syscalls", "uprobes"] {
        assert_eq!(check(name)["ok"], true, "{checks:?}");
    }
    for name in ["kprobes", "kernel-lines", "tracepoints"] {
        let message = check(name)["message"].as_str().unwrap();
        assert!(check(name)["ok"] == false && message.contains("cannot be trusted"), "{message}");
    }
}

#[test]
#[ignore = "long"]
fn with_many_possible_cpus_return_probes_stay_within_their_memory() {
    let guest = Guest::Linux6_12WithManyCpus;
    let free = "awk '/MemAvailable/ { print int($2 / 1024) }' /proc/meminfo";
    let scratch = with_program("writer");
    scratch.write("work", format!("./writer /mnt/ext4/many; {free}"));
    let script = format!("{free}; trace -t kernel:vfs_write 'kernel:ext4!*' -- sh work");
    let trace = guest.trace(&scratch, &script);
    assert_eq!(only(&trace, "return", "ext4_da_write_end")["value"], 64);
    let free: Vec<i64> = trace.run.stdout.lines().map(|line| line.parse().unwrap()).collect();
    println!("the trace took {} MiB", free[0] - free[1]);
    assert!(free[0] - free[1] < 512, "{free:?}");

    let run = guest.shell(&scratch, "callscope trace 'kernel:*' -- echo ran");
    assert_eq!((run.status, run.stdout.as_str()), (125, ""));
    assert!(run.stderr.contains("the limit on this machine is 4096"), "{}", run.stderr);
}
