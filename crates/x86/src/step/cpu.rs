//! The thread that is being stepped.

use callscope_model::Address;
use iced_x86::Register;

pub const RAX: usize = 0;
pub const RCX: usize = 1;
pub const RSP: usize = 4;
pub const RBP: usize = 5;
pub const RSI: usize = 6;
pub const RDI: usize = 7;

/// Its registers, but for the vector ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cpu {
    /// In the order in which machine code numbers them.
    pub general: [u64; 16],
    /// `rflags`.
    pub flags: u64,
    /// The address of the next instruction.
    pub pc: Address,
    /// The base of the FS segment.
    pub fs_base: u64,
    /// The base of the GS segment.
    pub gs_base: u64,
}

impl Cpu {
    /// The stack pointer.
    pub fn sp(&self) -> Address {
        Address(self.general[RSP])
    }

    /// A register's value as part of an address. For a segment, that is its base.
    pub(super) fn address_part(&self, register: Register) -> Option<u64> {
        match register {
            Register::FS => Some(self.fs_base),
            Register::GS => Some(self.gs_base),
            _ if register.is_segment_register() => Some(0),
            _ if register.is_gpr64() => Some(self.general[register.number()]),
            _ if register.is_gpr32() => Some(u64::from(self.general[register.number()] as u32)),
            _ => None,
        }
    }
}

/// The rest of its state, which is fetched only when an instruction needs it.
pub trait Process {
    /// Reads as the thread itself would. Returns false if that faults.
    fn read(&mut self, address: Address, bytes: &mut [u8]) -> bool;

    /// Writes as the thread itself would. Returns false if that faults. `before` has the registers
    /// as they are before the instruction that writes.
    fn write(&mut self, before: &Cpu, address: Address, bytes: &[u8]) -> bool;

    /// The vector registers, for an instruction that may be `changing` them.
    fn vectors(&mut self, changing: bool) -> Option<&mut VectorState>;

    /// The thread's name, padded with NULs.
    fn thread_name(&mut self) -> Option<[u8; 16]>;
}

/// A thread's x87 and vector registers, in the standard `xsave` layout.
#[repr(C, align(64))]
pub struct VectorState {
    pub(super) bytes: [u8; 16 * 1024],
    length: usize,
}

impl VectorState {
    /// `read` fills a buffer as ptrace does, and gives the length.
    pub fn fetch<E>(
        read: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<Box<VectorState>, E> {
        let mut state = Box::new(VectorState { bytes: [0; 16 * 1024], length: 0 });
        state.length = read(&mut state.bytes)?;
        Ok(state)
    }

    /// The bytes to give back to ptrace.
    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.length]
    }

    /// Whether some floating-point exception is unmasked, so that arithmetic could trap.
    pub(super) fn can_trap(&self) -> bool {
        const X87_MASKS: u16 = 0x3f;
        const SSE_MASKS: u16 = 0x1f80;
        let half = |at: usize| u16::from_le_bytes([self.bytes[at], self.bytes[at + 1]]);
        let x87_control = half(0);
        let mxcsr = half(24);
        x87_control & X87_MASKS != X87_MASKS || mxcsr & SSE_MASKS != SSE_MASKS
    }
}
