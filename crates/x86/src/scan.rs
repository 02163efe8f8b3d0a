//! Questions about a run of code that need no knowledge of the module around it.

use callscope_code::module::{Access, Use};
use callscope_model::FileAddress;
use iced_x86::{Decoder, DecoderOptions, Mnemonic};

use crate::instruction::{Instruction, Kind, wide_constant};

pub(crate) fn use_of(instruction: &Instruction) -> Use {
    let access = match instruction.kind {
        Kind::Call | Kind::IndirectCall => Access::Call { next: instruction.end() },
        Kind::Jump | Kind::Branch | Kind::SlotJump => Access::Jump,
        _ => Access::Other,
    };
    Use { address: instruction.address, target: instruction.target, access }
}

/// The instructions of `code`, which is loaded at `start`, up to the first that does not decode.
fn instructions(code: &[u8], start: FileAddress) -> impl Iterator<Item = iced_x86::Instruction> {
    Decoder::with_ip(64, code, start.0, DecoderOptions::NONE)
        .into_iter()
        .take_while(|instruction| !instruction.is_invalid())
}

fn is_outside(code: &[u8], start: FileAddress, address: FileAddress) -> bool {
    address != FileAddress::ZERO && address - start >= code.len() as u64
}

/// The addresses that `code` calls, or takes relative to `rip`.
pub fn called_or_taken(code: &[u8], start: FileAddress) -> impl Iterator<Item = FileAddress> {
    instructions(code, start).filter_map(|instruction| {
        // Hand-written code calls the next instruction to learn where it is.
        if instruction.is_call_near() && instruction.near_branch64() != instruction.next_ip() {
            Some(FileAddress(instruction.near_branch64()))
        } else if instruction.mnemonic() == Mnemonic::Lea && instruction.is_ip_rel_memory_operand()
        {
            Some(FileAddress(instruction.ip_rel_memory_address()))
        } else {
            None
        }
    })
}

/// What `code`, loaded at `start`, names outside itself.
pub fn uses_in(code: &[u8], start: FileAddress) -> impl Iterator<Item = Use> {
    let uses = instructions(code, start).map(|full| {
        let named = use_of(&Instruction::new(&full, false));
        wide_constant(&full).map_or(named, |target| Use {
            target,
            access: Access::Constant,
            ..named
        })
    });
    uses.filter(move |it| is_outside(code, start, it.target))
}
