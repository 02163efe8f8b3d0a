//! The commands that answer a question, on kernel probes: `why`, `top` and `export`.

use callscope_testkit::{Guest, Scratch, on_current_kernels};

use crate::{AWAIT, json_lines, with_program};

#[test]
fn why_leads_from_a_mount_to_the_option_that_is_wrong() {
    let output = Guest::Linux6_12.sh(
        &Scratch::empty(),
        "callscope record -t syscall:mount 'kernel:*mount*' 'kernel:*fs_pa*' 'kernel:*parse_*' \
            'kernel:*lookup*' -- mount -t ext4 -o commit=banana /dev/vda /mnt
        callscope why --format json",
    );
    let [failure] = &json_lines(&output)[..] else { panic!("{output}") };
    let chain = failure["chain"].as_array().unwrap();
    let functions = Vec::from_iter(chain.iter().map(|call| call["function"].as_str().unwrap()));
    assert!(matches!(functions[..], ["mount", .., "fs_param_is_u32"]), "{functions:?}");
    assert!(functions.contains(&"ext4_parse_param"), "{functions:?}");
    assert!(chain.iter().all(|call| call["value"] == -22), "{failure}");
}

#[test]
fn ctf_has_the_cpu_of_a_kernel_event() {
    let output = Guest::Linux6_12.sh(
        &with_program("appender"),
        "callscope record syscall:fsync -- sh -c 'for cpu in 1 0; do taskset -c $cpu ./appender cpus 1; done'
        callscope export --to ctf -o ctf && babeltrace2 ctf | grep -o 'cpu_id = [0-9]*'",
    );
    assert_eq!(output.replace("cpu_id = ", ""), "1\n1\n0\n0\n");
}

on_current_kernels! {
    /// At first callscope is stopped, and the calls' records would not fit in its buffer. Then it
    /// reads the sums on the CPU where the calls are made, and is preempted by them.
    fn top_counts_in_the_kernel_and_loses_nothing(guest) {
        const WHILE_STOPPED: u64 = 60_000;
        const READS: u64 = WHILE_STOPPED + 20_000;
        let run = guest.shell(&Scratch::empty(), &format!("{AWAIT}; cp $(command -v dd) reader
            taskset -c 0 callscope top -a 'kernel:vfs_read if count == 3' kernel:read_zero \
                --by comm --hist --format json 2> log & tracer=$!
            reads() {{ taskset -c 0 ./reader if=/dev/zero of=/dev/null bs=3 count=$1 status=none; }}
            await grep -q 'every process' log
            kill -STOP $tracer; reads {WHILE_STOPPED}
            kill -CONT $tracer; reads $(({READS} - {WHILE_STOPPED}))
            kill -INT $tracer; wait $tracer; cat log >&2"));
        assert!(run.stderr.contains(" 0 events lost"), "{}", run.stderr);
        let rows = json_lines(&run.stdout);
        let row = |function: &str| {
            let is_own = |row: &&serde_json::Value| row["function"] == function && row["by"]["comm"] == "reader";
            rows.iter().find(is_own).unwrap_or_else(|| panic!("{rows:?}"))
        };
        let [outer, inner] = ["vfs_read", "read_zero"].map(row);
        let buckets = outer["buckets"].as_array().unwrap();
        let in_buckets: u64 = buckets.iter().map(|bucket| bucket["count"].as_u64().unwrap()).sum();
        assert!(outer["calls"] == READS && inner["calls"] == READS && in_buckets == READS, "{rows:?}");
        let [total, own, callee] =
            [&outer["total_ns"], &outer["self_ns"], &inner["total_ns"]].map(|it| it.as_u64().unwrap());
        assert_eq!(total, own + callee);
    }
}
