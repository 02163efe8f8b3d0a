//! The BPF engine's own promises: whose events, how many are lost, and what is left behind.

use callscope_testkit::{Guest, Scratch, on_current_kernels, on_current_kernels_at_length};
use serde_json::Value;

use crate::{AWAIT, json_lines, only, with_program};

/// Lists what a tracer can leave in the kernel: programs, kprobes and functions that ftrace hooks.
const RESIDUE: &str = r"residue() {
    grep '\[bpf\]' /proc/kallsyms
    cat /sys/kernel/debug/kprobes/list /sys/kernel/tracing/{enabled_functions,kprobe_events}
}";

fn first_arguments<'a>(calls: &[&'a Value], name: &str) -> Vec<&'a Value> {
    calls.iter().map(|call| &call["args"][name]).collect()
}

on_current_kernels! {
    /// A stranger makes the same syscall all the while. Ids must be those of the namespace.
    fn only_the_command_and_its_descendants_are_traced_in_a_pid_namespace(guest) {
        let trace = guest.trace(&with_program("family"), r#"
            ./family stranger & stranger=$!
            unshare --pid --fork --mount-proc \
                callscope trace --format json -o "$events" syscall:access -- ./family
            kill $stranger"#);
        let calls = trace.of("call", "access");
        let calls = calls.iter().filter(|call| call["args"]["filename"] != "/etc/ld.so.preload");
        let line = |call: &&Value| {
            format!("{} {} {}", call["args"]["filename"].as_str().unwrap(), call["pid"], call["tid"])
        };
        assert_eq!(calls.map(line).collect::<Vec<_>>(), trace.run.stdout.lines().collect::<Vec<_>>());
        assert_eq!(trace.run.stdout.lines().count(), 4);
    }

    /// The shell waits in `read` until told, so each step falls inside or outside a set for sure.
    fn a_running_process_is_traced_and_its_probe_sets_are_switched(guest) {
        let scratch = Scratch::empty();
        scratch.write("probes.toml", r#"
            sets.folders.probes = ["kernel:vfs_mkdir name=dentry->d_name.name:string"]
            sets.links.probes = ["syscall:symlinkat"]
            sets.slip.probes = ["syscall:symlinkta"]"#);
        let trace = guest.trace(&scratch, &format!(r#"{AWAIT}
            mkfifo orders
            (while read -r name; do mkdir /dev/shm/$name; ln -s $name link-$name; done < orders) & target=$!
            exec 3> orders
            step() {{ echo $1 >&3; await test -L link-$1; }}
            trace --probes probes.toml --only folders --name sets -p $target 2> log 3>&- &
            await grep -q attached log
            step first
            callscope enable links --name sets && step both
            callscope disable folders --name sets && step second && callscope sets --name sets
            callscope enable folders --name sets && step again
            exec 3>&-; wait; cat log >&2"#));
        assert_eq!(trace.run.stdout, "folders  off  1 probe\nlinks    on   1 probe\nslip     off  1 probe\n");
        assert!(trace.run.stderr.contains("warning: in the set slip: "), "{}", trace.run.stderr);
        let folders = trace.of("call", "vfs_mkdir");
        let links = trace.of("call", "symlinkat");
        assert_eq!(first_arguments(&folders, "name"), ["first", "both", "again"]);
        assert_eq!(first_arguments(&links, "oldname"), ["both", "second", "again"]);
        assert_eq!(trace.summary()["lost"], 0);
    }

    fn a_path_on_an_untouched_page_is_read_and_tested_at_the_return(guest) {
        let probe = r#"'syscall:access if filename == "/wanted"'"#;
        let trace = guest.trace(&with_program("untouched"), &format!("trace {probe} -- ./untouched"));
        assert_eq!(only(&trace, "call", "access")["args"]["filename"], "/wanted");
        only(&trace, "return", "access");
    }

    /// Timer interrupts land in the long read, whose only traced callee they would be.
    fn interrupts_are_nobodys_callees_and_callscope_is_not_traced(guest) {
        let probes = "kernel:read_zero kernel:hrtimer_interrupt kernel:update_process_times";
        let read = "dd if=/dev/zero of=/dev/null bs=64M count=4 status=none";
        let own = guest.trace(&Scratch::empty(), &format!("trace {probes} -- {read}"));
        assert_eq!(own.outline(), [">read_zero", "<read_zero"].repeat(4));

        let all = guest.trace(&Scratch::empty(), &format!("{AWAIT}
            callscope trace --format json -o \"$events\" -a {probes} syscall:write 2> log & tracer=$!
            await grep -q 'every process' log; {read}; kill -INT $tracer; wait $tracer"));
        let of_dd = |function| all.of("call", function).into_iter().filter(|it| it["comm"] == "dd");
        assert_eq!(of_dd("read_zero").count(), 4);
        assert!(of_dd("hrtimer_interrupt").count() > 0);
        assert!(of_dd("hrtimer_interrupt").all(|call| call["depth"] == 0));
        assert!(of_dd("update_process_times").all(|call| call["depth"] == 1));
        assert!(all.events.iter().all(|event| event["comm"] != "callscope"));
    }

    /// The command stops callscope, and then makes more calls than the ring can hold. Each is a
    /// trigger, with one call beneath it.
    fn what_a_full_ring_drops_is_counted_exactly(guest) {
        const CALLS: u64 = 12_000;
        let summary = guest.sh(&with_program("flood"), &format!(
            "callscope trace --format json --on-full drop -t 'syscall:access $stack {}' \
                 kernel:do_faccessat -- ./flood {CALLS} | tail -n 1",
            (0..8).map(|at| format!("s{at}=filename+{at}:string")).collect::<Vec<_>>().join(" ")
        ));
        let summary = &json_lines(&summary)[0];
        let calls = summary["calls"].as_u64().unwrap();
        let lost = summary["lost"].as_u64().unwrap();
        assert!(lost > 0, "{summary}");
        // The loader makes one call of its own.
        assert_eq!(2 * calls + lost, 4 * (CALLS + 1), "{summary}");
    }

    fn nothing_is_left_in_the_kernel_after_sigkill(guest) {
        let during = guest.sh(&Scratch::empty(), &format!(r#"{AWAIT}; {RESIDUE}
            is_clean() {{ [[ -z $(residue) ]]; }}
            await is_clean
            callscope trace -a -o /dev/null kernel:vfs_symlink syscall:symlink 'kernel:eql!eql_open' \
                tracepoint:sched:sched_process_fork 2> log & tracer=$!
            await grep -q 'every process' log
            residue; kill -KILL $tracer; await is_clean"#));
        assert!(["vfs_symlink", "[bpf]", "eql:eql_open"].iter().all(|it| during.contains(it)), "{during}");
    }
}

/// Each lack is staged in a mount namespace, since a real lockdown cannot be lifted.
#[test]
fn what_the_kernel_lacks_is_named_with_its_remedy() {
    for (staging, problem, remedy) in [
        ("mount -t tmpfs none /sys/kernel/btf", "no BTF", "CONFIG_DEBUG_INFO_BTF"),
        ("mount -t tmpfs none /sys/bus/event_source", "no kprobes", "CONFIG_KPROBE_EVENTS"),
        (
            "mount -t tmpfs none /sys/kernel/security
             echo none integrity [confidentiality] > /sys/kernel/security/lockdown",
            "lockdown",
            "lockdown=integrity",
        ),
        ("set -- setpriv --reuid 65534 --clear-groups", "no permission", "root"),
    ] {
        let trace = r#""$@" ./callscope trace kernel:vfs_read -- true"#;
        let script = format!(
            "chmod 755 . && cp $(command -v callscope) . && unshare --mount sh -c '{staging}\n{trace}'"
        );
        let run = Guest::Linux6_12.shell(&Scratch::empty(), &script);
        assert_eq!((run.status, run.stderr.lines().count()), (125, 1), "{}", run.stderr);
        assert!(run.stderr.contains(problem) && run.stderr.contains(remedy), "{}", run.stderr);
    }
}

on_current_kernels_at_length! {
    /// Many of the timer's interrupts land in the probe of the syscall, whose condition never holds.
    fn what_interrupts_do_during_another_probe_is_shown_or_counted(guest) {
        const EXPIRIES: u64 = 300;
        let scratch = with_program("interrupted");
        let busy_probes = [
            "kernel:__x64_sys_getpgid if $comm == \"nobody\"",
            "tracepoint:raw_syscalls:sys_enter if id == 9999",
        ];
        for (probe, function, records) in [
            ("kernel:posix_timer_fn", "posix_timer_fn", 2),
            ("'tracepoint:signal:signal_generate if sig == 12'", "signal:signal_generate", 1),
        ] {
            for busy in busy_probes {
                let trace = guest.trace(&scratch, &format!("{AWAIT}; rm -f log
                    taskset -c 0 callscope trace --format json -o \"$events\" -a {probe} '{busy}' \
                        2> log & tracer=$!
                    await grep -qs 'every process' log
                    expiry=/sys/kernel/tracing/events/timer/hrtimer_expire_entry
                    echo > /sys/kernel/tracing/trace; echo 1 > $expiry/enable
                    taskset -c 1 ./interrupted {EXPIRIES}
                    echo 0 > $expiry/enable; kill -INT $tracer; wait $tracer
                    grep -c posix_timer_fn /sys/kernel/tracing/trace"));
                // A recent kernel skips the timer's function if the time is up before it is set.
                let by_interrupt: u64 = trace.run.stdout.trim().parse().unwrap();
                let events = if function == "posix_timer_fn" { by_interrupt } else { EXPIRIES };
                let shown = trace.events.iter().filter(|it| it["function"] == function).count() as u64;
                let lost = trace.summary()["lost"].as_u64().unwrap();
                let is_exact = lost > 0 && shown + lost == records * events;
                assert!(is_exact, "{probe} during {busy}: {shown} + {lost} of {events}");
            }
        }
    }

    fn the_whole_kernel_is_traced_and_stays_healthy(guest) {
        if !guest.has_multi_links() {
            let run = guest.shell(&Scratch::empty(), "callscope trace 'kernel:*' -- echo ran");
            return assert!(run.status == 125 && run.stderr.contains("too many"), "{run:?}");
        }
        let trace = guest.trace(
            &with_program("writer"),
            "dmesg --clear; trace -t main 'kernel:*' -- ./writer /mnt/ext4/whole-kernel &&
             dmesg --level emerg,alert,crit,err; wc -c < /mnt/ext4/whole-kernel",
        );
        assert_eq!(trace.run.stdout, "64\n");
        assert!(trace.summary()["probed"].as_u64().unwrap() > 20_000);
        assert_eq!(trace.summary()["lost"], 0);
        assert_eq!(only(&trace, "return", "ext4_da_write_end")["value"], 64);
        let name = |event: &Value| event["function"].as_str().unwrap_or_default().to_owned();
        let of_interrupts = |name: &String| name.contains("sysvec") || name == "hrtimer_interrupt";
        assert_eq!(trace.events.iter().map(name).find(of_interrupts), None);
    }
}
