//! Threads in system calls that a stop makes fail, and hiding that from them.

use std::io;
use std::time::{Duration, Instant};

use callscope_sys::ptrace::{Registers, Tracee};
use callscope_sys::{procfs, wait};

/// The calls that fail with `EINTR` on any wake-up, even if no handler runs, and that can be made
/// again. The reads and writes do so on a socket that has a timeout.
#[rustfmt::skip]
const RESTARTABLE: [i64; 21] = [
    libc::SYS_epoll_wait, libc::SYS_epoll_pwait, libc::SYS_epoll_pwait2, libc::SYS_rt_sigtimedwait,
    libc::SYS_semop, libc::SYS_semtimedop, libc::SYS_io_getevents, libc::SYS_io_uring_enter,
    libc::SYS_read, libc::SYS_readv, libc::SYS_recvfrom, libc::SYS_recvmsg, libc::SYS_recvmmsg,
    libc::SYS_write, libc::SYS_writev, libc::SYS_sendto, libc::SYS_sendmsg, libc::SYS_sendmmsg,
    libc::SYS_accept, libc::SYS_accept4, libc::SYS_connect,
];
/// Has the kernel restart the call if no handler runs, and fail it with `EINTR` if one does.
const RESTART_UNLESS_HANDLED: i64 = -514;
/// A sleeper that has not stopped by then is left to the main loop.
const WATCHED_FOR: Duration = Duration::from_millis(1);

/// Whether the thread is asleep in one of the [`RESTARTABLE`] calls.
pub fn fails_if_woken(tid: u32) -> bool {
    procfs::blocking_call(tid).is_some_and(|call| RESTARTABLE.contains(&call))
}

pub fn hide_wake_up(tid: u32, mut registers: Registers) -> io::Result<()> {
    if registers.rax as i64 == -i64::from(libc::EINTR)
        && RESTARTABLE.contains(&(registers.orig_rax as i64))
    {
        registers.rax = RESTART_UNLESS_HANDLED as u64;
        Tracee(tid).set_registers(&registers)?;
    }
    Ok(())
}

/// The kernel cannot stop a thread without waking it, and only the keeper can hide the `EINTR`. So
/// the keeper does nothing else meanwhile, which leaves the least time in which to be killed.
pub fn interrupt_sleeper(tid: u32) -> io::Result<()> {
    let since = Instant::now();
    Tracee(tid).interrupt()?;
    while wait::peek_at(tid)?.is_none() && since.elapsed() < WATCHED_FOR {
        std::thread::yield_now();
    }
    hide_wake_up(tid, Tracee(tid).registers()?)
}
