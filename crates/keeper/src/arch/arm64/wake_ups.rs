//! Hides a stop from the system call that it interrupts.
//!
//! By the time that a woken thread stops, `EINTR` has replaced its call's first argument, and the
//! kernel has forgotten that there was a call. The argument can be had again. But a thread that has
//! just come back from a signal handler has the same registers, and its `EINTR` is real.

use std::{fs, io};

use callscope_model::Address;
use callscope_sys::arch::SYSTEM_CALL;
use callscope_sys::procfs::Status;
use callscope_sys::ptrace::{Registers, Tracee};

use super::NUMBER;
use crate::arch::RESTARTABLE;

const INTERRUPTED: u64 = -libc::EINTR as u64;
const INSTRUCTION: u64 = 4;
/// How far below the stack pointer a signal frame holds that and the program counter.
const FRAME_WITHIN: u64 = 16 << 10;

/// What is known of one thread's interrupted calls.
#[derive(Clone, Copy)]
pub struct WakeUps {
    /// A handler may have interrupted one of its calls, and may not have returned.
    may_come_from_handler: bool,
    /// The signals that it had blocked when it was last asked to stop.
    blocked: Option<u64>,
    /// The call that it was last sent back to.
    sent_back: Option<Address>,
}

impl WakeUps {
    /// For a thread that has been traced from its start.
    pub const NONE: WakeUps = WakeUps { may_come_from_handler: false, ..WakeUps::UNKNOWN };
    /// For a thread that was running before it was traced.
    pub const UNKNOWN: WakeUps =
        WakeUps { may_come_from_handler: true, blocked: None, sent_back: None };

    /// Call just before asking the thread to stop. If it waits in such a call, that is the one woken.
    pub fn before_stop(&mut self, tid: u32) {
        if self.may_come_from_handler {
            self.may_come_from_handler =
                !waiting_call(tid).is_some_and(|it| RESTARTABLE.contains(&it));
            self.blocked = Status::of(tid).ok().map(|status| status.bits("SigBlk"));
        }
    }

    /// A handler's return unblocks its signal, and leaves its frame below the stack pointer unless
    /// it had a stack of its own.
    fn shows_signs_of_handler(&self, tid: u32, status: &Status, registers: &Registers) -> bool {
        let (sp, pc) = (registers.sp(), registers.pc());
        let below = (16..FRAME_WITHIN).step_by(16).map(|depth| sp - depth);
        let word = |address| Tracee(tid).peek(address).ok();
        self.blocked.is_some_and(|before| before != status.bits("SigBlk"))
            || below
                .map_while(|address| Some((address, word(address)?)))
                .any(|(address, first)| first == sp.0 && word(address + 8) == Some(pc.0))
    }

    /// The thread has stopped as it was asked to, or with a signal unless that is 0.
    pub fn hide(&mut self, tid: u32, mut registers: Registers, signal: i32) -> io::Result<()> {
        let tracee = Tracee(tid);
        let pc = registers.pc();
        let number = registers.general[NUMBER].cast_signed();
        let is_sent_back = self.sent_back == Some(pc);
        let has_failed = registers.general[0] == INTERRUPTED
            && tracee.peek(pc - INSTRUCTION).is_ok_and(|word| word as u32 == SYSTEM_CALL);
        if !is_sent_back && !has_failed {
            return Ok(());
        }
        let status = Status::of(tid)?;
        let caught = status.bits("SigCgt");
        if signal != 0 && caught >> (signal - 1) & 1 == 1 {
            self.may_come_from_handler = true;
            self.blocked = None;
            if self.sent_back.take() == Some(pc) && RESTARTABLE.contains(&number) {
                // Had it not been stopped, this signal would have found it waiting.
                registers.general[0] = INTERRUPTED;
                registers.set_pc(pc + INSTRUCTION);
                tracee.set_registers(&registers)?;
            }
        } else if has_failed
            && RESTARTABLE.contains(&number)
            && !(self.may_come_from_handler
                && caught != 0
                && self.shows_signs_of_handler(tid, &status, &registers))
            && let Ok(argument) = tracee.last_first_argument()
        {
            registers.general[0] = argument;
            registers.set_pc(pc - INSTRUCTION);
            tracee.set_registers(&registers)?;
            self.sent_back = Some(registers.pc());
        }
        Ok(())
    }
}

/// The number of the call that a thread that is not running is in.
fn waiting_call(tid: u32) -> Option<i64> {
    fs::read_to_string(format!("/proc/{tid}/syscall")).ok()?.split(' ').next()?.parse().ok()
}
