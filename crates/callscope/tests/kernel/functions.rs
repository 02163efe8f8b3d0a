//! Probes on kernel functions, typed from BTF alone.

use callscope_testkit::{Scratch, on_current_kernels};
use serde_json::json;

use crate::{REFRESH_STATS, SERVERLESS_MOUNT, only, with_program};

on_current_kernels! {
    fn a_result_is_the_generation_that_lsattr_prints(guest) {
        let script = "trace kernel:get_random_u32 -- touch /mnt/ext4/new && lsattr -v /mnt/ext4/new";
        let trace = guest.trace(&Scratch::empty(), script);
        let generation: u64 = trace.run.stdout.split(' ').next().unwrap().parse().unwrap();
        let returns = trace.of("return", "get_random_u32");
        // The allocator may draw numbers too, before or after.
        assert!(returns.iter().any(|event| event["value"] == generation), "{generation}: {returns:?}");
    }

    fn values_are_typed_and_what_cannot_be_probed_costs_only_itself(guest) {
        let trace = guest.trace(
            &Scratch::empty(),
            "trace kernel:__x64_sys_symlinkat 'kernel:ext4_symlink dir->i_ino name=dentry->d_name.name:string' \
                'kernel:filename_create%return if $retval == -17' kernel:__check_block_validity kernel:m_show \
                kernel:do_int3 kernel:sched_clock \
                -- sh -c 'ln -sT target-xyz /mnt/ext4/typed; ln -sT again /mnt/ext4/typed; cat /proc/mounts /proc/modules'",
        );
        let args = &only(&trace, "call", "ext4_symlink")["args"];
        assert_eq!([&args["symname"], &args["name"], &args["dir->i_ino"]], [&json!("target-xyz"), &json!("typed"), &json!(2)]);
        let results: Vec<_> = trace.of("return", "__x64_sys_symlinkat").iter().map(|e| &e["value"]).collect();
        assert_eq!(results, [0, -17]);
        assert_eq!(only(&trace, "return", "filename_create")["value"], -17);

        let clone = trace.of("call", "__check_block_validity")[0];
        assert_eq!(clone["args"], json!({}), "a clone must not be read with its source's prototype");
        // One m_show prints a mount and the other a module.
        assert!(trace.of("call", "m_show").len() >= trace.run.stdout.lines().count());

        let skipped = trace.summary()["skipped"].as_array().unwrap();
        let skipped: Vec<_> = skipped.iter().map(|s| [&s["function"], &s["reason"]]).collect();
        assert_eq!(skipped, [["do_int3", "blacklisted"], ["sched_clock", "notrace"]]);
    }

    /// The oracle is the link in /proc, which the kernel's own `d_path` makes.
    fn a_path_is_whole_across_mount_points(guest) {
        let scratch = Scratch::empty();
        scratch.write("work", r#"
            put() { readlink /proc/$BASHPID/fd/1 >&3; printf seven..; }
            exec 3>&1
            put > $1/file; put > /mnt/ext4/paths/file; put > /dev/null; put | read -r"#);
        let trace = guest.trace(&scratch, "deep=/mnt/ext4/paths/inner/$(printf %0200d 1)/$(printf %0200d 2)
            mkdir -p /mnt/ext4/paths/inner && mount -t tmpfs none /mnt/ext4/paths/inner && mkdir -p $deep
            trace 'kernel:vfs_write file:path own=file->f_path.dentry:path if count == 7' \
                'kernel:ext4_file_open name=filp:path if name ~ \"/mnt/ext4/pa*\"' -- bash work $deep
            umount /mnt/ext4/paths/inner");
        let writes = trace.of("call", "vfs_write");
        let paths = writes.iter().map(|call| call["args"]["file"].as_str().unwrap_or_default());
        assert_eq!(Vec::from_iter(paths), Vec::from_iter(trace.run.stdout.lines()), "{writes:?}");
        assert_eq!((writes.len(), &writes[1]["args"]["own"]), (4, &json!("/paths/file")));
        assert_eq!(only(&trace, "call", "ext4_file_open")["args"]["name"], "/mnt/ext4/paths/file");
    }

    fn a_function_pointer_in_a_struct_is_named(guest) {
        let script = format!(
            "callscope trace -a 'kernel:__queue_work work->func' 'kernel:process_one_work work->func' \
                --format json -o events.json &
            seen() {{ grep -qs \"$1.*refresh_vm_stats\" events.json; }}
            until seen __queue_work && seen process_one_work; do
                kill -0 $! || exit; {REFRESH_STATS}; sleep 0.2
            done
            kill $!; wait $!"
        );
        let trace = guest.trace(&Scratch::empty(), &script);
        for (function, comm) in [("__queue_work", "bash"), ("process_one_work", "kworker/")] {
            let calls = trace.of("call", function);
            let refresh = calls.iter().find(|call| call["args"]["work->func"] == "refresh_vm_stats");
            assert!(refresh.expect(function)["comm"].as_str().unwrap().starts_with(comm));
        }
    }

    fn a_module_that_loads_during_the_trace_is_picked_up(guest) {
        // A glob's probes go in some time after the module does, so the mount is tried until it is seen.
        let scratch = Scratch::empty();
        scratch.write("work", format!("modprobe orangefs
            until grep -q '\"return\"' events.json; do {SERVERLESS_MOUNT}; done"));
        let trace = guest.trace(&scratch, "rmmod orangefs; trace 'kernel:orangef?!service_operation' -- sh work");
        let args = &trace.of("call", "service_operation")[0]["args"];
        assert_eq!((&args["op_name"], &args["flags"]), (&json!("orangefs_mount"), &json!(0)));
        assert_eq!(trace.of("return", "service_operation")[0]["value"], -110);
        let late = trace.summary()["skipped"].as_array().unwrap().last().unwrap();
        assert_eq!([&late["object"], &late["reason"]], ["orangefs", "calls-may-be-missed"]);
    }

    fn every_blocked_call_returns_or_is_counted_as_lost(guest) {
        let trace = guest.trace(&with_program("readers"), "trace 'kernel:vfs_read if count == 7' -- ./readers");
        let lost = trace.summary()["lost"].as_u64().unwrap() as usize;
        let returns = trace.of("return", "vfs_read");
        let seen = returns.iter().filter(|event| event["value"] == 0).count();
        let missed = returns.iter().filter(|event| event["value"]["unavailable"].is_string()).count();
        assert_eq!((seen + lost, missed), (200, lost));
        assert!(trace.of("unwind", "vfs_read").is_empty());
    }
}
