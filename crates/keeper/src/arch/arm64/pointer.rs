//! The way from a thread to its block: a spare word at its thread pointer.
//!
//! A thread that has no thread pointer, as at the start of a program or in Go, is given one that
//! points into its block, just before the word in which that has its own address.

use std::io;
use std::mem::offset_of;

use callscope_arm64::stub::{BLOCK_TAG, BLOCK_WORD};
use callscope_contract::Block;
use callscope_model::Address;
use callscope_sys::memory::Memory;
use callscope_sys::ptrace::Tracee;

use super::THREAD_POINTER;

/// Where [`block_pointer`] is, for messages.
pub const BLOCK_POINTER: &str = "the spare word at its thread pointer";

/// How far into a block the keeper's stand-in for a thread pointer is.
const STAND_IN: u64 = offset_of!(Block, address) as u64 - BLOCK_WORD;
const ADDRESS_MASK: u64 = u64::MAX >> 8;

pub(super) fn thread_pointer(tid: u32) -> io::Result<u64> {
    let mut bytes = [0; 8];
    Tracee(tid).read_set(THREAD_POINTER, &mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}

fn is_block(address: u64, memory: &Memory) -> bool {
    memory.word(Address(address)).is_ok_and(|word| word == Block::MAGIC)
}

/// The word that the program's own thread pointer leads to. `None` if the thread has none.
fn spare_word(tid: u32, memory: &Memory) -> io::Result<Option<Address>> {
    let pointer = thread_pointer(tid)? & ADDRESS_MASK;
    let is_own = pointer != 0 && !is_block(pointer.wrapping_sub(STAND_IN), memory);
    Ok(is_own.then_some(Address(pointer + BLOCK_WORD)))
}

/// What a stopped thread's stubs take for the address of its block.
pub fn block_pointer(tid: u32, memory: &Memory) -> io::Result<Address> {
    let Some(word) = spare_word(tid, memory)? else {
        return Ok(Address(thread_pointer(tid)?.saturating_sub(STAND_IN)));
    };
    // A thread pointer that leads nowhere is put to some other use.
    let value = memory.word(word).unwrap_or(u64::MAX);
    Ok(Address(match value & ADDRESS_MASK {
        _ if value & !ADDRESS_MASK != BLOCK_TAG => value,
        block if is_block(block, memory) => block,
        // An earlier trace left it, in a stack that the C library has used again.
        _ => 0,
    }))
}

/// Sets [`block_pointer`].
pub fn set_block_pointer(tid: u32, memory: &Memory, block: Address) -> io::Result<()> {
    let unless_none =
        |value: u64| if block == Address::ZERO { [0; 8] } else { value.to_le_bytes() };
    match spare_word(tid, memory)? {
        Some(word) => memory.write(word, &unless_none(block.0 | BLOCK_TAG)),
        None => Tracee(tid).write_set(THREAD_POINTER, &unless_none(block.0 + STAND_IN)),
    }
}

/// Whether two threads of one address space have one [`block_pointer`] between them.
pub fn share_block_pointer(one: u32, other: u32, memory: &Memory) -> io::Result<bool> {
    let word = spare_word(one, memory)?;
    Ok(word.is_some() && word == spare_word(other, memory)?)
}
