//! What needs the kernel's debug info: lines, inlined calls and clones.

use std::collections::BTreeSet;

use callscope_testkit::{Guest, Scratch};
use serde_json::{Value, json};

use crate::{AWAIT, SERVERLESS_MOUNT, json_lines, only};

const GUEST: Guest = Guest::Linux6_12WithDebugInfo;

#[test]
fn lines_fire_once_and_read_variables_after_the_stack_has_moved() {
    let probes = [18, 34, 69]
        .map(|line| format!("'kernel:ext4_symlink:{line} dentry->d_name.name:string symname'"));
    let script = format!("trace {} -- ln -s target-xyz /mnt/ext4/lnk", probes.join(" "));
    let trace = GUEST.trace(&Scratch::empty(), &script);
    let hits = trace.of("hit", "ext4_symlink");
    let lines: Vec<_> = hits.iter().map(|hit| hit["line"].as_u64().unwrap()).collect();
    assert_eq!(lines, [0, 16, 51].map(|further| lines[0] + further));
    let expected = json!({"dentry->d_name.name": "lnk", "symname": "target-xyz"});
    assert!(hits.iter().all(|hit| hit["args"] == expected), "{hits:?}");
}

#[test]
fn a_comment_is_refused_with_the_nearest_lines() {
    let run = GUEST.shell(&Scratch::empty(), "callscope trace kernel:ext4_symlink:26 -- echo ran");
    assert_eq!((run.status, run.stdout.as_str()), (125, ""));
    let says = |text| run.stderr.contains(text);
    assert!(says("no code at ext4_symlink:26") && says("ext4_symlink:28"), "{}", run.stderr);
}

#[test]
#[ignore = "long"]
fn every_line_on_offer_attaches_at_once_inside_its_own_function() {
    let scratch = Scratch::empty();
    let offered = |function: &str| {
        let script = format!("modprobe orangefs; callscope lines kernel:{function} --format json");
        let rows = json_lines(&GUEST.sh(&scratch, &script));
        let offsets = rows.iter().filter(|row| row["probeable"] == true).map(|row| &row["offset"]);
        offsets.map(|offset| format!("kernel:{function}:{offset}")).collect::<Vec<_>>()
    };
    let lines = [offered("ext4_symlink"), offered("service_operation")];
    assert!(lines.iter().all(|lines| lines.len() > 30), "{lines:?}");

    scratch.write(
        "work",
        format!(
            "grep -E ' k  ' /sys/kernel/debug/kprobes/list | grep -v DISABLED
        ln -s target /mnt/ext4/every-line; {SERVERLESS_MOUNT}"
        ),
    );
    let script = format!(
        "{AWAIT}; await sh -c '! grep -q . /sys/kernel/debug/kprobes/list'
        trace {} 'kernel:service_operation op->tag' 'kernel:service_operation:* op->tag op_name' -- sh work",
        lines.concat().join(" ")
    );
    let trace = GUEST.trace(&scratch, &script);
    assert_eq!(trace.summary()["skipped"], json!([]));

    // The kernel's own list says where it put the probes. That of the trial is off, but defined.
    let symbols = trace.run.stdout.lines().map(|line| line.split_whitespace().nth(2).unwrap());
    let functions: BTreeSet<_> =
        symbols.map(|symbol| symbol.split(['+', '.']).next().unwrap()).collect();
    assert_eq!(functions, ["ext4_symlink", "service_operation"].into());
    assert!(trace.of("hit", "ext4_symlink").len() > 15);

    let has_values = |hit: &&Value| {
        hit["args"]["op_name"] == "orangefs_mount" && hit["args"]["op->tag"].is_u64()
    };
    assert!(trace.of("hit", "service_operation").into_iter().filter(has_values).count() > 10);
    assert_eq!(only(&trace, "return", "service_operation")["value"], -110);
}

#[test]
fn inlined_calls_clones_offsets_and_globals_have_their_values() {
    let trace = GUEST.trace(
        &Scratch::empty(),
        "trace 'kernel:ext4!ext4_init_symlink_block' kernel:__check_block_validity 'kernel:ext4_symlink+0 %cx:string' \
            'kernel:vfs_symlink:0 oldname sysctl_protected_symlinks' 'kernel:*_add_nondir@fs/ext4/namei.c' \
            -- ln -s $(printf %0100d 0) /mnt/ext4/long && cat /proc/sys/fs/protected_symlinks",
    );
    let target = "0".repeat(100);
    let inlined = only(&trace, "hit", "ext4_init_symlink_block");
    assert!(inlined["args"]["inode"].as_str().unwrap().starts_with("0xff"), "{inlined}");
    assert_eq!(only(&trace, "hit", "ext4_symlink")["args"]["%cx"], target);
    let setting: u64 = trace.run.stdout.trim().parse().unwrap();
    let expected = json!({"oldname": target, "sysctl_protected_symlinks": setting});
    assert_eq!(only(&trace, "hit", "vfs_symlink")["args"], expected);
    assert_eq!(only(&trace, "return", "ext4_add_nondir")["value"], 0);

    // The clone has lost `func`, so `line` and `map` each come a register earlier.
    let clone = &trace.of("call", "__check_block_validity")[0]["args"];
    assert_eq!(clone["func"], "ext4_map_blocks");
    assert!((100..2000).contains(&clone["line"].as_u64().unwrap()), "{clone}");
    assert!(clone["map"].as_str().unwrap().starts_with("0xff"), "{clone}");
}

#[test]
fn what_was_inlined_into_the_probed_functions_is_shown_with_its_arguments() {
    let script =
        "callscope trace --format stap --inlined -t main 'kernel:ext4!*htree*' -- ls /mnt/ext4";
    let output = GUEST.sh(&Scratch::empty(), script);
    for shown in ["->ext4_htree_fill_tree ", "--kzalloc_noprof:", " flags=0xcc0", "--brelse:"] {
        assert!(output.contains(shown), "{shown}: {output}");
    }

    let run =
        GUEST.shell(&Scratch::empty(), "callscope trace --inlined 'kernel:ext4!*' -- echo ran");
    assert_eq!((run.status, run.stdout.as_str()), (125, ""));
    assert!(run.stderr.contains("probe fewer functions"), "{}", run.stderr);
}
