//! What each processor's ELF supplement says.

mod arm64;
mod x86_64;

use callscope_model::{Architecture, FileAddress};
use object::{LittleEndian as LE, elf};

use crate::Elf;

/// What a relocation does, whatever number a processor gives it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Relocation {
    /// Adds the load bias.
    Relative,
    /// Stores what an IFUNC resolver returns.
    Resolved,
    JumpSlot,
    GlobalData,
    /// Stores a symbol's address in this many bytes.
    Absolute(usize),
    /// Stores the distance to a symbol in this many bytes.
    Distance(usize),
    /// Stores that distance, counted in words of 4 bytes, in the low 26 bits of an instruction.
    Branch,
    /// Stores a variable's distance from the thread pointer.
    ThreadOffset,
    /// Stores the index of an object's thread-local block.
    ThreadBlock,
    Other,
}

pub(crate) struct Supplement {
    pub relocation: fn(elf::RelocationType) -> Relocation,
    /// The rule for the frame's address at a function's entry: a register and an offset.
    pub frame_at_entry: (gimli::Register, i64),
    /// Whose extensions the unwind tables use.
    pub vendor: gimli::Vendor,
    /// A program's thread-local block comes after this many bytes at the thread pointer. `None` if
    /// it ends there.
    pub thread_header: Option<u64>,
    /// Where, from the thread pointer, glibc points to its table of the thread's blocks.
    pub table_pointer: i64,
    /// Every instruction's size is a multiple of this.
    pub instruction_unit: u8,
    /// How Go's functions begin if they check for room on their stack.
    pub go_stack_checks: &'static [&'static [u8]],
    /// The constant that the code at an address puts in the first argument, if it does that.
    pub first_argument: fn(&Elf, FileAddress) -> Option<FileAddress>,
}

impl Elf {
    pub(crate) fn abi(&self) -> &'static Supplement {
        match self.architecture() {
            Architecture::Arm64 => &arm64::SUPPLEMENT,
            Architecture::X86_64 => &x86_64::SUPPLEMENT,
        }
    }

    /// Whose extensions its unwind tables use.
    pub fn unwind_vendor(&self) -> gimli::Vendor {
        self.abi().vendor
    }

    pub(crate) fn kind_of(&self, relocation: &elf::Rela64<LE>) -> Relocation {
        (self.abi().relocation)(relocation.r_type(LE, false))
    }
}
