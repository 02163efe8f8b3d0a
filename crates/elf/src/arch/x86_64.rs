//! x86-64.

use callscope_model::FileAddress;
use object::elf;

use super::{Relocation, Supplement};
use crate::Elf;

pub(super) const SUPPLEMENT: Supplement = Supplement {
    relocation,
    frame_at_entry: (gimli::X86_64::RSP, 8),
    vendor: gimli::Vendor::Default,
    thread_header: None,
    table_pointer: 8,
    instruction_unit: 1,
    // For small, large and huge frames.
    go_stack_checks: &[
        &[0x49, 0x3b, 0x66, 0x10],
        &[0x4c, 0x8d, 0x64, 0x24],
        &[0x4c, 0x8d, 0xa4, 0x24],
        &[0x49, 0x89, 0xe4],
    ],
    first_argument,
};

fn relocation(kind: elf::RelocationType) -> Relocation {
    match kind {
        elf::R_X86_64_RELATIVE => Relocation::Relative,
        elf::R_X86_64_IRELATIVE => Relocation::Resolved,
        elf::R_X86_64_JUMP_SLOT => Relocation::JumpSlot,
        elf::R_X86_64_GLOB_DAT => Relocation::GlobalData,
        elf::R_X86_64_64 => Relocation::Absolute(8),
        elf::R_X86_64_32 | elf::R_X86_64_32S => Relocation::Absolute(4),
        elf::R_X86_64_PC64 => Relocation::Distance(8),
        elf::R_X86_64_PC32 | elf::R_X86_64_PLT32 => Relocation::Distance(4),
        elf::R_X86_64_TPOFF64 => Relocation::ThreadOffset,
        elf::R_X86_64_DTPMOD64 => Relocation::ThreadBlock,
        _ => Relocation::Other,
    }
}

/// A `lea` or a `mov` to `rdi`.
fn first_argument(elf: &Elf, address: FileAddress) -> Option<FileAddress> {
    let operand = |bytes: &[u8]| Some(i64::from(i32::from_le_bytes(*bytes.first_chunk()?)));
    let relative = |bytes| Some(address.offset(7 + operand(bytes)?));
    match elf.bytes_from(address)? {
        [0x48, 0x8d, 0x3d, rest @ ..] => relative(rest),
        [0x48, 0x8b, 0x3d, rest @ ..] => elf.pointer_at(relative(rest)?),
        [0x48, 0xc7, 0xc7, rest @ ..] | [0xbf, rest @ ..] => {
            Some(FileAddress(operand(rest)? as u64))
        }
        _ => None,
    }
}
