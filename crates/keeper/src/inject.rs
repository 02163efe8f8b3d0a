//! Making system calls in a stopped task.
//!
//! The task runs a few bytes of code that make the call and then restore its signal mask and
//! registers from its stack. The keeper normally restores them itself and that code's second half
//! never runs; it is there for when the keeper is killed meanwhile.

use std::io;
use std::time::Duration;

use callscope_sys::memory::Memory;
use callscope_sys::procfs::{self, Status};
use callscope_sys::ptrace::{Registers, Tracee};
use callscope_sys::signals::Signals;
use callscope_sys::wait::{self, Change};

use crate::state::{Keeper, State, gone};
use crate::{RED_ZONE, padding};

/// Below the red zone: the signal mask, and the name for a new memfd.
const DATA_BYTES: u64 = 24;
#[rustfmt::skip]
const CODE: [u8; 26] = [
    0x0f, 0x05,                                     // syscall
    0x58, 0x5f, 0x5e, 0x5a, 0x41, 0x5a,             // pop rax, rdi, rsi, rdx, r10
    0x0f, 0x05,                                     // syscall: rt_sigprocmask
    0x58, 0x5f, 0x5e, 0x5a, 0x41, 0x5a,             // pop rax, rdi, rsi, rdx, r10
    0x41, 0x58, 0x41, 0x59, 0x59, 0x41, 0x5b,       // pop r8, r9, rcx, r11
    0xc2, (RED_ZONE + DATA_BYTES) as u8, 0x00,      // ret
];
const RESTART_BLOCK: i64 = -516;

pub struct Injection<'a> {
    tracee: Tracee,
    signals: &'a Signals,
    saved: Registers,
    code: u64,
    stack: u64,
    /// A signal that the task was stopped for. Being blocked, it goes back on the queue.
    signal: i32,
    started: bool,
}

impl Keeper {
    /// Runs `calls` in a task that is held or parked, and leaves it held.
    pub fn inject<T>(
        &mut self,
        tid: u32,
        past_seccomp: bool,
        calls: impl FnOnce(&mut Injection<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        let tracee = Tracee(tid);
        let signal = if let State::Parked(signal) = self.task(tid)?.state { signal } else { 0 };
        let memory = &self.space_of(tid).ok_or_else(gone)?.memory;
        let (saved, mask, code) =
            (tracee.registers()?, tracee.signal_mask()?, spare_code_bytes(tid, memory)?);
        if past_seccomp && tracee.suspend_seccomp(true).is_err() {
            return Err(io::Error::other(
                "its seccomp filter might kill it for the calls that set up tracing",
            ));
        }
        let stack = write_frame(memory, &saved, mask)?;
        memory.write(code, &CODE)?;

        let mut injection = Injection {
            tracee,
            signals: &self.signals,
            saved,
            code,
            stack,
            signal,
            started: false,
        };
        let result = calls(&mut injection);
        let listen = if injection.started { Some(injection.finish(mask)?) } else { None };
        memory.write(code, &[0; CODE.len()])?;
        if past_seccomp {
            tracee.suspend_seccomp(false)?;
        }
        if let Some(listen) = listen {
            self.task(tid)?.state = State::Held { listen };
        }
        result
    }

    /// Has a task that has just called exec make the same call again, untraced.
    pub fn exec_again(&mut self, tid: u32) -> io::Result<()> {
        let tracee = Tracee(tid);
        let memory = Memory::open(tid);
        let (saved, code) = (tracee.registers()?, spare_code_bytes(tid, &memory)?);
        let path = procfs::auxiliary(tid, libc::AT_EXECFN).ok_or_else(gone)?;
        let arguments = saved.rsp + 8;
        let environment = arguments + 8 * (memory.word(saved.rsp)? + 1);
        let stack = write_frame(&memory, &saved, tracee.signal_mask()?)?;
        memory.write(code, &CODE)?;
        tracee.set_registers(&call_registers(
            &saved,
            code,
            stack,
            libc::SYS_execve,
            &[path, arguments, environment],
        ))
    }
}

impl Injection<'_> {
    /// The address of the text "callscope".
    pub fn name_address(&self) -> u64 {
        self.saved.rsp - RED_ZONE - DATA_BYTES + 8
    }

