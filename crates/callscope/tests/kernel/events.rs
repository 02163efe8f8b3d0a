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

    /// ftrace watches the same events.
    fn fields_read_as_ftrace_prints_them_and_their_names_work_in_conditions(guest) {
        let scratch = crate::with_program("appender");
        scratch.write("work", "cd /sys/kernel/tracing; echo > trace; echo $$ > set_event_pid
            echo ext4_sync_file_enter kmalloc sched_switch > set_event
            exec \"$OLDPWD/appender\" /mnt/ext4/fields 1");
        let output = guest.sh(&scratch, "callscope record tp:ext4_sync_file_enter \
                'tp:kmalloc if gfp_flags == GFP_KERNEL' \
                'tp:sched_switch if prev_state == D' 'kernel:ext4_create folder=dir->i_mode' \
                'syscall:openat if flags & O_CREAT && $retval != -EEXIST' -- bash work
            callscope replay; echo ===; callscope replay --format json; echo ===
            cd /sys/kernel/tracing; echo > set_event; echo > set_event_pid; grep appender- trace");
        let [tree, json, ftrace] = output.split("===\n").collect::<Vec<_>>()[..] else { panic!("{output}") };

        let device = ftrace.split("ext4_sync_file_enter: dev ").nth(1).unwrap().split(' ').next().unwrap();
        assert!(tree.contains(&format!("dev={device},")), "{device}: {tree}");
        for (field, ending) in [("gfp_flags=GFP_KERNEL", " "), ("prev_state=D", " ")] {
            assert!(ftrace.contains(&format!("{field}{ending}")), "{field}: {ftrace}");
            let name = field.split('=').next().unwrap();
            let mut lines = tree.lines().filter(|line| line.contains(&format!("{name}="))).peekable();
            assert!(lines.peek().is_some() && lines.all(|line| line.contains(&format!("{field},"))), "{tree}");
        }
        assert!(tree.contains("mode=0100600") && tree.contains("folder=040755") && tree.contains("filename=\"/mnt/ext4/fields\""), "{tree}");
        assert!(!tree.contains("O_RDONLY"), "{tree}");
        let events = crate::json_lines(json);
        for field in ["dev", "gfp_flags", "prev_state", "mode"] {
            let mut values = events.iter().filter_map(|event| event["args"].get(field)).peekable();
            assert!(values.peek().is_some() && values.all(|value| value.is_u64()), "{field}");
        }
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
