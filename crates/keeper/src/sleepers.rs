//! Threads in system calls that a stop makes fail, and hiding that from them.

use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use callscope_sys::memory::Memory;
use callscope_sys::ptrace::{Registers, Tracee};
use callscope_sys::{procfs, wait};

use crate::arena::Arena;
use crate::retry::{Retries, Undo};
use crate::state::gone;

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
/// A thread that has not stopped by then is left to the main loop, with all that come after it.
const WATCHED_FOR: Duration = Duration::from_millis(250);
pub const RUNS_WITHIN: Duration = Duration::from_millis(20);
const SPUN_FOR: Duration = Duration::from_micros(200);

/// Asks threads to stop, in this order. The kernel cannot stop one without waking it, so each whose
/// call would then fail is covered against the keeper's death until that has been hidden.
/// `are_all` says that no other thread runs in this memory. Returns what took the cover out.
pub fn interrupt_all(tids: &[u32], are_all: bool, memory: &Memory, arenas: &[Rc<Arena>]) -> Undo {
    let (mut retries, mut may_cover, mut unwatched) = (None, are_all, Vec::new());
    // Where a request fails the thread has died, which is the next thing to be heard of it.
    for &tid in tids {
        let call = procfs::blocked_call(tid).filter(|call| RESTARTABLE.contains(&call.number));
        if may_cover && call.is_some() && retries.is_none() {
            retries = procfs::mappings(tid).ok().and_then(|all| Retries::new(memory, arenas, &all));
            may_cover = retries.is_some();
        }
        if let Some((call, retries)) = call.filter(|_| may_cover).zip(retries.as_mut()) {
            // If it has gone on to another call meanwhile, that must not be taken for this one.
            if retries.cover(&call).unwrap_or(true) && procfs::blocked_call(tid) != Some(call) {
                let _ = retries.uncover();
            }
            let settled = Tracee(tid).interrupt().and_then(|()| settle(tid, retries));
            may_cover = retries.uncover().and(settled).unwrap_or(true);
        } else if Tracee(tid).interrupt().is_ok() && retries.is_some() {
            unwatched.push(tid);
        }
    }
    let Some(retries) = retries else { return Undo::default() };
    // One that is held up in the kernel will stop before it runs on.
    let is_out = |tid: &u32| {
        procfs::blocked_call(*tid).is_some_and(|call| !retries.holds(call.pc))
            || settle(*tid, &retries).unwrap_or(true)
    };
    let is_vacant = may_cover && unwatched.iter().all(is_out);
    let undo = retries.undo(is_vacant);
    let _ = undo.apply(memory);
    undo
}

/// Waits for a thread to stop, and leaves it in the program's code with no `EINTR` to see. Returns
/// whether it stopped in time. The stop is left for the main loop to take.
fn settle(tid: u32, retries: &Retries<'_>) -> io::Result<bool> {
    if !await_stop(tid)? {
        return Ok(false);
    }
    let mut registers = Tracee(tid).registers()?;
    retries.leave(&mut registers)?;
    Tracee(tid).set_registers(&registers)?;
    hide_wake_up(tid, registers).map(|()| true)
}

fn await_stop(tid: u32) -> io::Result<bool> {
    watch(WATCHED_FOR, |is_late| match wait::peek_at(tid)? {
        // A main thread that exits before the others is not reported.
        None if is_late && procfs::Status::of(tid)?.is_zombie() => Err(gone()),
        change => Ok(change.is_some()),
    })
}

/// Threads that are about to be resumed, each with how often it has run.
pub struct Waking(Vec<(u32, u64)>);

impl Waking {
    pub fn note(tids: impl Iterator<Item = u32>) -> Waking {
        Waking(tids.filter_map(|tid| Some((tid, procfs::times_run(tid)?))).collect())
    }

    /// Waits, though not for long, until each has had a processor.
    pub fn wait(mut self) {
        let _ = watch(RUNS_WITHIN, |_| {
            self.0.retain(|(tid, before)| procfs::times_run(*tid) == Some(*before));
            Ok(self.0.is_empty())
        });
    }
}

/// Returns whether `is_done` came to hold in time. It is told when the wait is no longer short.
pub fn watch(
    limit: Duration,
    mut is_done: impl FnMut(bool) -> io::Result<bool>,
) -> io::Result<bool> {
    let since = Instant::now();
    loop {
        let waited = since.elapsed();
        match is_done(waited > SPUN_FOR)? {
            false if waited <= SPUN_FOR => std::thread::yield_now(),
            false if waited <= limit => std::thread::sleep(SPUN_FOR),
            done => return Ok(done),
        }
    }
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
