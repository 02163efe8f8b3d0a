//! Byte offsets in the memory that the target shares with callscope.
//!
//! A pool is a header page and then slots. A slot is one thread's block, its ring, and slack into
//! which the record that reaches the ring's end runs on. The target can write to all of it, so
//! nothing read from it is trusted, and the target's own correctness never rests on it.

use callscope_model::record::MAX_WORDS;

/// The header. Stubs use that of their process's first pool.
pub mod header {
    use callscope_sys::shared::DeadManList;

    /// Has [`DIED`] set once the keeper is gone.
    pub const DEAD_MAN: u64 = DeadManList::WORD;
    pub const DIED: u32 = DeadManList::DIED;
    /// Counts the calls that made memory unreadable, each of which voids the page caches.
    pub const UNMAPS: u64 = 0x40;
    /// Not zero once a seccomp filter may forbid the stubs' system calls.
    pub const SANDBOXED: u64 = 0x80;
    /// Counts the records lost because the program had taken GS for itself.
    pub const FOREIGN: u64 = 0xc0;
    pub const SIZE: u64 = 0x1000;
}

/// A thread's block.
pub mod block {
    pub use callscope_model::block::{HEAD, IN_STUB, MAGIC, MAGIC_WORD, OPEN};

    /// A record may start while the head is below this.
    pub const LIMIT: u64 = 0x20;
    /// The block's own address.
    pub const ADDRESS: u64 = 0x28;
    /// The records ever dropped, and that count as of the last gap record.
    pub const LOST: u64 = 0x30;
    pub const NOTED: u64 = 0x38;
    /// Not zero if a full ring drops records, and does not wait.
    pub const DROPS: u64 = 0x40;
    /// The high bits of the page cache's keys. They change with time and with each unmapping.
    pub const EPOCH: u64 = 0x48;
    /// The thread's name as last seen: 16 bytes.
    pub const COMM: u64 = 0x50;

    // The reader writes these, so they have a cache line of their own.
    /// The bytes ever read from the ring. Its low half is also the futex for a full ring.
    pub const TAIL: u64 = 0x80;
    /// Not zero if the thread may be waiting on the tail.
    pub const WAITING: u64 = 0x88;
    /// The times that the loader has asked for new objects to be patched, and the last request
    /// that was answered. The answer's low half is a futex.
    pub const REQUEST: u64 = 0x90;
    pub const ANSWER: u64 = 0x98;

    /// The stack pointers of the open trigger frames, from index 1 to the low byte of [`OPEN`].
    pub const TRIGGERS: u64 = 0x100;
    /// A direct-mapped cache of the pages recently found readable.
    pub const PAGES: u64 = 0xc00;
    pub const PAGE_ENTRIES: u32 = 128;
    /// The stack pointers at which a hidden exit is awaited, hashed.
    pub const AWAITED: u64 = 0x1000;
    pub const AWAITED_ENTRIES: u32 = 512;
    pub const SCRATCH: u64 = 0x2000;
    pub const SCRATCH_SIZE: usize = 0x1000;
    /// Kept arguments, hashed by stack pointer: that pointer and six registers, in 64 bytes.
    pub const KEPT: u64 = 0x4000;
    pub const KEPT_ENTRIES: u32 = 256;
    pub const RING: u64 = 0x8000;
}

/// The longest record, in bytes.
pub const MAX_RECORD: u64 = MAX_WORDS as u64 * 8;
/// Stubs leave this much of a ring free: a record's worth, and room for the keeper's own.
pub const RESERVE: u64 = MAX_RECORD + 0x1000;

/// The site of a record that marks dropped records. Its third word is [`block::LOST`].
pub const GAP_SITE: u32 = u32::MAX;
/// The site of a record that marks a thread as sent back to sites that it has just passed. Its
/// payload is their ids.
pub const REPEAT_SITE: u32 = u32::MAX - 1;
