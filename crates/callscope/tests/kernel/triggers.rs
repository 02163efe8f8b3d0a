//! One marked function, and all that runs beneath it.

use callscope_testkit::{Guest, Scratch, on_current_kernels};

use crate::{json_lines, only, path_to, with_program};

on_current_kernels! {
    fn a_module_is_traced_under_main_of_a_stripped_program(guest) {
        let output = guest.sh(
            &Scratch::empty(),
            "callscope record -t main 'kernel:ext4!*' -- ls /mnt/ext4 >/dev/null &&
            callscope replay --format json && echo && callscope replay --format stap",
        );
        let (json, stap) = output.split_once("\n\n").unwrap();
        let events = json_lines(json);
        let shown = || events.iter().filter(|event| event["depth"].is_u64());
        assert!(shown().all(|event| (event["depth"] == 0) == (event["function"] == "main")));
        assert!(shown().all(|event| event["function"] == "main" || event["object"] == "ext4"));

        let start = events.iter().position(|event| event["function"] == "ext4_readdir").unwrap();
        let [readdir, callee] = events[start..].first_chunk().unwrap();
        assert_eq!((&readdir["space"], &readdir["depth"]), (&"kernel".into(), &1.into()));
        assert!(readdir["args"]["file"].as_str().unwrap().starts_with("0xff"));
        assert_eq!(callee["depth"], 2);
        let end = events[start + 1..].iter().find(|event| event["depth"] == 1).unwrap();
        assert_eq!((&end["function"], &end["value"]), (&"ext4_readdir".into(), &0.into()));

        let has_line = |text| stap.lines().any(|line| line.contains(" ls(") && line.contains(text));
        assert!(has_line("->ext4_readdir file=0xff") && has_line("<-ext4_readdir return=0x0"), "{stap}");
    }

    fn a_kernel_trigger_shows_a_write_down_to_the_file_system(guest) {
        // Without multi links, a whole module brings the functions between its own with it.
        let between = if guest.has_multi_links() { "kernel:generic_perform_write" } else { "" };
        let script = format!("trace -t kernel:vfs_write 'kernel:ext4!*' {between} -- ./writer");
        let trace = guest.trace(&with_program("writer"), &script);

        let chain = ["vfs_write", "ext4_file_write_iter", "ext4_buffered_write_iter", "generic_perform_write"];
        for last in ["ext4_da_write_begin", "ext4_da_write_end"] {
            assert_eq!(path_to(&trace, last), [&chain[..], &[last]].concat());
        }
        for function in chain.iter().chain(&["ext4_da_write_end"]) {
            assert_eq!(only(&trace, "return", function)["value"], 64, "{function}");
        }
        let write = &only(&trace, "call", "vfs_write")["args"];
        assert_eq!((&write["buf"], &write["count"]), (&"x".repeat(64).into(), &64.into()));
        let begin = &only(&trace, "call", "ext4_da_write_begin")["args"];
        assert_eq!((&begin["pos"], &begin["len"]), (&0.into(), &64.into()));
        assert_eq!(only(&trace, "return", "ext4_da_write_begin")["value"], 0);
        assert_eq!(only(&trace, "call", "ext4_da_write_end")["args"]["copied"], 64);
        assert!(trace.events.iter().all(|event| event["space"] != "user"));
    }

    /// The program has a CPU to itself. Recent kernels would hide its syscalls while callscope was
    /// preempted there inside one of its own.
    fn user_calls_syscalls_and_kernel_calls_nest_in_every_iteration(guest) {
        let script = "taskset -c 0 callscope trace --format json -o \"$events\" \
            -t step put 'syscall:*' kernel:vfs_write -- taskset -c 1 ./steps";
        let trace = guest.trace(&with_program("steps"), script);
        let once = [">step", " >put", "  >write", "   >vfs_write", "   <vfs_write", "  <write", " <put", "<step"];
        assert_eq!(trace.outline(), once.repeat(1000));
        assert!(trace.of("call", "vfs_write").iter().all(|call| call["args"]["count"] == 1));
        let results = trace.of("return", "step").into_iter().map(|event| event["value"].as_i64());
        assert!(results.eq((101..1101).map(Some)));
    }
}

#[test]
fn without_multi_links_a_bare_trigger_shows_direct_callees_and_says_what_to_add() {
    let script = "trace -t kernel:vfs_write -- ./writer /mnt/ext4/direct";
    let trace = Guest::Linux6_1.trace(&with_program("writer"), script);
    let path = path_to(&trace, "security_file_permission");
    assert_eq!(path, ["vfs_write", "rw_verify_area", "security_file_permission"]);
    assert!(trace.run.stderr.contains("'kernel:ext4!*'"), "{}", trace.run.stderr);
}

#[test]
fn without_multi_links_the_whole_kernel_is_refused_with_a_way_forward() {
    let run = Guest::Linux6_1.shell(&Scratch::empty(), "callscope trace 'kernel:*' -- echo ran");
    assert_eq!((run.status, run.stdout.as_str()), (125, ""));
    assert!(run.stderr.contains("too many") && run.stderr.contains("narrow"), "{}", run.stderr);
}
