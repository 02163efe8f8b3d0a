//! Runs one instruction of another thread on this processor, with that thread's registers.
//!
//! This gives exact results, flags included, for any instruction without an emulator.
#![allow(unsafe_code)]

use std::arch::asm;
use std::io;
use std::ptr;

use rustix::fs::MemfdFlags;
use rustix::mm::{self, MapFlags, ProtFlags};

use super::cpu::{Cpu, VectorState};

/// What the instruction's code reaches by RIP-relative addressing.
#[repr(C, align(64))]
struct Data {
    operand: [u8; Runner::OPERAND_SIZE],
    /// The general registers in machine order, then the flags.
    general: [u64; 17],
    own_stack: u64,
}

/// A page of code, a page of [`Data`], and the code again. Some systems allow no mapping to be both
/// writable and executable, so the code is written through the last.
pub struct Runner {
    code: *mut u8,
    slot: usize,
}

impl Runner {
    pub const OPERAND_SIZE: usize = 512;
    const PAGE: usize = 4096;
    const SLOT_SIZE: usize = 15;
    const ARITHMETIC_FLAGS: u64 = 0x8d5;

    pub fn new() -> io::Result<Runner> {
        let file = rustix::fs::memfd_create("callscope", MemfdFlags::CLOEXEC)?;
        rustix::fs::ftruncate(&file, Self::PAGE as u64)?;
        let writable = ProtFlags::READ | ProtFlags::WRITE;
        let executable = ProtFlags::READ | ProtFlags::EXEC;
        let over = MapFlags::SHARED | MapFlags::FIXED;
        let (frame, slot) = Self::frame();
        // SAFETY: the first mapping is at an address of the kernel's choice, and the others replace
        // parts of it. The frame is far shorter than a page.
        unsafe {
            let all =
                mm::mmap_anonymous(ptr::null_mut(), 3 * Self::PAGE, writable, MapFlags::PRIVATE)?;
            let runner = Runner { code: all.cast(), slot };
            mm::mmap(all, Self::PAGE, executable, over, &file, 0)?;
            mm::mmap(runner.writable_code().cast(), Self::PAGE, writable, over, &file, 0)?;
            runner.writable_code().copy_from(frame.as_ptr(), frame.len());
            Ok(runner)
        }
    }

    fn writable_code(&self) -> *mut u8 {
        self.code.wrapping_add(2 * Self::PAGE)
    }

    /// Where the instruction runs, and where its memory operand must point.
    pub fn addresses(&self) -> (u64, u64) {
        (self.code as u64 + self.slot as u64, self.code as u64 + Self::PAGE as u64)
    }

    pub fn operand(&mut self) -> &mut [u8; Self::OPERAND_SIZE] {
        &mut self.data().operand
    }

    /// Runs `instruction`, updating the registers.
    ///
    /// # Safety
    /// It must be one whole instruction that does not branch, fault or enter the kernel, and that
    /// touches nothing but general registers, arithmetic flags, [`Runner::operand`] and, if they are
    /// given, the vector registers. No signal handler may run on this thread meanwhile.
    pub unsafe fn run(
        &mut self,
        instruction: &[u8],
        cpu: &mut Cpu,
        vectors: Option<&mut VectorState>,
    ) {
        /// x87, SSE, AVX and AVX-512, but not protection keys or AMX.
        const FEATURES: u32 = 0xe7;
        let mut padded = [0x90; Self::SLOT_SIZE];
        padded[..instruction.len()].copy_from_slice(instruction);
        self.data().general[..16].copy_from_slice(&cpu.general);
        self.data().general[16] = cpu.flags & Self::ARITHMETIC_FLAGS;
        // SAFETY: the slot is inside the code page. The frame saves and restores what the ABI asks,
        // and the caller vouches for the instruction. The vector state came from the kernel, and
        // the two control words are put back to the defaults that Rust code runs under.
        unsafe {
            self.writable_code().add(self.slot).copy_from(padded.as_ptr(), padded.len());
            match vectors {
                None => asm!("call {}", in(reg) self.code, clobber_abi("sysv64")),
                Some(state) => asm!(
                    "mov eax, {features}", "xor edx, edx", "xrstor64 [r12]",
                    "call r13",
                    "mov eax, {features}", "xor edx, edx", "xsave64 [r12]",
                    "fninit", "push 0x1f80", "ldmxcsr [rsp]", "pop rax",
                    features = const FEATURES,
                    in("r12") state.bytes.as_mut_ptr(),
                    in("r13") self.code,
                    clobber_abi("sysv64"),
                ),
            }
        }
        let after = self.data().general;
        cpu.general.copy_from_slice(&after[..16]);
        cpu.flags = (after[16] & Self::ARITHMETIC_FLAGS) | (cpu.flags & !Self::ARITHMETIC_FLAGS);
    }

    fn data(&mut self) -> &mut Data {
        // SAFETY: the second page is ours alone, aligned, and any bytes are a valid `Data`.
        unsafe { &mut *self.code.add(Self::PAGE).cast() }
    }

    /// The function around the instruction, and the offset of the instruction's slot in it.
    fn frame() -> (Vec<u8>, usize) {
        const LOAD: u8 = 0x8b;
        const STORE: u8 = 0x89;
        const RSP: usize = 4;
        let general = |index: usize| std::mem::offset_of!(Data, general) + 8 * index;
        let own_stack = std::mem::offset_of!(Data, own_stack);
        // An instruction whose operands are register `number` and the word at `field`.
        let access = |code: &mut Vec<u8>, opcode: u8, number: usize, field: usize| {
            code.extend([0x48 | (number as u8 >> 3) << 2, opcode, (number as u8 & 7) << 3 | 5]);
            code.extend(((Self::PAGE + field - (code.len() + 4)) as u32).to_le_bytes());
        };
        // push rbx, rbp, r12, r13, r14, r15
        let mut code = vec![0x53, 0x55, 0x41, 0x54, 0x41, 0x55, 0x41, 0x56, 0x41, 0x57];
        access(&mut code, STORE, RSP, own_stack);
        access(&mut code, LOAD, 0, general(16));
        code.extend([0x50, 0x9d]); // push rax; popf
        (0..16).for_each(|number| access(&mut code, LOAD, number, general(number)));
        let slot = code.len();
        code.extend([0x90; Self::SLOT_SIZE]);
        (0..16).for_each(|number| access(&mut code, STORE, number, general(number)));
        access(&mut code, LOAD, RSP, own_stack);
        code.extend([0x9c, 0x58]); // pushf; pop rax
        access(&mut code, STORE, 0, general(16));
        // pop r15, r14, r13, r12, rbp, rbx; ret
        code.extend([0x41, 0x5f, 0x41, 0x5e, 0x41, 0x5d, 0x41, 0x5c, 0x5d, 0x5b, 0xc3]);
        (code, slot)
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        // SAFETY: the pages are this runner's alone. A failure only leaves them mapped.
        let _ = unsafe { mm::munmap(self.code.cast(), 3 * Self::PAGE) };
    }
}
