//! arm64.
#![allow(unsafe_code)]

use std::arch::asm;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use callscope_model::{Address, Reg, Ticks};

use crate::ptrace::Tracee;

/// `NT_PRSTATUS`: ptrace's name for the general registers.
const GENERAL_REGISTER_SET: usize = 1;
/// `svc #0`
pub const SYSTEM_CALL: u32 = 0xd400_0001;
/// The bits of the state that make the processor check that the next instruction is a landing pad.
const BRANCH_TYPE: u64 = 3 << 10;

/// A stopped thread's general registers. Only code for one processor looks inside.
#[derive(Clone, Copy)]
pub struct Registers {
    /// `x0` to `x30`, and the stack pointer.
    pub general: [u64; 32],
    pc: u64,
    /// The flags are in bits 31 to 28.
    pub state: u64,
    is_64_bit: bool,
    is_at_system_call: bool,
}

impl Registers {
    pub(crate) fn read(tracee: Tracee) -> io::Result<Registers> {
        let mut bytes = [[0; 8]; 34];
        let length = tracee.read_set(GENERAL_REGISTER_SET, bytes.as_flattened_mut())?;
        let [general @ .., pc, state] = bytes.map(u64::from_le_bytes);
        let is_at_system_call =
            tracee.peek(Address(pc)).is_ok_and(|word| word as u32 == SYSTEM_CALL);
        Ok(Registers {
            general,
            pc,
            state,
            is_64_bit: length == size_of_val(&bytes),
            is_at_system_call,
        })
    }

    pub(crate) fn write(&self, tracee: Tracee) -> io::Result<()> {
        let words = self.general.iter().chain([&self.pc, &self.state]);
        tracee
            .write_set(GENERAL_REGISTER_SET, &Vec::from_iter(words.flat_map(|it| it.to_le_bytes())))
    }

    /// The address of the next instruction.
    pub fn pc(&self) -> Address {
        Address(self.pc)
    }

    /// Moves the thread.
    pub fn set_pc(&mut self, pc: Address) {
        self.pc = pc.0;
        self.state &= !BRANCH_TYPE;
    }

    /// The stack pointer.
    pub fn sp(&self) -> Address {
        Address(self.general[31])
    }

    /// The register that is the frame pointer, in code that keeps one.
    pub fn frame_pointer(&self) -> u64 {
        self.general[29]
    }

    /// The register in which a call leaves its return address.
    pub fn link(&self) -> u64 {
        self.general[30]
    }

    /// The general registers, each with its number in DWARF.
    pub fn general(&self) -> impl Iterator<Item = (Reg, u64)> {
        (0..).map(Reg).zip(self.general)
    }

    /// The system call that the thread is about to make. The kernel sends a thread that it has
    /// woken back to its call, so that is also the one that it was waiting in.
    pub fn syscall_number(&self) -> Option<i64> {
        self.is_at_system_call.then_some(self.general[8].cast_signed())
    }

    /// That call's first argument.
    pub fn first_syscall_argument(&self) -> u64 {
        self.general[0]
    }

    /// That call's second argument.
    pub fn second_syscall_argument(&self) -> u64 {
        self.general[1]
    }

    /// The result of a call that the thread has just made. An error is a small negative number.
    pub fn syscall_result(&self) -> i64 {
        self.general[0].cast_signed()
    }

    /// Whether the thread runs 64-bit code.
    pub fn is_64_bit(&self) -> bool {
        self.is_64_bit
    }
}

/// Reads the counter that stubs read: the virtual counter.
pub fn ticks() -> Ticks {
    let count;
    // SAFETY: Linux lets every program read this register, and reading it changes nothing.
    unsafe { asm!("isb", "mrs {}, cntvct_el0", out(reg) count, options(nostack, preserves_flags)) };
    Ticks(count)
}

/// A return address without its signature.
pub fn strip(mut address: u64) -> u64 {
    // SAFETY: `xpaclri` changes only this register, and nothing where there are no signatures.
    unsafe { asm!("hint 7", inout("x30") address, options(nomem, nostack, preserves_flags)) };
    address
}

/// Begins to fetch a word's cache line.
#[inline]
pub fn prefetch(word: &AtomicU64) {
    // SAFETY: a prefetch changes nothing.
    unsafe {
        asm!("prfm pldl1keep, [{}]", in(reg) word.as_ptr(), options(nostack, preserves_flags))
    };
}

/// Copies the start of `from` over all of `to`.
#[inline]
pub fn copy_out(from: &[AtomicU64], to: &mut [u64]) {
    let from = &from[..to.len()];
    for (to, from) in to.iter_mut().zip(from) {
        *to = from.load(Relaxed);
    }
}
