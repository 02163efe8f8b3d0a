//! Waiting for children and tracees.
#![allow(unsafe_code)]

use std::io;

use crate::checked;

/// What has become of a child or a tracee.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// It has exited, with this status.
    Exited(i32),
    /// This signal has killed it.
    Killed(i32),
    /// Job control stopped it, with this signal.
    Stopped(i32),
    /// A tracee is about to be given this signal.
    Signal(i32),
    /// A tracee stopped as asked, or is new, or was woken from a job-control stop.
    Interrupted,
    /// A tracee made a thread or a process.
    Cloned,
    /// A tracee has started another program.
    Execed,
    /// A tracee is about to exit, and nothing can prevent that.
    Exiting,
    /// A tracee enters or leaves a system call.
    Syscall,
}

const PEEK: i32 = libc::WEXITED | libc::WNOWAIT;

/// Looks at the next change of any child or tracee, leaving it to be taken.
///
/// A stop from which the tracee is resumed need not be taken. That matters: taking a signal stop
/// makes the kernel forget the signal, which would be lost if the tracer died just then.
pub fn peek() -> io::Result<Option<(u32, Change)>> {
    match wait(libc::P_ALL, 0, PEEK) {
        Err(error) if error.raw_os_error() == Some(libc::ECHILD) => Ok(None),
        result => result,
    }
}

/// Looks at the next change of one thread, if there is one.
pub fn peek_at(tid: u32) -> io::Result<Option<Change>> {
    Ok(wait(libc::P_PID, tid, PEEK)?.map(|(_, change)| change))
}

/// Takes the next change of one thread, if there is one.
pub fn take(tid: u32) -> io::Result<Option<Change>> {
    Ok(wait(libc::P_PID, tid, libc::WEXITED)?.map(|(_, change)| change))
}

/// Takes a stop that has been peeked at, so that it is not reported again. Never takes an exit.
pub fn take_stop(tid: u32) {
    // This fails only if the thread has been killed since, which the next peek reports.
    let _ = wait(libc::P_PID, tid, 0);
}

fn wait(kind: libc::idtype_t, id: u32, flags: i32) -> io::Result<Option<(u32, Change)>> {
    let flags = flags | libc::WNOHANG | libc::WSTOPPED | libc::__WALL;
    // SAFETY: a zeroed `siginfo_t` is valid, and waitid sets the two union fields that are read.
    let (code, tid, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        checked(libc::waitid(kind, id, &raw mut info, flags))?;
        (info.si_code, info.si_pid(), info.si_status())
    };
    let signal = status & 0xff;
    let change = match (code, status >> 8) {
        _ if tid == 0 => return Ok(None),
        (libc::CLD_EXITED, _) => Change::Exited(status),
        (libc::CLD_KILLED | libc::CLD_DUMPED, _) => Change::Killed(signal),
        (libc::CLD_STOPPED, _) => Change::Stopped(signal),
        (_, 0) if signal == libc::SIGTRAP | 0x80 => Change::Syscall,
        (_, 0) => Change::Signal(signal),
        (_, libc::PTRACE_EVENT_STOP) if signal == libc::SIGTRAP => Change::Interrupted,
        (_, libc::PTRACE_EVENT_STOP) => Change::Stopped(signal),
        (_, libc::PTRACE_EVENT_EXEC) => Change::Execed,
        (_, libc::PTRACE_EVENT_EXIT) => Change::Exiting,
        _ => Change::Cloned,
    };
    Ok(Some((tid as u32, change)))
}
