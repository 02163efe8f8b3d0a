//! A pool of slots, as mapped by the keeper and by the front end.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;

use callscope_contract::{Block, Geometry, Header, Ring};
use callscope_sys::shared::{self, SharedMemory};
use callscope_sys::{page_size, procfs};
use rustix::fs::FallocateFlags;

/// One pool's file and its mapping.
pub struct Pool {
    pub(crate) file: File,
    pub(crate) memory: SharedMemory,
    pub(crate) geometry: Geometry,
}

impl Pool {
    /// The file need only be as long as the slots in use.
    pub fn map(file: File, geometry: Geometry, slots: u32) -> io::Result<Pool> {
        let memory = SharedMemory::map(&file, geometry.offset_of(slots) as usize)?;
        Ok(Pool { file, memory, geometry })
    }

    /// Whether a process is known not to have it mapped, as after an exec.
    pub fn is_absent_from(&self, pid: u32) -> bool {
        let (Ok(file), Ok(mappings)) = (self.file.metadata(), procfs::mappings(pid)) else {
            return false;
        };
        !mappings.iter().any(|mapping| mapping.inode == file.ino())
    }

    /// What is at its start.
    pub fn header(&self) -> &Header {
        Header::at(self.memory.words())
    }

    /// A slot's block.
    #[inline]
    pub fn block(&self, slot: u32) -> &Block {
        self.geometry.block(self.memory.words(), slot)
    }

    /// A slot's ring. `None` for slot 0.
    #[inline]
    pub fn ring(&self, slot: u32) -> Option<Ring<'_>> {
        self.geometry.ring(self.memory.words(), slot)
    }

    /// A slot's counters.
    pub fn counters(&self, slot: u32) -> &[AtomicU64] {
        self.geometry.counters(self.memory.words(), slot)
    }

    /// Lets a slot's thread go on, if it waits for this request to be dealt with.
    pub fn answer(&self, slot: u32, request: u64) {
        let answered = &self.block(slot).answered;
        answered.store(request, Release);
        shared::wake(answered);
    }

    /// Frees the pages of a slot's ring from the one that a range of positions starts in, up to the
    /// one that it ends in. The records there must have been read, and not yet given back.
    pub fn free_ring_pages(&self, slot: u32, positions: Range<u64>) -> io::Result<()> {
        let ring_bytes = self.geometry.ring_bytes;
        let start = positions.start / page_size() * page_size();
        let length =
            (positions.end / page_size() * page_size()).saturating_sub(start).min(ring_bytes);
        let offset = start % ring_bytes;
        let before_wrap = length.min(ring_bytes - offset);
        let ring = self.geometry.offset_of(slot) + Block::BYTES;
        for (at, length) in [(ring + offset, before_wrap), (ring, length - before_wrap)] {
            if length > 0 {
                self.free(at, length)?;
            }
        }
        Ok(())
    }

    fn free(&self, start: u64, length: u64) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(rustix::fs::fallocate(&self.file, flags, start, length)?)
    }

    /// Zeroes a slot that has a ring, and frees its pages.
    pub fn clear(&self, slot: u32) -> io::Result<()> {
        self.free(self.geometry.offset_of(slot), self.geometry.slot_bytes())
    }
}
