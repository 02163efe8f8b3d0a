//! Programs that gain privilege when they start. The kernel withholds that from one that is traced
//! by an ordinary user.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::StatVfsMountFlags;

use crate::procfs::Status;

/// Whether a process with this status lacks an id or a capability that running the program would
/// give it if it were not traced.
pub fn is_lacking(status: &Status, program: &Path) -> bool {
    let is_lacking = lacks_ids(status, program) || lacks_capabilities(status, program);
    is_lacking && status.number("NoNewPrivs") == 0 && is_honoured(program)
}

fn lacks_ids(status: &Status, program: &Path) -> bool {
    let Ok(file) = program.metadata() else { return false };
    let differs = |field: &str, owner: u32| {
        let effective = status.field(field).split_whitespace().nth(1);
        effective.is_some_and(|effective| effective != owner.to_string())
    };
    let sets_group = libc::S_ISGID | libc::S_IXGRP;
    (file.mode() & libc::S_ISUID != 0 && differs("Uid", file.uid()))
        || (file.mode() & sets_group == sets_group && differs("Gid", file.gid()))
}

/// The rule is that of capabilities(7), "Transformation of capabilities during execve()".
fn lacks_capabilities(status: &Status, program: &Path) -> bool {
    // A `vfs_ns_cap_data`: a version, then the low halves of the two sets, then the high halves.
    let mut attribute = [0u8; 24];
    if rustix::fs::getxattr(program, "security.capability", &mut attribute).is_err() {
        return false;
    }
    let half = |index: usize| u64::from(u32::from_le_bytes(attribute.as_chunks().0[index]));
    let permitted = half(1) | half(3) << 32;
    let inheritable = half(2) | half(4) << 32;
    let granted = (permitted & status.bits("CapBnd")) | (inheritable & status.bits("CapInh"));
    granted & !status.bits("CapPrm") != 0
}

fn is_honoured(program: &Path) -> bool {
    let mount = rustix::fs::statvfs(program);
    mount.is_ok_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::NOSUID))
}
