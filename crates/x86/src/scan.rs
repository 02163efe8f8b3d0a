//! Questions about a run of code that need no knowledge of the module around it.

use iced_x86::{Decoder, DecoderOptions, Instruction, OpKind};

/// The instructions of `code`, which is loaded at `start`, up to the first that does not decode.
pub(crate) fn instructions(code: &[u8], start: u64) -> impl Iterator<Item = Instruction> {
    Decoder::with_ip(64, code, start, DecoderOptions::NONE)
        .into_iter()
        .take_while(|instruction| !instruction.is_invalid())
}

/// Whether an instruction starts at `address`, decoding `code` from its first byte at `start`.
pub fn is_instruction_boundary(code: &[u8], start: u64, address: u64) -> bool {
    instructions(code, start).map(|it| it.ip()).find(|ip| *ip >= address) == Some(address)
}

/// Where `code`, loaded at `start`, calls or jumps directly outside itself. Sorted, without repeats.
pub fn direct_callees(code: &[u8], start: u64) -> Vec<u64> {
    let is_outside = |target: &u64| target.wrapping_sub(start) >= code.len() as u64;
    let mut callees: Vec<u64> = instructions(code, start)
        .filter(|instruction| instruction.op0_kind() == OpKind::NearBranch64)
        .map(|instruction| instruction.near_branch64())
        .filter(is_outside)
        .collect();
    callees.sort_unstable();
    callees.dedup();
    callees
}
