//! x86-64.

use std::ops::Range;

use callscope_contract::Absolutes;
use callscope_mapped::MappedObject;
pub use callscope_x86::stub::{Stubs, call_cost};

/// How far the jump in a patch can go.
pub const JUMP_REACH: u64 = 1 << 31;
/// Where the addresses that a program is given end.
pub const USER_END: u64 = 1 << 47;
/// Left below the main stack, for it to grow into.
pub const STACK_ROOM: u64 = 1 << 30;
/// Fills the gap between the stubs and the thunks: `int3`.
pub const FILLER: u8 = 0xcc;

/// What an arena must be within that reach of: all of the object, since a copy may name its data.
pub fn reached(object: &MappedObject) -> Range<u64> {
    object.range()
}

/// Where an arena holds addresses, given the offsets of those in its thunks.
pub fn absolutes(stubs: &Stubs, in_thunks: impl Iterator<Item = usize>) -> Option<Absolutes> {
    let mut all = stubs.absolutes.clone();
    all.in_object.extend(in_thunks);
    Some(all)
}
