//! The state that each traced thread's stubs keep.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// One thread's block. A stub finds it through a pointer that the keeper sets for each thread: GS on
/// x86-64, and a word at the thread pointer on arm64.
///
/// The fields are grouped by who writes them, so that the thread and the reader seldom want the
/// same cache line. BPF programs read the first four.
#[repr(C)]
pub struct Block {
    /// Holds [`Block::MAGIC`].
    pub magic: AtomicU64,
    /// Its low byte counts the open triggers, or is 1 in a trace that has none. The thread is
    /// recorded while that is not zero.
    pub open: AtomicU64,
    /// The ring position of the next record. It also orders kernel records among the thread's own.
    pub cursor: AtomicU64,
    /// Not zero while a stub makes a system call of its own, which is not the program's doing.
    pub in_stub: AtomicU64,
    /// A record may start while the cursor is below this. It spares the stub a look at `consumed`.
    pub limit: AtomicU64,
    /// The block's own address in the target.
    pub address: AtomicU64,
    /// Not zero if a full ring drops records, and does not wait.
    pub drops: AtomicU64,
    /// Not zero while a stub has registers in `saved`. It is taken by an atomic exchange.
    pub claimed: AtomicU64,

    /// The records ever dropped.
    pub lost: AtomicU64,
    /// What `lost` was at the last gap record.
    pub lost_noted: AtomicU64,
    /// The clock at the last read through a pointer, in steps of a few milliseconds.
    pub step: AtomicU64,
    /// Counts the times that `readable` has grown too old to trust.
    pub expiries: AtomicU64,
    /// Part of each key in `readable`. It changes with `expiries`, [`crate::Header::unmaps`] and
    /// the keeper's death.
    pub epoch: AtomicU64,
    /// The thread's name as last seen.
    pub comm: [AtomicU64; 2],
    /// How many counters follow its ring: see [`crate::Hook::Count`].
    pub counters: AtomicU64,

    /// The ring position up to which the reader may read. See [`crate::ring`] for its ordering.
    pub committed: AtomicU64,
    /// How many demands the thread has made. It waits until `answered` is the same.
    pub requested: AtomicU64,
    /// The latest [`Demand`]. It is stored before `requested`.
    pub demand: AtomicU64,
    _rest_of_polled_line: [AtomicU64; 5],

    /// The ring position up to which the reader has read. Its low half is a futex.
    pub consumed: AtomicU64,
    /// Not zero if the thread may be waiting for `consumed` to change.
    pub waiting: AtomicU64,
    /// The last value of `requested` that was dealt with. Its low half is a futex.
    pub answered: AtomicU64,
    _rest_of_readers_line: [AtomicU64; 5],

    /// The stack pointers of the open triggers, from index 1 to the low byte of `open`.
    pub triggers: [AtomicU64; 256],
    /// The program's registers, by their DWARF numbers, while a stub computes in them.
    pub saved: [AtomicU64; 32],
    /// What the stubs' shared routines save. Each has words of its own, as none calls itself.
    pub spilled: [AtomicU64; Block::SPILLED],
    /// The stack pointers at which a hidden exit is awaited, hashed.
    pub awaited: [AtomicU64; Block::AWAITED],
    /// The parts of an expression that wait for the rest.
    pub temporaries: [AtomicU64; Block::TEMPORARIES],
    /// Text that is being compared, or the floating-point registers. Aligned to 64 bytes.
    pub scratch: [AtomicU64; Block::SCRATCH_BYTES / 8],
    /// A copy may write a word beyond what it was asked for.
    _after_scratch: [AtomicU64; 8],
    /// The arguments of open calls, hashed by stack pointer.
    pub kept: [KeptArguments; Block::KEPT],
    /// A direct-mapped cache of the pages that the kernel has said are readable. It also holds the
    /// keys that walks have seen: inverted, which is no page's key, and with the epoch as their bits.
    pub readable: [ReadablePages; Block::READABLE],
    /// The system calls that are being made, hashed by stack pointer. Each has its number in its
    /// low 16 bits, and the stack pointer above them.
    pub syscalls: [AtomicU64; Block::SYSCALLS],
    /// The id of the thread's process, as callscope sees it.
    pub pid: AtomicU64,
    /// The thread's own id.
    pub tid: AtomicU64,
    /// About how many records have read the program's memory, from a sample of them.
    pub reads_timed: AtomicU64,
    /// The ticks from the time of each of those records to its end, from the same sample.
    pub read_ticks: AtomicU64,
}

