//! The code and the frame for an injected system call.
//!
//! No instruction can jump far without using up a register. So the way back, should the keeper be
//! killed, is `rt_sigreturn`.

use std::io;

use callscope_model::Address;
use callscope_sys::memory::Memory;
use callscope_sys::ptrace::{Registers, Tracee};
use callscope_sys::signals::Signals;
use callscope_sys::wait::Change;

use super::{NUMBER, SCALABLE_VECTORS, VECTOR_BYTES, VECTORS};
use crate::error::Result;
use crate::stops::{next_stop, stop_before_user_code};
use crate::task::{State, Task};

/// Makes a system call, and then restores the signal mask and the registers from a [`CallFrame`].
#[rustfmt::skip]
pub const CALL_CODE: [u8; 12] = [
    0x01, 0x00, 0x00, 0xd4, // svc 0
    0x68, 0x11, 0x80, 0xd2, // mov x8, 139
    0x01, 0x00, 0x00, 0xd4, // svc 0: rt_sigreturn
];

/// Left alone below the stack pointer, where Go keeps a word.
const GAP: u64 = 16;
// The offsets in the kernel's `struct rt_sigframe`. It does not read the information at its start.
const STACK_FLAGS: usize = 152;
const MASK: usize = 168;
const GENERAL: usize = 312;
const RECORDS: usize = 592;
/// The record of the vector registers, and the empty one that ends the list.
const FRAME_BYTES: usize = RECORDS + VECTOR_BYTES + 16;
const VECTORS_MAGIC: u32 = 0x4650_8001;

/// What [`CALL_CODE`] needs on a task's stack.
pub struct CallFrame {
    saved: Registers,
    top: Address,
    /// What it replaced. A goroutine's stack may end before the frame does.
    covered: [u8; FRAME_BYTES],
}

impl CallFrame {
    /// Writes the frame that leads back to these registers and this signal mask.
    pub fn write(
        memory: &Memory,
        tracee: Tracee,
        saved: Registers,
        mask: u64,
    ) -> io::Result<CallFrame> {
        let mut vectors = [0; VECTOR_BYTES];
        tracee.read_set(VECTORS, &mut vectors)?;
        let (values, status_and_control) = vectors.split_at(32 * 16);
        let general = saved.general.into_iter().chain([saved.pc().0, saved.state]);
        let header = [VECTORS_MAGIC, VECTOR_BYTES as u32].map(u32::to_le_bytes);

        let mut bytes = [0; FRAME_BYTES];
        let mut put =
            |offset: usize, part: &[u8]| bytes[offset..][..part.len()].copy_from_slice(part);
        put(0, b"callscope");
        // The kernel ignores a signal stack whose flags make no sense, and keeps the one that it has.
        put(STACK_FLAGS, &0xff_u32.to_le_bytes());
        put(MASK, &mask.to_le_bytes());
        put(GENERAL, &Vec::from_iter(general.flat_map(u64::to_le_bytes)));
        put(RECORDS, &[header.as_flattened(), &status_and_control[..8], values].concat());

        let top = Address((saved.sp() - (GAP + FRAME_BYTES as u64)).0 & !15);
        let mut covered = [0; FRAME_BYTES];
        memory.read(top, &mut covered)?;
        memory.write(top, &bytes)?;
        Ok(CallFrame { saved, top, covered })
    }

    pub fn remove(self, memory: &Memory) -> io::Result<()> {
        memory.write(self.top, &self.covered)
    }

    /// The address of the text "callscope".
    pub fn name(&self) -> Address {
        self.top
    }

    /// The registers with which the task makes a call, if [`CALL_CODE`] is at `code`.
    pub fn registers(&self, code: Address, number: i64, arguments: &[u64]) -> Registers {
        let mut registers = self.saved;
        registers.set_pc(code);
        registers.general[31] = self.top.0;
        registers.general[NUMBER] = number.cast_unsigned();
        registers.general[..arguments.len()].copy_from_slice(arguments);
        registers
    }
}

/// What an injected call would change, beyond the general registers: any system call discards the
/// scalable vectors.
pub struct Perishables(Vec<(usize, Vec<u8>)>);

impl Perishables {
    /// Call before reading the registers that the task is to get back.
    pub fn save(task: &mut Task, signals: &Signals) -> Result<Perishables> {
        /// Enough for the longest vectors.
        const ROOM: usize = 16 * 1024;
        /// The byte of the header that says whether more than the usual vectors are live.
        const FLAGS: usize = 12;
        keep_deadline(task, signals)?;
        let mut sets = Vec::new();
        for set in SCALABLE_VECTORS {
            let mut bytes = vec![0; ROOM];
            // It fails on a processor that has no such registers.
            if let Ok(length) = Tracee(task.tid).read_set(set, &mut bytes)
                && bytes[FLAGS] & 1 == 1
            {
                bytes.truncate(length);
                sets.push((set, bytes));
            }
        }
        Ok(Perishables(sets))
    }

    pub fn restore(self, tracee: Tracee) -> io::Result<()> {
        self.0.iter().try_for_each(|(set, bytes)| tracee.write_set(*set, bytes))
    }
}

/// A thread that was woken from a timed wait is back at its call. Only as it goes on does the
/// kernel turn that into one that keeps the deadline, and an injection would forestall that. So
/// the thread is let into the call, and woken again.
fn keep_deadline(task: &mut Task, signals: &Signals) -> Result {
    let tracee = Tracee(task.tid);
    let registers = tracee.registers()?;
    let is_timed = match registers.syscall_number() {
        Some(libc::SYS_nanosleep | libc::SYS_clock_nanosleep) => true,
        Some(libc::SYS_futex) => registers.general[1] & 0x7f == 0 && registers.general[3] != 0,
        _ => false,
    };
    if !is_timed || task.state != (State::Held { listen: false }) {
        return Ok(());
    }
    tracee.resume_to_syscall(0)?;
    task.state = match next_stop(task.tid, signals)? {
        Change::Syscall => State::Held { listen: stop_before_user_code(task.tid, signals)? },
        Change::Signal(signal) => State::Parked(signal),
        other => State::Held { listen: matches!(other, Change::Stopped(_)) },
    };
    Ok(())
}
