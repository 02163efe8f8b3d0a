//! arm64.

mod inject;
mod pointer;
mod step;
mod wake_ups;

use callscope_model::Address;
use callscope_sys::memory::Memory;
use callscope_sys::ptrace::Registers;

pub use self::inject::{CALL_CODE, CallFrame, Perishables};
pub use self::pointer::{BLOCK_POINTER, block_pointer, set_block_pointer, share_block_pointer};
pub use self::step::{MAX_INSTRUCTION, Stepped, Stepper, new_stepper, prepare};
pub use self::wake_ups::WakeUps;

// ptrace's names for sets of registers.
const VECTORS: usize = 2;
const THREAD_POINTER: usize = 0x401;
const SCALABLE_VECTORS: [usize; 2] = [0x405, 0x40b];

/// The size of [`VECTORS`]: 32 registers, the status, the control and padding.
const VECTOR_BYTES: usize = 528;
/// Holds the number of a system call.
const NUMBER: usize = 8;

/// The flags of the call that a task is making to start another. `None` if they cannot be read.
pub fn clone_flags(registers: &Registers, memory: &Memory) -> Option<u64> {
    let argument = registers.first_syscall_argument();
    match i64::from(registers.general[NUMBER] as u32) {
        libc::SYS_clone => Some(argument),
        libc::SYS_clone3 => memory.word(Address(argument)).ok(),
        _ => None,
    }
}

/// A patch replaces one instruction, so no signal frame can lead into the middle of one.
pub fn interrupted_addresses(_stack: &[u8]) -> impl Iterator<Item = Address> {
    std::iter::empty()
}
