//! Runs one instruction of another thread on this processor, with that thread's registers.
//!
//! This gives exact results, flags included, for any instruction without an emulator.
#![allow(unsafe_code)]

use std::arch::asm;
use std::io;
use std::ptr;

use rustix::mm::{self, MapFlags, ProtFlags};

/// A thread's x87 and vector registers, in the standard `xsave` layout.
#[repr(C, align(64))]
pub struct VectorState {
    pub(crate) bytes: [u8; 16 * 1024],
    pub(crate) length: usize,
}

impl VectorState {
    pub(crate) fn zeroed() -> Box<VectorState> {
        Box::new(VectorState { bytes: [0; 16 * 1024], length: 0 })
    }

    /// Whether some floating-point exception is unmasked, so that arithmetic could trap.
    pub fn can_trap(&self) -> bool {
        let half = |at: usize| u16::from_le_bytes([self.bytes[at], self.bytes[at + 1]]);
        half(0) & 0x3f != 0x3f || half(24) & 0x1f80 != 0x1f80
    }
}

/// The general registers in machine order, then the flags.
pub type General = [u64; 17];

/// What the instruction's code reaches by RIP-relative addressing.
#[repr(C, align(64))]
struct Data {
    operand: [u8; Runner::OPERAND_SIZE],
    general: General,
    own_stack: u64,
}

/// A page of code, then a page of [`Data`].
pub struct Runner {
    code: *mut u8,
    slot: usize,
}

impl Runner {
    pub const OPERAND_SIZE: usize = 512;
    const PAGE: usize = crate::PAGE as usize;
    const SLOT_SIZE: usize = 15;
    const ARITHMETIC_FLAGS: u64 = 0x8d5;

    /// The caller must have no signal handlers, since the stack pointer is briefly another's.
    pub fn new() -> io::Result<Runner> {
        let access = ProtFlags::READ | ProtFlags::WRITE | ProtFlags::EXEC;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let code: *mut u8 = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), 2 * Self::PAGE, access, MapFlags::PRIVATE)
        }?
        .cast();
        let (frame, slot) = Self::frame();
        // SAFETY: the frame is far shorter than the page.
        unsafe { code.copy_from(frame.as_ptr(), frame.len()) };
        Ok(Runner { code, slot })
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
    /// given, the vector registers.
    pub unsafe fn run(
        &mut self,
        instruction: &[u8],
        general: &mut General,
        vectors: Option<&mut VectorState>,
    ) {
        /// x87, SSE, AVX and AVX-512, but not protection keys or AMX.
        const FEATURES: u32 = 0xe7;
        let mut padded = [0x90; Self::SLOT_SIZE];
        padded[..instruction.len()].copy_from_slice(instruction);
        self.data().general = *general;
        self.data().general[16] &= Self::ARITHMETIC_FLAGS;
        // SAFETY: the slot is inside the code page. The frame saves and restores what the ABI asks,
        // and the caller vouches for the instruction. The vector state came from the kernel, and
        // the two control words are put back to the defaults that Rust code runs under.
        unsafe {
            self.code.add(self.slot).copy_from(padded.as_ptr(), padded.len());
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
        let kept = general[16] & !Self::ARITHMETIC_FLAGS;
        *general = self.data().general;
        general[16] = general[16] & Self::ARITHMETIC_FLAGS | kept;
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
