//! Making system calls in a stopped task.
//!
//! The task runs a few bytes of code that make the call and then restore its signal mask and
//! registers from its stack. The keeper normally restores them itself and that code's second half
//! never runs; it is there for when the keeper is killed meanwhile.

use std::io;

use callscope_model::Address;
use callscope_sys::memory::Memory;
use callscope_sys::procfs::{self, Mapping, Status};
use callscope_sys::ptrace::{Options, Tracee};
use callscope_sys::signals::Signals;
use callscope_sys::wait::Change;

use crate::arch::{CALL_CODE, CallFrame, Perishables};
use crate::error::{Error, Result};
use crate::space::Space;
use crate::stops::{next_stop, stop_before_user_code};
use crate::task::State;

/// Zeros that are left alone before the code, as they may end the last instruction or table.
const MARGIN: usize = 16;

/// What to do if the task has a seccomp filter that cannot be suspended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfFiltered {
    /// The filter might kill it for the calls.
    Refuse,
    /// The task is sure to be allowed them.
    Proceed,
}

/// A task that is lent to the keeper.
pub struct Injection<'a> {
    tracee: Tracee,
    signals: &'a Signals,
    frame: CallFrame,
    code: Address,
    /// A signal that the task was stopped for. Being blocked, it goes back on the queue.
    signal: i32,
    has_run: bool,
}

/// Runs `calls` in a task that is held or parked, and leaves it held.
pub fn inject<T>(
    space: &mut Space,
    signals: &Signals,
    tid: u32,
    if_filtered: IfFiltered,
    calls: impl FnOnce(&mut Injection<'_>) -> Result<T>,
) -> Result<T> {
    let tracee = Tracee(tid);
    let usual = space.task(tid)?.options();
    let mut is_suspended = false;
    if Status::of(tid)?.is_sandboxed() {
        is_suspended = tracee.set_options(Options { past_seccomp: true, ..usual }).is_ok();
        if !is_suspended && if_filtered == IfFiltered::Refuse {
            return Err(Error::failed(
                "its seccomp filter might kill it for the calls that set up tracing",
            ));
        }
    }
    let result = lend(space, signals, tid, calls);
    if is_suspended {
        tracee.set_options(usual)?;
    }
    result
}

fn lend<T>(
    space: &mut Space,
    signals: &Signals,
    tid: u32,
    calls: impl FnOnce(&mut Injection<'_>) -> Result<T>,
) -> Result<T> {
    let tracee = Tracee(tid);
    let perishables = Perishables::save(space.task(tid)?, signals)?;
    let saved = tracee.registers()?;
    let mask = tracee.signal_mask()?;
    let signal = space.task(tid)?.owed_signal();
    let code = spare_code(space, tid)?;
    let frame = CallFrame::write(&space.memory, tracee, saved, mask)?;
    space.memory.write(code, &CALL_CODE)?;

    let mut injection = Injection { tracee, signals, frame, code, signal, has_run: false };
    let result = calls(&mut injection);
    if injection.has_run {
        // A stop inside the kernel's signal handling is what restarts a call that the task was in.
        let listen = stop_before_user_code(tid, signals)?;
        tracee.set_signal_mask(mask)?;
        perishables.restore(tracee)?;
        tracee.set_registers(&saved)?;
        space.task(tid)?.state = State::Held { listen };
    }
    injection.frame.remove(&space.memory)?;
    space.memory.write(code, &[0; CALL_CODE.len()])?;
    result
}

/// Has a task that has just called exec make the same call again, as soon as it is let go.
pub fn exec_again(space: &mut Space, tid: u32) -> Result {
    let tracee = Tracee(tid);
    let saved = tracee.registers()?;
    let code = spare_code(space, tid)?;
    let path = procfs::auxiliary(tid, libc::AT_EXECFN).ok_or(Error::Gone)?;
    // A new program's stack holds the number of arguments, their list, and the environment's.
    let arguments = saved.sp() + 8;
    let environment = arguments + 8 * (space.memory.word(saved.sp())? + 1);
    let frame = CallFrame::write(&space.memory, tracee, saved, tracee.signal_mask()?)?;
    space.memory.write(code, &CALL_CODE)?;
    let call = frame.registers(code, libc::SYS_execve, &[path, arguments.0, environment.0]);
    Ok(tracee.set_registers(&call)?)
}

impl Injection<'_> {
    /// The address of the text "callscope".
    pub fn name(&self) -> Address {
        self.frame.name()
    }

    pub fn call(&mut self, number: i64, arguments: &[u64]) -> Result<u64> {
        self.tracee.set_registers(&self.frame.registers(self.code, number, arguments))?;
        if !self.has_run {
            self.has_run = true;
            // SIGSYS stays open: forcing a blocked signal would reset the program's handler.
            self.tracee.set_signal_mask(!(1 << (libc::SIGSYS - 1)))?;
        }
        let mut syscall_stops = 0;
        while syscall_stops < 2 {
            self.tracee.resume_to_syscall(std::mem::take(&mut self.signal))?;
            match next_stop(self.tracee.0, self.signals)? {
                Change::Syscall => syscall_stops += 1,
                Change::Signal(libc::SIGSTOP) => self.signal = libc::SIGSTOP,
                Change::Signal(libc::SIGSYS) => {}
                Change::Signal(_) => {
                    return Err(Error::failed("the code that sets up tracing cannot run"));
                }
                _ => {}
            }
        }
        match self.tracee.registers()?.syscall_result() {
            error @ -4095..0 => Err(Error::failed(io::Error::from_raw_os_error(-error as i32))),
            result => Ok(result as u64),
        }
    }

    /// Unmaps memory in the task.
    pub fn unmap(&mut self, range: &std::ops::Range<Address>) -> Result {
        self.call(libc::SYS_munmap, &[range.start.0, range.end - range.start]).map(drop)
    }
}

/// Room for [`CALL_CODE`], in the zeros that pad some file's code to a whole page.
fn spare_code(space: &mut Space, tid: u32) -> Result<Address> {
    if let Some(known) = space.spare_code
        && is_spare(&space.memory, known)
    {
        return Ok(known);
    }
    let is_vdso = |mapping: &Mapping| mapping.path.as_os_str() == "[vdso]";
    let mut mappings = procfs::mappings(tid)?;
    mappings.retain(|it| it.executable && it.private && !it.path.as_os_str().is_empty());
    mappings.sort_by_key(|mapping| !is_vdso(mapping));
    for mapping in &mappings {
        let start = Address(mapping.range.end) - CALL_CODE.len() as u64;
        if is_spare(&space.memory, start) {
            // Any other mapping could be gone by the next time.
            space.spare_code = is_vdso(mapping).then_some(start);
            return Ok(start);
        }
    }
    Err(Error::failed("its code cannot be written through /proc/PID/mem"))
}

fn is_spare(memory: &Memory, start: Address) -> bool {
    let mut bytes = [0; MARGIN + CALL_CODE.len()];
    memory.read(start - MARGIN as u64, &mut bytes).is_ok()
        && bytes.iter().all(|byte| *byte == 0)
        && memory.write(start, &[0]).is_ok()
}
