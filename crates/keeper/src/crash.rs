//! Core dumps: a debugger cannot unwind from a stub, so no thread may be in one.

use std::time::{Duration, Instant};

use callscope_sys::procfs::Status;
use callscope_sys::ptrace::Tracee;
use callscope_sys::wait;

use crate::error::{Result, unless_gone};
use crate::job::Hold;
use crate::space::Space;
use crate::step::{Goal, step_out};
use crate::stops::wait_for;
use crate::task::State;
use crate::tools::Tools;

/// The signals whose default action is to dump core.
#[rustfmt::skip]
const DUMPING: [i32; 10] = [
    libc::SIGQUIT, libc::SIGILL, libc::SIGTRAP, libc::SIGABRT, libc::SIGBUS, libc::SIGFPE,
    libc::SIGSEGV, libc::SIGXCPU, libc::SIGXFSZ, libc::SIGSYS,
];
/// A thread that has not stopped by then is held up in the kernel, and is left where it is.
const STOPS_WITHIN: Duration = Duration::from_millis(500);

/// Whether this signal is going to dump the core of a process that has other threads.
pub fn is_coming(space: &Space, tid: u32, signal: i32) -> Result<bool> {
    if !DUMPING.contains(&signal) || space.tasks.len() == 1 || space.is_borrowing(tid) {
        return Ok(false);
    }
    let status = Status::of(tid)?;
    let is_handled = (status.bits("SigCgt") | status.bits("SigIgn")) >> (signal - 1) & 1 == 1;
    Ok(!is_handled)
}

/// Takes the other threads of the process to the program's own code, and holds them there.
pub fn prepare(space: &mut Space, tools: &mut Tools, crashing: u32) -> Result {
    let pid = space.task(crashing)?.pid;
    log::info!("process {pid} is about to crash: taking its threads out of the stubs");
    space.hold = Some(Hold::ForCore(Instant::now()));
    let mut stopped = Vec::new();
    let mut stopping = Vec::new();
    for task in space.tasks.values().filter(|task| task.pid == pid && task.tid != crashing) {
        match task.state {
            State::Held { .. } | State::Parked(_) => stopped.push(task.tid),
            State::Running if Tracee(task.tid).interrupt().is_ok() => stopping.push(task.tid),
            State::Running | State::Zombie => {}
        }
    }
    // Their stops are left for the main loop to take.
    wait_for(STOPS_WITHIN, || {
        stopped.extend(stopping.extract_if(.., |tid| !matches!(wait::peek_at(*tid), Ok(None))));
        stopping.is_empty()
    });
    for tid in stopped {
        unless_gone(take_out(space, tools, tid))?;
    }
    Ok(())
}

fn take_out(space: &Space, tools: &mut Tools, tid: u32) -> Result {
    let registers = Tracee(tid).registers()?;
    if space.arena_holding(registers.pc()).is_some() {
        step_out(space, tools, tid, registers, Goal::ProgramAtOnce)?;
    }
    Ok(())
}
