//! This process's own signals, taken from a descriptor and never by a handler.
//!
//! Blocking leaves dispositions alone, so a launched command inherits the ones that callscope did.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::checked;

/// A signal that has come.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    /// Its number.
    pub signal: i32,
    /// The terminal or the kernel sent it, and no process did.
    pub from_kernel: bool,
    /// The process that sent it. For `SIGCHLD`, the thread that it is about.
    pub sender: u32,
    /// The value that came with it, if it was sent by `sigqueue`.
    pub value: Option<u64>,
}

/// Some signals, which are blocked and can be read.
pub struct Signals(OwnedFd);

impl Signals {
    /// Blocks these signals in this thread and in those that it goes on to start.
    pub fn catch(signals: &[i32]) -> io::Result<Signals> {
        let set = set_of(signals);
        mask(libc::SIG_BLOCK, set);
        let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
        // SAFETY: the kernel reads 8 bytes of the set, and the new descriptor has no other owner.
        unsafe {
            let descriptor =
                checked(libc::syscall(libc::SYS_signalfd4, -1, &raw const set, 8usize, flags))?;
            Ok(Signals(OwnedFd::from_raw_fd(descriptor as i32)))
        }
    }

    /// The next one that is pending.
    pub fn take(&self) -> Option<Received> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(&self.0, &mut info).ok()?;
        let field = |index: usize| i32::from_ne_bytes(info.as_chunks().0[index]);
        let value_at = std::mem::offset_of!(libc::signalfd_siginfo, ssi_ptr);
        let value = u64::from_ne_bytes(info.as_chunks().0[value_at / 8]);
        Some(Received {
            signal: field(0),
            from_kernel: field(2) > 0,
            sender: field(3) as u32,
            value: (field(2) == libc::SI_QUEUE).then_some(value),
        })
    }

    /// Sleeps until a signal comes, one of `others` is ready, or the time is up.
    pub fn sleep(&self, others: &[(BorrowedFd<'_>, PollFlags)], limit: Option<Duration>) {
        let all = others.iter().copied().chain([(self.0.as_fd(), PollFlags::IN)]);
        let mut all: Vec<_> =
            all.map(|(descriptor, flags)| PollFd::from_borrowed_fd(descriptor, flags)).collect();
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        // Callers look at everything again after any wake-up, early or not.
        let _ = rustix::event::poll(&mut all, limit.as_ref());
    }
}

/// Lets a signal that is being caught do to this process what it otherwise would. If that is to
/// stop it, this returns when it is continued.
pub fn suffer(signal: i32) {
    // SAFETY: raise takes no pointers.
    unsafe { libc::raise(signal) };
    let before = mask(libc::SIG_UNBLOCK, set_of(&[signal]));
    mask(libc::SIG_SETMASK, before);
}

/// Sends a signal to a child that has not been reaped.
pub fn send(pid: u32, signal: i32) {
    // SAFETY: kill takes no pointers.
    unsafe { libc::kill(pid as i32, signal) };
}

/// Sends a signal with a value, as `sigqueue` does, to a child that has not been reaped.
pub fn queue(pid: u32, signal: i32, value: u64) {
    // SAFETY: the value is only copied, and never used as a pointer.
    unsafe { libc::sigqueue(pid as i32, signal, libc::sigval { sival_ptr: value as *mut _ }) };
}

/// Ends this process as the signal's default action would. Returns if that action does not end it.
pub fn die_of(signal: i32) {
    stop_ignoring(signal);
    suffer(signal);
}

/// Runs `start` with signals blocked, so that the threads which it starts never take one. `SIGBUS`
/// is left open, as a thread that reads a mapped file must be able to handle that.
pub fn while_blocked<T>(start: impl FnOnce() -> T) -> T {
    // The C library uses 32 and 33 between its threads.
    let before = mask(libc::SIG_BLOCK, !set_of(&[libc::SIGBUS, 32, 33]));
    let result = start();
    mask(libc::SIG_SETMASK, before);
    result
}

/// Gives a signal its default action, and returns whether it was being ignored.
pub fn stop_ignoring(signal: i32) -> bool {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(signal, libc::SIG_DFL) == libc::SIG_IGN }
}

fn set_of(signals: &[i32]) -> u64 {
    signals.iter().fold(0, |set, signal| set | 1 << (signal - 1))
}

/// Changes this thread's signal mask, and returns the former one.
pub(crate) fn mask(how: i32, set: u64) -> u64 {
    let mut before = 0u64;
    // SAFETY: both sets are 8 bytes, as stated.
    unsafe {
        libc::syscall(libc::SYS_rt_sigprocmask, how, &raw const set, &raw mut before, 8usize)
    };
    before
}
