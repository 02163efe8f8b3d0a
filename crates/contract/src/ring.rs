//! One thread's records, on their way to one reader.
//!
//! A *position* counts the bytes ever written. A record starts at its position modulo the ring's
//! size, and is never split: one that reaches the end runs on into [`RESERVE`] more bytes.
//!
//! # Memory ordering
//!
//! The writer writes a record at [`Block::cursor`], moves the cursor past it, and then stores the
//! cursor in [`Block::committed`] with *release* ordering. The reader loads that with *acquire*
//! ordering before it reads the record.
//!
//! The reader stores [`Block::consumed`] with *release* ordering once it has copied records out.
//! The writer loads that with *acquire* ordering before it writes over them.
//!
//! A writer that finds the ring full commits, sets [`Block::waiting`], and sleeps on `consumed` as
//! a futex. The reader stores `consumed` before it looks at `waiting`. Both sides need a full
//! barrier between their two steps, which for the writer is the futex call.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use callscope_model::record::MAX_WORDS;

use crate::Block;

/// The longest record, in bytes.
pub const MAX_RECORD: u64 = MAX_WORDS as u64 * 8;
/// Stubs leave this much of a ring free: a record's worth, and room for the keeper's own.
pub const RESERVE: u64 = MAX_RECORD + 0x1000;

/// The site of a record that marks dropped records. Its third word is [`Block::lost`].
pub const GAP_SITE: u32 = u32::MAX;
/// The site of a record that marks a thread as sent back to sites that it has just passed. Its
/// payload is their ids.
pub const REPEAT_SITE: u32 = u32::MAX - 1;
/// The sites of the records that the keeper writes when a thread starts a process, starts a thread
/// or is given a signal. Their third word is the child's id, or the signal's number.
pub const FORK_SITE: u32 = u32::MAX - 2;
/// See [`FORK_SITE`].
pub const SPAWN_SITE: u32 = u32::MAX - 3;
/// See [`FORK_SITE`].
pub const SIGNAL_SITE: u32 = u32::MAX - 4;
/// Ids from here up are those of markers, and not of sites.
pub const FIRST_MARKER: u32 = SIGNAL_SITE;

/// A view of one thread's ring.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    /// The block that holds its positions.
    pub block: &'a Block,
    words: &'a [AtomicU64],
}

impl<'a> Ring<'a> {
    /// `words` holds a power of two of bytes, and then [`RESERVE`] more.
    pub(crate) fn new(block: &'a Block, words: &'a [AtomicU64]) -> Ring<'a> {
        Ring { block, words }
    }

    /// Its size, without the reserve.
    #[inline]
    pub fn bytes(self) -> u64 {
        size_of_val(self.words) as u64 - RESERVE
    }

    /// The words from a position to the end of the reserve.
    #[inline]
    pub fn at(self, position: u64) -> &'a [AtomicU64] {
        &self.words[(position & (self.bytes() - 1)) as usize / 8..]
    }

    /// The position up to which records are whole.
    #[inline]
    pub fn committed(self) -> u64 {
        self.block.committed.load(Acquire)
    }

    /// Gives the ring up to `position` back to the writer. Returns whether the caller must wake
    /// the futex in [`Block::consumed`].
    #[must_use]
    pub fn consume(self, position: u64) -> bool {
        self.block.consumed.store(position, SeqCst);
        self.block.waiting.swap(0, SeqCst) != 0
    }

    /// Writes a record for a thread that is stopped outside its stubs. Returns whether it fitted.
    #[must_use]
    pub fn append(self, record: &[u64]) -> bool {
        let start = self.block.cursor.load(Relaxed);
        let end = start.wrapping_add(size_of_val(record) as u64);
        if end.wrapping_sub(self.block.consumed.load(Acquire)) > self.bytes() {
            return false;
        }
        for (to, word) in self.at(start).iter().zip(record) {
            to.store(*word, Relaxed);
        }
        self.block.cursor.store(end, Relaxed);
        self.block.committed.store(end, Release);
        true
    }
}