/// What is known of 64 pages in a row.
#[repr(C)]
pub struct ReadablePages {
    /// Which pages they are, and as of which epoch.
    pub key: AtomicU64,
    /// A bit for each that is known to be readable.
    pub bits: AtomicU64,
}

/// What a call was given, for its return to read.
#[repr(C)]
pub struct KeptArguments {
    /// Tells which call this is.
    pub stack_pointer: AtomicU64,
    /// Its integer arguments.
    pub arguments: [AtomicU64; 7],
}

impl Block {
    /// What marks memory as a block.
    pub const MAGIC: u64 = u64::from_le_bytes(*b"callscop");
    /// The room for a block in a slot, which is where the ring starts.
    pub const BYTES: u64 = 0x10000;
    /// The length of `spilled`.
    pub const SPILLED: usize = 32;
    /// The length of `readable`, a power of two.
    pub const READABLE: usize = 2048;
    /// The length of `awaited`, a power of two.
    pub const AWAITED: usize = 512;
    /// The length of `syscalls`, a power of two.
    pub const SYSCALLS: usize = 64;
    /// The length of `temporaries`.
    pub const TEMPORARIES: usize = 256;
    /// The size of `scratch`.
    pub const SCRATCH_BYTES: usize = 0x1000;
    /// The length of `kept`, a power of two.
    pub const KEPT: usize = 256;

    /// Views the start of some shared memory as a block.
    ///
    /// # Panics
    /// If it is too short.
    #[inline]
    #[allow(unsafe_code)]
    pub fn at(words: &[AtomicU64]) -> &Block {
        assert!(size_of_val(words) >= size_of::<Block>());
        // SAFETY: a block is nothing but atomic words, without padding, and there are enough.
        unsafe { &*words.as_ptr().cast() }
    }

    /// The stack pointers of the open triggers, in a trace that has triggers.
    pub fn open_triggers(&self) -> &[AtomicU64] {
        let count = usize::from(self.open.load(Relaxed) as u8);
        &self.triggers[1..1 + count]
    }

    /// Sets the name that stubs give when they cannot ask the kernel.
    pub fn set_comm(&self, comm: &str) {
        let mut padded = [0; 16];
        let length = comm.len().min(15);
        padded[..length].copy_from_slice(&comm.as_bytes()[..length]);
        for (word, bytes) in self.comm.iter().zip(padded.as_chunks().0) {
            word.store(u64::from_le_bytes(*bytes), Relaxed);
        }
    }
}

const _: () = assert!(size_of::<Block>() as u64 <= Block::BYTES);
const _: () = assert!(std::mem::offset_of!(Block, scratch) % 64 == 0);

/// What a thread waits for callscope to do. The codes are unlikely as the result of a stray write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum Demand {
    /// The loader has changed the set of objects, and the new ones are to be patched.
    Patches = 0x6361_7001,
    /// The process is about to shut callscope out, so memory for its later threads is needed now.
    Memory = 0x6361_7002,
    /// The process is about to be traced by another, and must be left.
    LeaveProcess = 0x6361_7003,
    /// The process is about to trace another, which could be any. All must be left.
    LeaveAll = 0x6361_7004,
}

impl Demand {
    /// `None` for a word that no stub wrote.
    pub fn from_word(word: u64) -> Option<Demand> {
        let all = [Demand::Patches, Demand::Memory, Demand::LeaveProcess, Demand::LeaveAll];
        all.into_iter().find(|demand| *demand as u64 == word)
    }
}
