//! x86-64.
#![allow(unsafe_code)]

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch, _rdtsc};
use std::io;
use std::sync::atomic::AtomicU64;

use callscope_model::{Address, Reg, Ticks};

use crate::ptrace::Tracee;

/// `NT_X86_XSTATE`: ptrace's name for the x87 and vector registers.
pub const VECTOR_REGISTER_SET: usize = 0x202;
const CODE_SEGMENT_64: u64 = 0x33;

/// A stopped thread's general registers. Only code for one processor looks inside.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Registers(pub libc::user_regs_struct);

impl Registers {
    pub(crate) fn read(tracee: Tracee) -> io::Result<Registers> {
        // SAFETY: this request fills a `user_regs_struct`.
        unsafe { tracee.get(libc::PTRACE_GETREGS) }
    }

    pub(crate) fn write(&self, tracee: Tracee) -> io::Result<()> {
        // SAFETY: this request reads a `user_regs_struct`.
        unsafe { tracee.request(libc::PTRACE_SETREGS, 0, &raw const *self as usize) }
    }

    /// The address of the next instruction.
    pub fn pc(&self) -> Address {
        Address(self.0.rip)
    }

    /// Moves the thread.
    pub fn set_pc(&mut self, pc: Address) {
        self.0.rip = pc.0;
    }

    /// The stack pointer.
    pub fn sp(&self) -> Address {
        Address(self.0.rsp)
    }

    /// The register that is the frame pointer, in code that keeps one.
    pub fn frame_pointer(&self) -> u64 {
        self.0.rbp
    }

    /// Zero, since a call leaves its return address in no register.
    pub fn link(&self) -> u64 {
        0
    }

    /// The general registers, each with its number in DWARF.
    pub fn general(&self) -> impl Iterator<Item = (Reg, u64)> {
        let own = &self.0;
        #[rustfmt::skip]
        let values = [
            own.rax, own.rdx, own.rcx, own.rbx, own.rsi, own.rdi, own.rbp, own.rsp,
            own.r8, own.r9, own.r10, own.r11, own.r12, own.r13, own.r14, own.r15,
        ];
        (0..).map(Reg).zip(values)
    }

    /// The system call that the thread is in, or has just made.
    pub fn syscall_number(&self) -> Option<i64> {
        let number = self.0.orig_rax as i64;
        (number >= 0).then_some(number)
    }

    /// That call's first argument.
    pub fn first_syscall_argument(&self) -> u64 {
        self.0.rdi
    }

    /// That call's second argument.
    pub fn second_syscall_argument(&self) -> u64 {
        self.0.rsi
    }

    /// That call's result. An error is a small negative number.
    pub fn syscall_result(&self) -> i64 {
        self.0.rax as i64
    }

    /// Sets [`Registers::syscall_result`].
    pub fn set_syscall_result(&mut self, result: i64) {
        self.0.rax = result as u64;
    }

    /// Whether the thread runs 64-bit code.
    pub fn is_64_bit(&self) -> bool {
        self.0.cs == CODE_SEGMENT_64
    }
}

/// Reads the counter that stubs read: the time-stamp counter.
pub fn ticks() -> Ticks {
    // SAFETY: rdtsc has no operands, and every x86-64 processor has it.
    Ticks(unsafe { _rdtsc() })
}

/// Begins to fetch a word's cache line.
#[inline]
pub fn prefetch(word: &AtomicU64) {
    // SAFETY: every x86-64 processor has SSE, and a prefetch changes nothing.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(word.as_ptr().cast()) }
}

/// Copies the start of `from` over all of `to`, as relaxed loads would but much faster.
#[inline]
pub fn copy_out(from: &[AtomicU64], to: &mut [u64]) {
    let from = &from[..to.len()];
    // SAFETY: both ranges are valid for that length, and cannot overlap. The compiler assumes
    // nothing about memory that assembly reads, so another process's writes are no data race.
    unsafe {
        std::arch::asm!(
            "rep movsb",
            inout("rsi") from.as_ptr() => _,
            inout("rdi") to.as_mut_ptr() => _,
            inout("rcx") size_of_val(to) => _,
            options(nostack, preserves_flags),
        );
    }
}
