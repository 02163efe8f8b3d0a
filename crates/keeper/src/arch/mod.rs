//! What differs between processors, behind the same names for each.

#[cfg_attr(target_arch = "aarch64", path = "arm64/mod.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod host;

use callscope_model::Address;
pub use host::*;

/// The memory of a thread that is being stepped. Each access returns false if it faults.
pub trait SteppedMemory {
    fn read(&mut self, address: Address, bytes: &mut [u8]) -> bool;

    fn write(&mut self, address: Address, bytes: &[u8]) -> bool;

    /// Whether the real thread must be brought up to date before this write. If the keeper is
    /// killed after it, the thread must not start again from an instruction that needed the old
    /// contents.
    fn needs_commit(&self, address: Address, length: usize) -> bool;
}

/// The calls that fail with `EINTR` on any wake-up, even if no handler runs, and that can be made
/// again. The reads and writes do so on a socket that has a timeout.
#[rustfmt::skip]
const RESTARTABLE: [i64; 20] = [
    libc::SYS_epoll_pwait, libc::SYS_epoll_pwait2, libc::SYS_rt_sigtimedwait,
    libc::SYS_semop, libc::SYS_semtimedop, libc::SYS_io_getevents, libc::SYS_io_uring_enter,
    libc::SYS_read, libc::SYS_readv, libc::SYS_recvfrom, libc::SYS_recvmsg, libc::SYS_recvmmsg,
    libc::SYS_write, libc::SYS_writev, libc::SYS_sendto, libc::SYS_sendmsg, libc::SYS_sendmmsg,
    libc::SYS_accept, libc::SYS_accept4, libc::SYS_connect,
];

/// A thread's name, as `prctl` gives it.
fn padded_name(tid: u32) -> Option<[u8; 16]> {
    let mut name = callscope_sys::procfs::comm(tid)?.into_bytes();
    name.resize(16, 0);
    name.try_into().ok()
}
