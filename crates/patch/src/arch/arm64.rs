//! arm64.

use std::ops::Range;

pub use callscope_arm64::stub::{Stubs, call_cost};
use callscope_contract::Absolutes;
use callscope_mapped::MappedObject;

/// How far the branch in a patch can go.
pub const JUMP_REACH: u64 = 1 << 27;
/// Where the addresses that a program is given end, on a kernel that gives it the most.
pub const USER_END: u64 = 1 << 48;
/// Left below the main stack, for it to grow into. The libraries may have no other room in reach.
pub const STACK_ROOM: u64 = 1 << 26;
/// Fills the gap between the stubs and the thunks: `udf`.
pub const FILLER: u8 = 0;

/// What an arena must be within that reach of: the object up to the end of its code. A copy reaches
/// much further for data.
pub fn reached(object: &MappedObject) -> Range<u64> {
    let code_end = object.elf.code_ranges().iter().map(|code| code.end.0).max();
    let whole = object.range();
    whole.start..code_end.map_or(whole.end, |end| end.wrapping_add(object.bias))
}

/// An address is spread over several instructions, so each process gets an arena of its own.
pub fn absolutes(_: &Stubs, _: impl Iterator<Item = usize>) -> Option<Absolutes> {
    None
}
