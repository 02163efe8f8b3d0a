//! Questions about a run of code that need no knowledge of the module around it.

use callscope_model::FileAddress;
use iced_x86::{Decoder, DecoderOptions, Mnemonic};

use crate::instruction::{Instruction, Kind, wide_constant};

/// What an instruction does with an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It calls the address, or what is stored there.
    Call {
        /// The return address.
        next: FileAddress,
    },
    /// It jumps to the address, or to what is stored there.
    Jump,
    /// It takes the address, or loads or stores there.
    Other,
    /// It holds a number, which in position-dependent code may be an address.
    Constant,
}

impl Access {
    /// Whether control goes there.
    pub fn is_transfer(self) -> bool {
        matches!(self, Access::Call { .. } | Access::Jump)
    }
}

/// An instruction that names an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Use {
    /// The instruction.
    pub address: FileAddress,
    /// The address that it names.
    pub target: FileAddress,
    /// What it does with that.
    pub access: Access,
}

impl Use {
    pub(crate) fn of(instruction: &Instruction) -> Use {
        let access = match instruction.kind {
            Kind::Call | Kind::IndirectCall => Access::Call { next: instruction.end() },
            Kind::Jump | Kind::Branch | Kind::SlotJump => Access::Jump,
            _ => Access::Other,
        };
        Use { address: instruction.address, target: instruction.target, access }
    }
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

/// Where each instruction of `code` starts. Empty unless all of it decodes.
pub fn instruction_starts(code: &[u8], start: FileAddress) -> Vec<FileAddress> {
    let mut starts = Vec::new();
    let mut end = start;
    for instruction in instructions(code, start) {
        starts.push(end);
        end = FileAddress(instruction.next_ip());
    }
    if end - start == code.len() as u64 { starts } else { Vec::new() }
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
        let named = Use::of(&Instruction::new(&full, false));
        wide_constant(&full).map_or(named, |target| Use {
            target,
            access: Access::Constant,
            ..named
        })
    });
    uses.filter(move |it| is_outside(code, start, it.target))
}
