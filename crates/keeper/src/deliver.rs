//! Signals: the program's handlers see its own program counter, and none of our faults.

use callscope_contract::ring::SIGNAL_SITE;
use callscope_sys::ptrace::{Registers, SignalInfo, Tracee};
use callscope_sys::wait;

use crate::arena::Arena;
use crate::error::{Result, unless_gone};
use crate::space::{Space, Stop};
use crate::step::{Goal, Outcome, send_back, step_out};
use crate::task::State;
use crate::tools::Tools;
use crate::{crash, markers};

/// A task has stopped as it was asked to, or has been woken from a job-control stop.
pub fn on_interrupt(space: &mut Space, tid: u32) -> Result {
    // A job that has given way may still be answered by the threads that it asked to stop.
    if space.job.is_some() || space.wants_stopped(tid) {
        space.task(tid)?.wake_ups.hide(tid, Tracee(tid).registers()?, 0)?;
    }
    space.proceed(tid, Stop::Plain { listen: false })
}

/// A task is about to be given a signal.
pub fn on_signal(space: &mut Space, tools: &mut Tools, tid: u32, signal: i32) -> Result {
    let registers = Tracee(tid).registers()?;
    let Some(arena) = space.arena_holding(registers.pc()).cloned() else {
        // Untraced, an ignored signal would have been discarded without waking the thread.
        space.task(tid)?.wake_ups.hide(tid, registers, signal)?;
        return deliver(space, tools, tid, signal);
    };
    let info = Tracee(tid).signal_info()?;
    if info.is_fault() {
        let is_the_programs = on_fault(space, tools, &arena, tid, registers, info)?;
        return deliver(space, tools, tid, if is_the_programs { signal } else { 0 });
    }
    match step_out(space, tools, tid, registers, Goal::Program)? {
        Outcome::Out => {}
        Outcome::Stuck => pin(space, tid),
        Outcome::Blocked => {
            wait::take_stop(tid);
            space.task(tid)?.state = State::Parked(signal);
            space.may_have_parked = true;
            return Ok(());
        }
    }
    deliver(space, tools, tid, signal)
}

/// Delivers the signals that had to wait, as far as that is now possible.
pub fn retry_parked(space: &mut Space, tools: &mut Tools) -> Result {
    let parked = space.tasks.values().filter(|task| task.owed_signal() != 0);
    let parked: Vec<_> = parked.map(|task| (task.tid, task.owed_signal())).collect();
    space.may_have_parked = !parked.is_empty();
    for (tid, signal) in parked {
        if !space.wants_stopped(tid) {
            let delivered = on_signal(space, tools, tid, signal);
            unless_gone(delivered.map_err(|error| error.unless_killed(tid)))?;
        }
    }
    Ok(())
}

/// A task that has [`crate::task::Task::handlers_in_windows`] enters or leaves a system call. If
/// that was one of those handlers returning, the task goes on at the copy of its instruction.
pub fn on_syscall(space: &mut Space, tid: u32) -> Result {
    let mut registers = Tracee(tid).registers()?;
    let pc = registers.pc();
    // `rt_sigreturn` alone ends with no call's number in place.
    if registers.syscall_number().is_none()
        && let Some(at) = space.arena_holding(pc).and_then(|arena| arena.original(pc))
    {
        registers.set_pc(at.instruction);
        Tracee(tid).set_registers(&registers)?;
        let task = space.task(tid)?;
        task.handlers_in_windows = task.handlers_in_windows.saturating_sub(1);
    }
    space.proceed(tid, Stop::Owing { signal: 0 })
}

fn deliver(space: &mut Space, tools: &mut Tools, tid: u32, signal: i32) -> Result {
    if signal != 0 {
        markers::note(space, tools, tid, SIGNAL_SITE, signal as u64);
    }
    if crash::report_if_coming(space, tools, tid, signal)? && crash::has_other_threads(space, tid) {
        crash::prepare(space, tools, tid)?;
        return Ok(space.task(tid)?.resume(signal)?);
    }
    space.proceed(tid, Stop::Owing { signal })
}

/// Returns whether the fault is the program's, and so is to be delivered.
fn on_fault(
    space: &mut Space,
    tools: &mut Tools,
    arena: &Arena,
    tid: u32,
    mut registers: Registers,
    mut info: SignalInfo,
) -> Result<bool> {
    let pc = registers.pc();
    if let Some(then) = arena.fixup(pc) {
        registers.set_pc(then);
        Tracee(tid).set_registers(&registers)?;
        return Ok(false);
    }
    let Some(at) = arena.displaced(pc).filter(|at| at.instruction == pc) else {
        // The program may have forbidden the clock, taken the block's register or left no room on
        // its stack. The keeper can run a stub without any of those.
        let is_stuck =
            step_out(space, tools, tid, registers, Goal::NextInstruction)? == Outcome::Stuck;
        if is_stuck {
            pin(space, tid);
        }
        return Ok(is_stuck);
    };
    if info.address() == pc {
        info.set_address(at.original);
        Tracee(tid).set_signal_info(&info)?;
    }
    if at.first {
        send_back(space, tools, tid, registers, at)?;
    } else {
        // Only an overflow of the stack comes here. The handler may look at the address, but a
        // jump has replaced the code there, so its return must be caught.
        registers.set_pc(at.original);
        Tracee(tid).set_registers(&registers)?;
        space.task(tid)?.handlers_in_windows += 1;
    }
    Ok(true)
}

fn pin(space: &mut Space, tid: u32) {
    if !space.added.pinned {
        log::info!("thread {tid} takes a signal in added code, which will therefore stay mapped");
        space.added.pinned = true;
    }
}
