//! Questions about a run of code that need no knowledge of the module around it.

use iced_x86::{Decoder, DecoderOptions};

use crate::instruction::{Instruction, Kind, wide_constant};

/// What an instruction does with an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It calls the address, or what is stored there. `next` is the return address.
    Call { next: u64 },
    /// It jumps to the address, or to what is stored there.
    Jump,
    /// It takes the address, or loads or stores there.
    Other,
    /// It holds a number, which in position-dependent code may be an address.
    Constant,
}

impl Access {
    pub fn is_transfer(self) -> bool {
        matches!(self, Access::Call { .. } | Access::Jump)
    }
}

/// An instruction that names an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Use {
    pub address: u64,
    pub target: u64,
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
fn instructions(code: &[u8], start: u64) -> impl Iterator<Item = iced_x86::Instruction> {
    Decoder::with_ip(64, code, start, DecoderOptions::NONE)
        .into_iter()
        .take_while(|instruction| !instruction.is_invalid())
}

fn is_outside(code: &[u8], start: u64, address: u64) -> bool {
    address != 0 && address.wrapping_sub(start) >= code.len() as u64
}

/// Whether an instruction starts at `address`, decoding `code` from its first byte at `start`.
pub fn is_instruction_boundary(code: &[u8], start: u64, address: u64) -> bool {
    instructions(code, start).map(|it| it.ip()).find(|ip| *ip >= address) == Some(address)
}

/// What `code`, loaded at `start`, names outside itself.
pub fn uses_in(code: &[u8], start: u64) -> impl Iterator<Item = Use> {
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

/// Where `code`, loaded at `start`, calls or jumps directly outside itself. Sorted, without repeats.
pub fn direct_callees(code: &[u8], start: u64) -> Vec<u64> {
    let targets = instructions(code, start).map(|it| it.near_branch_target());
    let mut callees: Vec<u64> = targets.filter(|to| is_outside(code, start, *to)).collect();
    callees.sort_unstable();
    callees.dedup();
    callees
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `mov eax, 7; call 0x2000; je 0x1000; jmp 0x1100`
    const CODE: [u8; 17] =
        [0xb8, 7, 0, 0, 0, 0xe8, 0xf6, 0x0f, 0, 0, 0x74, 0xf4, 0xe9, 0xef, 0, 0, 0];

    #[test]
    fn boundaries_are_where_instructions_start() {
        let starts = (0xfff..0x1020).filter(|at| is_instruction_boundary(&CODE, 0x1000, *at));
        assert_eq!(starts.collect::<Vec<_>>(), [0x1000, 0x1005, 0x100a, 0x100c]);
    }

    #[test]
    fn callees_leave_out_jumps_within_the_code() {
        assert_eq!(direct_callees(&CODE, 0x1000), [0x1100, 0x2000]);
    }
}
