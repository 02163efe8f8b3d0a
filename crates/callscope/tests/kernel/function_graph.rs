//! A trigger's tree against the kernel's own function graph tracer, which watches the same writes.

use std::collections::BTreeSet;

use callscope_testkit::{Trace, on_current_kernels};

use crate::with_program;

/// A call's depth and its function.
type Call = (usize, String);

/// What the kernel runs on behalf of an interrupt, on top of the interrupted call.
fn is_interrupt_root(name: &str) -> bool {
    name.starts_with("irq_e") || name.contains("softirq")
}

/// What both tracers watch. Every function would take an emulated kernel many minutes.
#[rustfmt::skip]
const WATCHED: [&str; 16] = [
    "vfs_write", "rw_verify_area", "security_file_*", "ext4_*", "__ext4_*", "jbd2_*", "generic_*",
    "file_*", "folio_*", "__folio_*", "filemap_*", "__filemap_*", "block_*", "__mark_inode_*",
    "_raw_spin_*", "__rcu_read_*",
];

/// Reads lines such as ` appender-7 |    ext4_file_write_iter [ext4]() {`.
fn parse_graph(text: &str) -> Vec<Call> {
    let mut calls = Vec::new();
    for line in text.lines() {
        let Some((_, call)) = line.rsplit_once("| ") else { continue };
        let name = call.trim_start();
        if let Some((symbol, _)) = name.split_once(['(', ' '])
            && name.contains("()")
            && !name.starts_with(['}', '/'])
        {
            calls.push(((call.len() - name.len()) / 2, symbol.to_owned()));
        }
    }
    calls
}

/// Takes out of the kernel's tree what callscope says that it has left out, and the interrupts. Those
/// are not asked for, and one that arrives during a probe is not counted either.
fn less_what_is_admitted(graph: &[Call], trace: &Trace) -> Vec<Call> {
    let skipped = trace.summary()["skipped"].as_array().unwrap();
    let admitted: BTreeSet<&str> =
        skipped.iter().filter_map(|it| it["function"].as_str()).collect();

    let mut kept = Vec::new();
    // The open calls: each one's depth in the kernel's tree, its name, and whether it is kept.
    let mut open: Vec<(usize, &str, bool)> = Vec::new();
    for (depth, symbol) in graph {
        open.retain(|(outer, ..)| outer < depth);
        let name = symbol.split('.').next().unwrap();
        let in_interrupt = open.iter().any(|(_, outer, _)| is_interrupt_root(outer));
        // A function and the body that the compiler split from it are one call.
        let is_own_body = symbol.contains(".part.") && open.last().is_some_and(|it| it.1 == name);
        let is_kept =
            !(admitted.contains(name) || is_own_body || is_interrupt_root(name) || in_interrupt);
        if is_kept {
            kept.push((open.iter().filter(|(.., is_kept)| *is_kept).count(), name.to_owned()));
        }
        open.push((*depth, name, is_kept));
    }
    kept
}

on_current_kernels! {
    fn the_tree_under_a_write_differs_only_as_the_summary_admits(guest) {
        let scratch = with_program("appender");
        scratch.write("work", "echo $$ >>/sys/kernel/tracing/set_ftrace_pid; exec ./appender /mnt/ext4/graph 3");
        let filter = format!("{} irq_e*_rcu *softirq*", WATCHED.join(" "));
        let probes = WATCHED.map(|name| format!("'kernel:{name}'")).join(" ");
        let trace = guest.trace(&scratch, &format!("set() {{ echo \"$2\" >/sys/kernel/tracing/$1; }}
            set set_ftrace_filter '{filter}'; set set_graph_function vfs_write; set set_ftrace_pid $$
            set current_tracer function_graph; set options/funcgraph-proc 1; set options/funcgraph-irqs 0
            trace -t 'kernel:vfs_write if $comm == \"appender\"' {probes} -- bash work
            grep ' appende.*|' /sys/kernel/tracing/trace
            set current_tracer nop; set set_graph_function; set set_ftrace_pid; set set_ftrace_filter"));

        let calls = trace.events.iter().filter(|event| event["event"] == "call");
        let as_call = |event: &serde_json::Value| {
            (event["depth"].as_u64().unwrap() as usize, event["function"].as_str().unwrap().to_owned())
        };
        let shown: Vec<Call> = calls.map(as_call).collect();
        let wanted = less_what_is_admitted(&parse_graph(&trace.run.stdout), &trace);
        assert_eq!(wanted.iter().filter(|(depth, _)| *depth == 0).count(), 3, "{wanted:?}");
        assert!(wanted.len() > 50, "{wanted:?}");
        let same = shown.iter().zip(&wanted).take_while(|(one, other)| one == other).count();
        let around = |calls: &[Call]| calls[same.saturating_sub(3)..calls.len().min(same + 6)].to_vec();
        assert!(shown == wanted, "at call {same}:\n{:?}\n{:?}", around(&shown), around(&wanted));
    }
}
