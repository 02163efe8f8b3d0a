//! Nothing vanishes without a word.

use callscope_testkit::{Trace, on_current_kernels, on_current_kernels_at_length};
use serde_json::Value;

use crate::{only, with_program};

/// Runs its arguments in a network of its own, in which a packet for 10.0.0.2 passes through three
/// tunnels, each inside the last.
const STACKED_NETWORK: &str = r#"
    ip() { busybox ip "$@"; }
    ip link add sink type dummy; ip link set sink up; ip addr add 10.0.3.1/24 dev sink
    for n in 2 1 0; do
        ip tunnel add t$n mode ipip remote 10.0.$((n + 1)).2
        ip addr add 10.0.$n.1/24 dev t$n; ip link set t$n up
    done
    "$@""#;

/// Has another tracer keep so much on the shadow stack for each call that only 14 calls fit.
const CROWD_SHADOW_STACK: &str = r#"
    tracing=/sys/kernel/tracing
    for n in 1 2 3 4; do
        echo "f:crowd/e$n *_xmit%return" '$arg1 $arg2 $arg3 $arg4 $arg5 $arg6' >> $tracing/dynamic_events
    done
    echo 1 > $tracing/events/crowd/enable
    trap 'echo 0 > $tracing/events/crowd/enable; echo > $tracing/dynamic_events' EXIT"#;

fn skipped<'a>(trace: &'a Trace, reason: &str) -> Vec<&'a Value> {
    let all = trace.summary()["skipped"].as_array().unwrap();
    all.iter().filter(|refusal| refusal["reason"] == reason).collect()
}

on_current_kernels! {
    /// A loopback packet is received in a softirq, inside the sender's call.
    fn what_ran_in_an_interrupt_is_counted(guest) {
        let script = "trace kernel:udp_sendmsg 'kernel:udp_rcv' -- ./sender 127.0.0.1";
        let trace = guest.trace(&with_program("sender"), script);
        assert_eq!(trace.outline(), [">udp_sendmsg", "<udp_sendmsg"]);
        let [admission] = skipped(&trace, "in-interrupt")[..] else { panic!("{}", trace.summary()) };
        assert!(admission["message"].as_str().unwrap().ends_with("): 1"), "{admission}");
    }

    fn calls_beneath_the_depth_limit_are_counted_exactly(guest) {
        let scratch = with_program("sender");
        scratch.write("network", STACKED_NETWORK);
        let has_limit = guest.version() >= (6, 14);
        let crowd = if has_limit { CROWD_SHADOW_STACK } else { "" };
        let probes = "kernel:{__dev_queue,dev_hard_start,ipip_tunnel,ip_tunnel,iptunnel,dummy}_xmit";
        let trace = guest.trace(&scratch, &format!("modprobe -a dummy ipip; {crowd}
            unshare --net bash network callscope trace --format json -o \"$events\" {probes} \\
                -- ./sender 10.0.0.2"));
        let count = |field: &str| trace.summary()[field].as_u64().unwrap();
        // Five calls for each tunnel, and three for the last device.
        assert_eq!(2 * count("calls") + count("lost"), 2 * 18, "{:?}", trace.outline());
        assert_eq!(count("lost") > 0, has_limit, "{}", trace.run.stderr);
        assert_eq!(!skipped(&trace, "too-deep").is_empty(), has_limit);
    }
}

on_current_kernels_at_length! {
    fn a_bare_trigger_shows_where_bpf_fails_and_says_what_it_leaves_out(guest) {
        let script = "trace -t syscall:bpf -- ./sender 127.0.0.1 && callscope explain kernel:rcu_core";
        let trace = guest.trace(&with_program("sender"), script);
        assert!(trace.run.stdout.contains("Globs and bare triggers leave it out"), "{:?}", trace.run);
        if !guest.has_multi_links() {
            return assert!(trace.run.stderr.contains("only the nearest"), "{}", trace.run.stderr);
        }
        assert_eq!(only(&trace, "return", "array_map_alloc_check")["value"], -22);
        let unsafe_ones = skipped(&trace, "unsafe-to-probe");
        let names: Vec<_> = unsafe_ones.iter().map(|it| it["function"].as_str().unwrap()).collect();
        assert!(names.contains(&"_raw_spin_lock") && !names.contains(&"bpf_check"));
        assert!(!names.iter().any(|name| name.contains("traceiter") || name.contains("probestub")));
    }
}
