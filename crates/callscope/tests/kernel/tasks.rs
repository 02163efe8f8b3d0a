//! Choosing tasks under `-a`, and the interrupts that run on a task's time.

use callscope_testkit::{Guest, Scratch, on_current_kernels};

use crate::{AWAIT, only, with_program};

on_current_kernels! {
    /// Each of the three tests keeps out one of the four processes.
    fn only_the_tasks_that_pass_every_filter_are_traced(guest) {
        let trace = guest.trace(&Scratch::empty(), &format!(r#"{AWAIT}
            groups=/sys/fs/cgroup; mountpoint -q $groups || mount -t cgroup2 none $groups
            mkdir -p $groups/service/inner $groups/other; chmod 755 .
            callscope trace --format json -o "$events" -a --cgroup /service --uid 7 --comm 'r?d*[rs]' \
                'syscall:rmdir $pid $tid uid=$uid cpu=$cpu $cgroup parent=$task->real_parent->comm' \
                'kernel:do_exit own=$task->tgid if $uid == 7' syscall:unlinkat 2> log & tracer=$!
            await grep -q 'every process' log
            run() {{
                (echo $BASHPID > $groups/$1/cgroup.procs; exec taskset -c 1 setpriv --reuid $2 $3 $4 2> /dev/null)
            }}
            run other 7 rmdir wrong-cgroup; run service 8 rmdir wrong-user
            run service 7 'rm -d' wrong-name; run service/inner 7 rmdir right
            kill -INT $tracer; wait $tracer; stat -c %i $groups/service/inner"#));
        assert_eq!(trace.outline()[..3], [">rmdir", "<rmdir", ">do_exit"]);
        let call = only(&trace, "call", "rmdir");
        let cgroup: u64 = trace.run.stdout.trim().parse().unwrap();
        let expected = serde_json::json!({
            "pathname": "right", "$pid": call["pid"], "$tid": call["tid"], "uid": 7, "cpu": 1,
            "$cgroup": cgroup, "parent": "bash",
        });
        assert_eq!(call["args"], expected);
        assert_eq!(only(&trace, "call", "do_exit")["args"]["own"], call["pid"]);
    }

    /// A loopback packet is received in a softirq, inside the sender's syscall.
    fn a_softirq_inside_a_trigger_is_shown_marked_and_as_no_callee(guest) {
        let script = "trace --interrupts -t syscall:sendto kernel:{udp_sendmsg,ip_rcv} \
            'kernel:udp_rcv to=-4(skb->data):ipv4 port=+2(skb->data):be16 if port == 5555' \
            -- ./sender 127.0.0.1";
        let trace = guest.trace(&with_program("sender"), script);
        let outline = trace.outline();
        assert_eq!(outline[..5], [">sendto", " >udp_sendmsg", ">ip_rcv", " >udp_rcv", " <udp_rcv"]);
        assert_eq!(only(&trace, "call", "udp_rcv")["interrupt"], "softirq");
        let packet = &only(&trace, "call", "udp_rcv")["args"];
        assert!(packet["to"] == "127.0.0.1" && packet["port"] == 5555, "{packet}");
        assert!(only(&trace, "return", "udp_sendmsg").get("interrupt").is_none());
    }
}

/// What the kernel skips on the time of other tasks is no loss of this one's.
#[test]
#[ignore = "long"]
fn a_bare_trigger_follows_a_packet_into_its_softirq() {
    let script = "trace --interrupts -t syscall:sendto -- ./sender 127.0.0.1";
    let trace = Guest::Linux6_12.trace(&with_program("sender"), script);
    assert_eq!(only(&trace, "call", "udp_rcv")["interrupt"], "softirq");
    assert_eq!(trace.summary()["lost"], 0, "{}", trace.run.stderr);
}

#[test]
fn a_filter_that_can_match_nothing_is_refused() {
    for (filter, cause) in [
        ("-a --cgroup /absent", "no such cgroup"),
        ("-a --comm systemd-journald", "first 15 bytes"),
        ("--uid 0 -- true", "cannot be used with"),
    ] {
        let script = format!("callscope trace syscall:read {filter}");
        let run = Guest::Linux6_12.shell(&Scratch::empty(), &script);
        assert!(run.status != 0 && run.stderr.contains(cause), "{filter}: {run:?}");
    }
}
