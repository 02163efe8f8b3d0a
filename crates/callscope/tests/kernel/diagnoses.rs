//! `explain` and `list` for the kernel, running or in a file.

use callscope_testkit::{Guest, Scratch, on_current_kernels};
use serde_json::Value;

use crate::json_lines;

/// The rows of each probe, from one run so that the kernel's tables are read once.
fn list(guest: Guest, probes: &str) -> Vec<Value> {
    let script = format!("rmmod orangefs; callscope list --format json {probes}");
    json_lines(&guest.shell(&Scratch::empty(), &script).stdout)
}

/// `explain`'s exit status and rows, for a file of the guest that has debug info.
fn explain_file(file: &str, probe: &str) -> (i32, Vec<Value>) {
    let root = Guest::Linux6_12WithDebugInfo.files();
    let (root, debug) = (root.display(), root.join("usr/lib/debug"));
    let script =
        format!("callscope explain '{probe}' --format json -x {root}/{file} --debug-dir {debug:?}");
    let run = Scratch::empty().shell(&script);
    (run.status, json_lines(&run.stdout))
}

fn says(row: &Value, field: &str, text: &str) -> bool {
    row[field].to_string().contains(text)
}

on_current_kernels! {
    fn each_kind_of_function_has_its_own_answer_without_debug_info(guest) {
        let rows = list(
            guest,
            "kernel:{vfs_write,m_show,__check_block_validity,do_int3,exc_int3,sched_clock,_raw_spin_lock} \
             kernel:{orangefs_symlink,vfs_wirte,d_inode,ext4_symlink:18,vfs_write+1}",
        );
        let reasons: Vec<_> = rows.iter().map(|row| row["reason"].as_str().unwrap_or("")).collect();
        #[rustfmt::skip]
        let expected = [
            "", "", "", "", "blacklisted", "blacklisted", "notrace", "unsafe-to-probe",
            "module-not-loaded", "not-found", "not-found", "no-debug-info", "not-instruction-boundary",
        ];
        assert_eq!(reasons, expected, "{rows:#?}");
        assert!(says(&rows[0], "signature", "ssize_t vfs_write(struct file *file, const char *buf"));
        assert!(rows[1..4].iter().all(|row| row["signature"].is_null()), "BTF cannot describe these");
        assert!(says(&rows[8], "remedy", "modprobe orangefs"));
        assert!(says(&rows[9], "remedy", "did you mean vfs_write"));
        assert!(says(&rows[10], "message", "inlined"));
        assert!(rows[10..12].iter().all(|row| says(row, "remedy", "-amd64-dbg")));
    }

    fn an_ordinary_user_is_told_that_permission_is_missing(guest) {
        let script = "cp $(command -v callscope) /dev/shm/ &&
            setpriv --reuid 65534 /dev/shm/callscope explain kernel:vfs_write --format json";
        let run = guest.shell(&Scratch::empty(), script);
        assert_eq!((run.status, &json_lines(&run.stdout)[0]["reason"]), (1, &"permission".into()));
    }
}

#[test]
fn a_process_that_yama_bars_is_refused_and_doctor_has_the_remedy() {
    let script = "cp $(command -v callscope) . && chmod -R a+rwX .
        nobody='setpriv --reuid=65534 --regid=65534 --clear-groups'
        scope=/proc/sys/kernel/yama/ptrace_scope; before=$(<$scope); echo 1 >$scope
        $nobody sleep 600 & target=$!
        until [[ $(</proc/$target/comm) == sleep ]]; do :; done
        $nobody ./callscope trace 'libc.so*!getpid' -p $target; echo status $?
        $nobody ./callscope doctor
        grep State /proc/$target/status; kill $target; echo $before >$scope";
    let run = Guest::Linux6_12.shell(&Scratch::empty(), script);
    assert!(run.stderr.contains("Yama forbids it"), "{}", run.stderr);
    for expected in ["status 125", "kernel.yama.ptrace_scope=0", "S (sleeping)"] {
        assert!(run.stdout.contains(expected), "{}", run.stdout);
    }
}

#[test]
fn a_file_of_the_kernel_is_explained_with_its_debug_info() {
    let explain = |probe| explain_file("usr/lib/debug/boot/vmlinux-*", probe);
    for (probe, reason, text) in [
        ("kernel:do_int3", "blacklisted", "blacklist"),
        ("kernel:exc_int3", "blacklisted", "blacklist"),
        ("kernel:sched_clock", "notrace", "notrace"),
        ("kernel:kzalloc", "not-found", "macro for kzalloc_noprof"),
        ("kernel:malloc", "not-found", "no function in vmlinux matches malloc"),
        ("vfs_wirte", "not-found", "vfs_wirte"),
    ] {
        let (status, rows) = explain(probe);
        assert!(
            status == 1 && rows[0]["reason"] == reason && says(&rows[0], "message", text),
            "{rows:?}"
        );
    }
    let (status, statics) = explain("kernel:m_show");
    assert_eq!((status, statics.len()), (0, 2));
    assert!(
        statics[0]["file"] != statics[1]["file"]
            && says(&statics[0], "notes", "2 static functions")
    );
    assert!(says(
        &explain("kernel:link_path_walk").1[0],
        "notes",
        "link_path_walk.part.0.constprop.0"
    ));
    let (status, calls) = explain("kernel:d_inode");
    assert!(status == 0 && calls.len() > 100 && calls.iter().all(|row| row["inlined"] == true));
}

#[test]
fn a_compressed_module_finds_its_debug_info() {
    let explain = |probe| explain_file("lib/modules/*/kernel/fs/ext4/ext4.ko.xz", probe).1;
    let calls = explain("kernel:ext4_init_symlink_block");
    assert!(calls.len() == 1 && says(&calls[0], "notes", "inlined into ext4_symlink"), "{calls:?}");
    assert_eq!(explain("kernel:ext4_init_symlink_block%return")[0]["reason"], "inlined");
    assert!(says(&explain("kernel:__check_block_validity")[0], "notes", ".constprop.0"));
    assert!(says(&explain("kernel:ext4_symlink dentry->name")[0], "message", "d_name"));
}
