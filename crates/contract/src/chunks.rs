//! What stubs note about each part of a ring, so that a flight recorder can pass over old records
//! without reading them.
//!
//! A *chunk* is an aligned part of a ring, and has the records that start in it. The notes are in
//! the slot's counters. Only the reader clears them, so they may be left from an earlier lap.

use std::sync::atomic::AtomicU64;

/// The size of a chunk.
pub const BYTES: u64 = 1 << 15;

/// One chunk's notes.
pub struct Notes<'a> {
    /// None of its records has a higher stack pointer.
    pub highest: &'a AtomicU64,
    /// The position after its last record.
    pub end: &'a AtomicU64,
}

/// The words that each chunk has, in the order of [`Notes`].
pub const WORDS: u64 = 2;

/// How many counters the notes of a ring take.
pub fn counters_for(ring_bytes: u64) -> u64 {
    ring_bytes / BYTES * WORDS
}

/// The notes of the chunk that a position is in.
pub fn notes(counters: &[AtomicU64], ring_bytes: u64, position: u64) -> Notes<'_> {
    let first = (position % ring_bytes / BYTES * WORDS) as usize;
    Notes { highest: &counters[first], end: &counters[first + 1] }
}
