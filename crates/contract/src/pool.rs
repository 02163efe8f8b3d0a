//! Where things are in a pool.

use std::sync::atomic::AtomicU64;

use crate::Block;
use crate::ring::{RESERVE, Ring};

/// The start of a pool. Stubs use that of their process's first pool, which its forks share.
#[repr(C)]
pub struct Header {
    /// The kernel's list of words to mark when the keeper dies: a link, and then the word.
    pub dead_man_link: AtomicU64,
    /// Has [`Header::DIED`] set once the keeper is gone.
    pub dead_man: AtomicU64,
    _rest_of_first_line: [AtomicU64; 6],
    /// Counts the calls that may have made any memory unreadable. Each voids all that threads
    /// have in [`Block::readable`].
    pub unmaps: AtomicU64,
    _rest_of_second_line: [AtomicU64; 7],
    /// Not zero once a seccomp filter may forbid the stubs' system calls.
    pub sandboxed: AtomicU64,
    /// Counts the records lost because the program had taken the block's register for itself.
    pub foreign: AtomicU64,
    _rest_of_third_line: [AtomicU64; 6],
    /// As `unmaps`, for calls that touch only one or two regions. A region's number is hashed by
    /// taking its low byte.
    pub region_unmaps: [AtomicU64; 256],
}

impl Header {
    /// The kernel's `FUTEX_OWNER_DIED`.
    pub const DIED: u32 = 0x4000_0000;
    /// A region is an aligned range of two to the power of this many bytes.
    pub const REGION_BITS: u32 = 21;
    /// The room for it in a pool.
    pub const BYTES: u64 = 0x1000;

    /// Views the start of a pool as its header.
    ///
    /// # Panics
    /// If it is too short.
    #[allow(unsafe_code)]
    pub fn at(words: &[AtomicU64]) -> &Header {
        assert!(size_of_val(words) >= size_of::<Header>());
        // SAFETY: a header is nothing but atomic words, without padding, and there are enough.
        unsafe { &*words.as_ptr().cast() }
    }
}

/// The layout of the pools of one trace.
///
/// Slot 0 is a block without a ring. It is shared by the threads that could not be given a slot,
/// and counts their records as lost.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// The size of each ring, a power of two.
    pub ring_bytes: u64,
    /// How many words follow each ring, for stubs to count in. They fill whole pages.
    pub counters: u64,
}

impl Geometry {
    /// The size of a slot that has a ring.
    pub fn slot_bytes(self) -> u64 {
        Geometry::counters_at(self.ring_bytes) + 8 * self.counters
    }

    /// Where the counters start in a slot.
    pub fn counters_at(ring_bytes: u64) -> u64 {
        Block::BYTES + ring_bytes + RESERVE
    }

    /// A slot's counters. Slot 0 has none.
    pub fn counters(self, pool: &[AtomicU64], slot: u32) -> &[AtomicU64] {
        if slot == 0 {
            return &[];
        }
        let start = self.offset_of(slot) + Geometry::counters_at(self.ring_bytes);
        &pool[start as usize / 8..][..self.counters as usize]
    }

    /// Where a slot starts, which is also the size of a pool that has that many.
    #[inline]
    pub fn offset_of(self, slot: u32) -> u64 {
        match slot {
            0 => Header::BYTES,
            _ => Header::BYTES + Block::BYTES + u64::from(slot - 1) * self.slot_bytes(),
        }
    }

    /// A slot's block.
    #[inline]
    pub fn block(self, pool: &[AtomicU64], slot: u32) -> &Block {
        Block::at(&pool[self.offset_of(slot) as usize / 8..])
    }

    /// A slot's ring. `None` for slot 0.
    #[inline]
    pub fn ring(self, pool: &[AtomicU64], slot: u32) -> Option<Ring<'_>> {
        if slot == 0 {
            return None;
        }
        let start = self.offset_of(slot) as usize / 8;
        let words = start..start + Geometry::counters_at(self.ring_bytes) as usize / 8;
        let (block, records) = pool[words].split_at(Block::BYTES as usize / 8);
        Some(Ring::new(Block::at(block), records))
    }
}