    pub fn call(&mut self, number: i64, arguments: &[u64]) -> io::Result<u64> {
        self.tracee.set_registers(&call_registers(
            &self.saved,
            self.code,
            self.stack,
            number,
            arguments,
        ))?;
        if !std::mem::replace(&mut self.started, true) {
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
                    return Err(io::Error::other("the code that sets up tracing cannot run"));
                }
                _ => {}
            }
        }
        match self.tracee.registers()?.rax as i64 {
            error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as i32)),
            result => Ok(result as u64),
        }
    }

    /// Brings the task back to a stop inside the kernel's signal handling, which is what restarts a
    /// system call that it was in. Returns whether job control has it stopped.
    fn finish(&mut self, mask: u64) -> io::Result<bool> {
        let listen = stop_before_user_code(self.tracee, self.signals)?;
        self.tracee.set_signal_mask(mask)?;
        self.tracee.set_registers(&self.saved)?;
        Ok(listen)
    }
}

/// Lets a task finish its system call, and stops it before its next instruction. Returns whether
/// job control has it stopped.
pub fn stop_before_user_code(tracee: Tracee, signals: &Signals) -> io::Result<bool> {
    tracee.interrupt()?;
    tracee.resume(0)?;
    Ok(matches!(next_stop(tracee.0, signals)?, Change::Stopped(_)))
}

/// Waits for one task to stop. Its death is an error here, and is left for the main loop.
pub fn next_stop(tid: u32, signals: &Signals) -> io::Result<Change> {
    loop {
        match wait::peek_at(tid)? {
            Some(Change::Exited(_) | Change::Killed(_) | Change::Execed) => return Err(gone()),
            Some(change) => {
                wait::take_stop(tid);
                return Ok(change);
            }
            None => signals.sleep(&[], Some(Duration::from_millis(10))),
        }
        // A dead main thread is not reported while its other threads are unreaped.
        if signals.take().is_none() && Status::of(tid)?.is_zombie() {
            return Err(gone());
        }
    }
}

fn call_registers(
    saved: &Registers,
    code: u64,
    stack: u64,
    number: i64,
    arguments: &[u64],
) -> Registers {
    let mut call =
        Registers { rip: code, rsp: stack, rax: number as u64, orig_rax: u64::MAX, ..*saved };
    let registers =
        [&mut call.rdi, &mut call.rsi, &mut call.rdx, &mut call.r10, &mut call.r8, &mut call.r9];
    registers.into_iter().zip(arguments).for_each(|(register, argument)| *register = *argument);
    call
}

/// Writes what [`CODE`] pops, and returns the stack pointer for it.
fn write_frame(memory: &Memory, saved: &Registers, mask: u64) -> io::Result<u64> {
    let (rip, rax) = match saved.rax as i64 {
        _ if (saved.orig_rax as i64) < 0 => (saved.rip, saved.rax),
        RESTART_BLOCK => (saved.rip - 2, libc::SYS_restart_syscall as u64),
        -514..=-512 => (saved.rip - 2, saved.orig_rax),
        _ => (saved.rip, saved.rax),
    };
    let data = saved.rsp.wrapping_sub(RED_ZONE + DATA_BYTES);
    let unmask = [libc::SYS_rt_sigprocmask as u64, libc::SIG_SETMASK as u64, data, 0, 8];
    let restore = [
        rax, saved.rdi, saved.rsi, saved.rdx, saved.r10, saved.r8, saved.r9, saved.rcx, saved.r11,
        rip,
    ];
    let words = unmask.iter().chain(&restore).chain([&mask]);
    let bytes: Vec<u8> =
        words.flat_map(|word| word.to_le_bytes()).chain(*b"callscope\0\0\0\0\0\0\0").collect();
    let stack = saved.rsp.wrapping_sub(RED_ZONE + bytes.len() as u64);
    memory.write(stack, &bytes).map(|()| stack)
}

fn spare_code_bytes(tid: u32, memory: &Memory) -> io::Result<u64> {
    let spare = padding::code_ends(&procfs::mappings(tid)?).into_iter().find_map(|end| {
        Some(end - CODE.len() as u64).filter(|start| padding::before(end, memory).contains(start))
    });
    spare.ok_or_else(|| io::Error::other("its code cannot be written through /proc/PID/mem"))
}
