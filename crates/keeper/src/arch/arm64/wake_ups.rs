//! Hides a stop from the system call that it interrupts.
//!
//! By the time that a woken thread stops, `EINTR` has replaced its call's first argument, and the
//! kernel has forgotten that there was a call. The argument can be had again. But a thread that has
//! just come back from a signal handler looks the same, and its `EINTR` is real.

use std::{fs, io};

use callscope_model::Address;
use callscope_sys::arch::SYSTEM_CALL;
use callscope_sys::procfs::Status;
use callscope_sys::ptrace::{Registers, Tracee};

use super::{NUMBER, SYSTEM_CALL_NUMBER};
use crate::arch::RESTARTABLE;

const INTERRUPTED: u64 = -libc::EINTR as u64;
const INSTRUCTION: u64 = 4;

/// What is known of one thread's interrupted calls.
#[derive(Clone, Copy, Default)]
pub struct WakeUps {
    /// A handler may have interrupted one of its calls, and may not have returned.
    may_come_from_handler: bool,
    /// The call that it was last sent back to.
    sent_back: Option<Address>,
}

impl WakeUps {
    /// For a thread that was running before it was traced.
    pub const UNKNOWN: WakeUps = WakeUps { may_come_from_handler: true, sent_back: None };

    /// Call just before asking the thread to stop. If it waits in such a call, that is the one woken.
    pub fn before_stop(&mut self, tid: u32) {
        if self.may_come_from_handler {
            self.may_come_from_handler =
                !waiting_call(tid).is_some_and(|(it, _)| RESTARTABLE.contains(&it));
        }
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
        let caught = Status::of(tid)?.bits("SigCgt");
        if signal != 0 && caught >> (signal - 1) & 1 == 1 {
            self.may_come_from_handler = true;
            if self.sent_back.take() == Some(pc) && RESTARTABLE.contains(&number) {
                // Had it not been stopped, this signal would have found it waiting.
                registers.general[0] = INTERRUPTED;
                registers.set_pc(pc + INSTRUCTION);
                tracee.set_registers(&registers)?;
            }
        } else if has_failed
            && RESTARTABLE.contains(&number)
            && (caught == 0 || !self.may_come_from_handler)
            && let Some(argument) = first_argument(tracee, number)?
        {
            registers.general[0] = argument;
            registers.set_pc(pc - INSTRUCTION);
            tracee.set_registers(&registers)?;
            self.sent_back = Some(registers.pc());
        }
        Ok(())
    }
}

/// The number and the first argument of the call that a thread that is not running is in.
fn waiting_call(tid: u32) -> Option<(i64, u64)> {
    let text = fs::read_to_string(format!("/proc/{tid}/syscall")).ok()?;
    let mut words = text.split_whitespace();
    let number = words.next()?.parse().ok()?;
    Some((number, u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()?))
}

/// The kernel keeps a copy of it, and shows that while it takes the thread to be in a call.
fn first_argument(tracee: Tracee, number: i64) -> io::Result<Option<u64>> {
    tracee.write_set(SYSTEM_CALL_NUMBER, &(number as i32).to_le_bytes())?;
    let call = waiting_call(tracee.0);
    tracee.write_set(SYSTEM_CALL_NUMBER, &(-1_i32).to_le_bytes())?;
    Ok(call.filter(|call| call.0 == number && call.1 != INTERRUPTED).map(|(_, argument)| argument))
}
