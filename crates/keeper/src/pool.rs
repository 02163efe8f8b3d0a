//! A pool of thread blocks, as mapped by the keeper and by the front end.

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use callscope_sys::shared::SharedMemory;
use rustix::fs::FallocateFlags;

use crate::layout::{RESERVE, block, header};

pub struct Pool {
    pub(crate) file: File,
    pub(crate) memory: SharedMemory,
    pub(crate) ring_bytes: u64,
}

impl Pool {
    /// The file need only be as long as the slots in use.
    pub fn map(file: File, ring_bytes: u64, slots: u32) -> io::Result<Pool> {
        let memory = SharedMemory::map(&file, Pool::offset_of(ring_bytes, slots) as usize)?;
        Ok(Pool { file, memory, ring_bytes })
    }

    /// Where a slot starts, which is also the size of a pool with that many.
    pub fn offset_of(ring_bytes: u64, slot: u32) -> u64 {
        header::SIZE + u64::from(slot) * (block::RING + ring_bytes + RESERVE)
    }

    pub fn header(&self, offset: u64) -> &AtomicU64 {
        self.memory.word(offset)
    }

    pub fn block(&self, slot: u32) -> Block<'_> {
        Block { pool: self, start: Pool::offset_of(self.ring_bytes, slot) }
    }
}

#[derive(Clone, Copy)]
pub struct Block<'a> {
    pool: &'a Pool,
    start: u64,
}

impl<'a> Block<'a> {
    #[inline]
    pub fn word(self, offset: u64) -> &'a AtomicU64 {
        self.pool.memory.word(self.start + offset)
    }

    #[inline]
    pub fn get(self, offset: u64) -> u64 {
        self.word(offset).load(Acquire)
    }

    #[inline]
    pub fn set(self, offset: u64, value: u64) {
        self.word(offset).store(value, Release);
    }

    pub fn ring_bytes(self) -> u64 {
        self.pool.ring_bytes
    }

    /// The ring from a position to the end of its slack.
    #[inline]
    pub fn ring_at(self, position: u64) -> &'a [AtomicU64] {
        let (ring, size) = (self.start + block::RING, self.pool.ring_bytes);
        let (from, to) = (ring + (position & (size - 1)), ring + size + RESERVE);
        &self.pool.memory.words()[from as usize / 8..to as usize / 8]
    }

    /// Gives the ring up to `position` back to its thread.
    pub fn consume(self, position: u64) {
        self.word(block::TAIL).store(position, SeqCst);
        if self.word(block::WAITING).swap(0, SeqCst) != 0 {
            self.pool.memory.wake(self.start + block::TAIL);
        }
    }

    /// Lets the loader go on.
    pub fn answer(self, request: u64) {
        self.set(block::ANSWER, request);
        self.pool.memory.wake(self.start + block::ANSWER);
    }

    /// The stack pointer of the outermost open trigger, in a trace that has triggers.
    pub fn outermost_trigger(self) -> Option<u64> {
        (self.get(block::OPEN) as u8 != 0).then(|| self.get(block::TRIGGERS + 8))
    }

    pub fn set_comm(self, comm: &str) {
        let mut padded = [0; 16];
        padded.iter_mut().zip(comm.bytes().take(15)).for_each(|(to, from)| *to = from);
        for (offset, bytes) in (block::COMM..).step_by(8).zip(padded.as_chunks().0) {
            self.set(offset, u64::from_le_bytes(*bytes));
        }
    }

    /// Zeroes the slot and frees its pages.
    pub fn clear(self) -> io::Result<()> {
        let (flags, length) = (
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            block::RING + self.ring_bytes(),
        );
        Ok(rustix::fs::fallocate(&self.pool.file, flags, self.start, length + RESERVE)?)
    }
}
