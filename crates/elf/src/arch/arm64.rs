//! arm64.

use callscope_model::FileAddress;
use object::elf;

use super::{Relocation, Supplement};
use crate::Elf;

pub(super) const SUPPLEMENT: Supplement = Supplement {
    relocation,
    frame_at_entry: (gimli::AArch64::SP, 0),
    vendor: gimli::Vendor::AArch64,
    thread_header: Some(16),
    table_pointer: 0,
    instruction_unit: 4,
    // ldr x16, [x28, 16]
    go_stack_checks: &[&[0x90, 0x0b, 0x40, 0xf9]],
    first_argument,
};

fn relocation(kind: elf::RelocationType) -> Relocation {
    match kind {
        elf::R_AARCH64_ABS64 => Relocation::Absolute(8),
        elf::R_AARCH64_ABS32 => Relocation::Absolute(4),
        elf::R_AARCH64_PREL64 => Relocation::Distance(8),
        elf::R_AARCH64_PREL32 => Relocation::Distance(4),
        elf::R_AARCH64_CALL26 | elf::R_AARCH64_JUMP26 => Relocation::Branch,
        elf::R_AARCH64_GLOB_DAT => Relocation::GlobalData,
        elf::R_AARCH64_JUMP_SLOT => Relocation::JumpSlot,
        elf::R_AARCH64_RELATIVE => Relocation::Relative,
        elf::R_AARCH64_TLS_DTPMOD => Relocation::ThreadBlock,
        elf::R_AARCH64_TLS_TPREL => Relocation::ThreadOffset,
        elf::R_AARCH64_IRELATIVE => Relocation::Resolved,
        _ => Relocation::Other,
    }
}

/// An `adrp x0`, and then a load from the offset table or an `add`. What the `add` gives in glibc
/// is a wrapper, which is a landing pad and a jump.
fn first_argument(elf: &Elf, address: FileAddress) -> Option<FileAddress> {
    const ADRP_X0: u32 = 0x9000_0000;
    const LDR_X0_X0: u32 = 0xf940_0000;
    const ADD_X0_X0: u32 = 0x9100_0000;
    let word = |at| Some(u32::from_le_bytes(*elf.bytes_from(at)?.first_chunk()?));
    let adrp =
        word(address).filter(|it| address.0.is_multiple_of(4) && it & 0x9f00_001f == ADRP_X0)?;
    let pages = ((adrp << 8).cast_signed() >> 13 << 2) | (adrp >> 29 & 3).cast_signed();
    let page = FileAddress(address.0 & !0xfff).offset(i64::from(pages) << 12);
    let next = word(address + 4)?;
    let offset = u64::from(next >> 10 & 0xfff);
    match next & 0xffc0_03ff {
        LDR_X0_X0 => elf.pointer_at(page + 8 * offset),
        ADD_X0_X0 => {
            let jump = word(page + offset + 4).filter(|jump| jump >> 26 == 0b101);
            let distance = jump.map_or(0, |jump| 4 + ((jump << 6).cast_signed() >> 4));
            Some((page + offset).offset(distance.into()))
        }
        _ => None,
    }
}
