//! Syscall and tracepoint probes.

use callscope_testkit::{Scratch, on_current_kernels};
use serde_json::json;

use crate::REFRESH_STATS;

on_current_kernels! {
    fn syscalls_show_paths_flags_bytes_and_errors(guest) {
        let scratch = Scratch::empty();
        scratch.write("note", "hello, guest\n");
        let script = "trace 'syscall:openat who=$comm' syscall:read -- cat note absent | cat";
        let trace = guest.trace(&scratch, script);

        let start = trace.events.iter().position(|e| e["args"]["filename"] == "note").unwrap();
        let [open, opened, read, filled] = trace.events[start..].first_chunk().unwrap();
        let expected = json!({"dfd": "AT_FDCWD", "filename": "note", "flags": "O_RDONLY", "mode": 0, "who": "cat"});
        assert_eq!((&open["object"], &open["args"]), (&json!("syscall"), &expected));
        assert_eq!(read["args"]["fd"], opened["value"]);
        assert_eq!((&filled["args"]["buf"], &filled["value"]), (&json!("hello, guest\n"), &json!(13)));

        let absent = trace.events.iter().position(|e| e["args"]["filename"] == "absent").unwrap();
        assert_eq!(trace.events[absent + 1]["value"], -2);
    }

    fn a_buffer_that_the_call_did_not_fill_is_shown_as_its_address(guest) {
        let scratch = Scratch::empty();
        scratch.write("short.c", "#include <sys/socket.h>
            int main(void) {
                int pair[2];
                char text[8] = \"stale\";
                socketpair(AF_UNIX, SOCK_DGRAM, 0, pair);
                send(pair[0], \"long\", 4, 0);
                return recv(pair[1], text, 2, MSG_TRUNC) != 4;
            }");
        scratch.sh("gcc short.c -o short");
        let trace = guest.trace(&scratch, "trace syscall:recvfrom -- ./short");
        let end = crate::only(&trace, "return", "recvfrom");
        assert!(end["value"] == 4 && end["args"]["ubuf"].as_str().unwrap().starts_with("0x"), "{end}");
    }

    fn tracepoints_name_work_where_it_is_queued_and_where_it_runs(guest) {
        // The trace has no way to say that it has begun, so the work is queued until it ends.
        let script = format!(
            "trace -a 'tracepoint:workqueue:*' --duration 5s &
            while kill -0 $! 2>/dev/null; do {REFRESH_STATS}; sleep 0.2; done; wait $!"
        );
        let trace = guest.trace(&Scratch::empty(), &script);
        let refreshes = |name| {
            let hits = trace.of("hit", name).into_iter();
            hits.filter(|hit| hit["args"]["function"] == "refresh_vm_stats").collect::<Vec<_>>()
        };
        let queued = refreshes("workqueue:workqueue_queue_work");
        let started = refreshes("workqueue:workqueue_execute_start");
        assert!(queued.iter().all(|hit| hit["comm"] == "bash" && hit["args"]["workqueue"] == "events"));
        assert!(started.iter().all(|hit| hit["comm"].as_str().unwrap().starts_with("kworker/")));
        assert!(queued.iter().any(|q| started.iter().any(|s| s["args"]["work"] == q["args"]["work"])));
    }
}
