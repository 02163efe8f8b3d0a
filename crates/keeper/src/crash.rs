//! Crashes, which are reported, and core dumps. A debugger cannot unwind from a stub, so no thread
//! may be in one.

use std::time::{Duration, Instant};

use callscope_model::{Address, Signal};
use callscope_sys::procfs::{self, Status};
use callscope_sys::ptrace::Tracee;
use callscope_sys::{page_size, wait};

use crate::error::{Result, unless_gone};
use crate::job::Hold;
use crate::protocol::{Crashing, Event};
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
/// How much of a crashing thread's stack is copied, to be unwound.
const STACK_BYTES: usize = 256 << 10;
/// The front end reads debug info for each report, while the trace waits.
const MAX_REPORTS: u32 = 100;
/// A thread that has not stopped by then is held up in the kernel, and is left where it is.
const STOPS_WITHIN: Duration = Duration::from_millis(500);

/// If this signal is going to dump core, reports the crash. Returns whether it is.
pub fn report_if_coming(
    space: &mut Space,
    tools: &mut Tools,
    tid: u32,
    signal: i32,
) -> Result<bool> {
    if !DUMPING.contains(&signal) {
        return Ok(false);
    }
    let status = Status::of(tid)?;
    let is_handled = (status.bits("SigCgt") | status.bits("SigIgn")) >> (signal - 1) & 1 == 1;
    if is_handled {
        return Ok(false);
    }
    if tools.crashes == MAX_REPORTS {
        return Ok(true);
    }
    tools.crashes += 1;
    let registers = Tracee(tid).registers()?;
    let info = Tracee(tid).signal_info()?;
    let crashing = Crashing {
        pid: space.task(tid)?.pid,
        tid,
        space: space.id,
        comm: procfs::comm(tid).unwrap_or_default(),
        signal: Signal(signal as u8).to_string(),
        address: info.is_fault().then(|| info.address()),
        pc: registers.pc(),
        stack_pointer: registers.sp(),
        frame_pointer: registers.frame_pointer(),
        link: registers.link(),
        stack: copy_stack(space, registers.sp()),
    };
    tools.link.tell(&Event::Crashing(crashing));
    Ok(true)
}

/// After an overflow the stack pointer is below the stack. That part of the copy is zeros.
fn copy_stack(space: &Space, sp: Address) -> Vec<u8> {
    let mut stack = vec![0; STACK_BYTES];
    let later_pages =
        ((page_size() - sp.0 % page_size()) as usize..STACK_BYTES).step_by(page_size() as usize);
    let length = std::iter::once(0).chain(later_pages).find_map(|offset| {
        let start = Address(sp.0.wrapping_add(offset as u64));
        let length = space.memory.read_some(start, &mut stack[offset..]);
        (length > 0).then_some(offset + length)
    });
    stack.truncate(length.unwrap_or(0));
    stack
}

/// Whether the process has threads besides this one, which may be in stubs.
pub fn has_other_threads(space: &Space, tid: u32) -> bool {
    space.tasks.len() > 1 && !space.is_borrowing(tid)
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
