//! The raw record that a site writes: a run of 64-bit words.
//!
//! | Word | Content |
//! |---|---|
//! | 0 | site id (bits 0-31), length in words (32-47), context (48-63) |
//! | 1 | time: `CLOCK_MONOTONIC` nanoseconds once the record has left its engine |
//! | 2 | the stack pointer; at an entry and at its exits, the address of the return address |
//! | 3... | each read of the site's plan, in order |
//!
//! | Read | Words |
//! |---|---|
//! | `Word` that cannot fault | the value |
//! | `Word` that can fault | a [`Status`], then the value (zero after a fault) |
//! | `Vector`, `FloatStack`, `Comm` | the bytes |
//! | `Bytes`, `Text`, `Stack`, `Walk` | the address; a byte count (bits 0-31) and a [`Status`] (32-63); the bytes, padded to a word |
//!
//! `Text` leaves out its NUL. Padding has no defined value.

use crate::{Nanos, Plan, Read, SiteId};

/// The words before the payload.
pub const HEADER_WORDS: usize = 3;
/// No record is longer than this. Resolvers keep plans within it: see [`max_words`].
pub const MAX_WORDS: usize = 4096;
/// A task, a softirq, a hard interrupt and an NMI: the low two bits of a record's context.
const CONTEXTS: u16 = 4;
/// In a record's context: bits 2 to 14 are a CPU's number, and tell no lanes apart. Without it they
/// are zero, or in an idle task one more than the CPU's number.
pub const HAS_CPU: u16 = 1 << 15;
/// The most bytes that [`Read::Stack`] stores.
pub const STACK_LIMIT: u32 = 16 * 1024;

/// How a read ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Status {
    /// Everything was read.
    Whole = 0,
    /// There was more than the read's limit.
    Cut = 1,
    /// The memory ended early. Bytes before the fault may be kept.
    Fault = 2,
    /// The address or the length could not be computed.
    NoAddress = 3,
    /// A user stack that is still to be unwound. The address is the stack pointer, and the bytes
    /// are the site's run-time address, the frame pointer, the link register if the processor has
    /// one, and the memory from the stack pointer up.
    RawStack = 4,
}

impl Status {
    fn from_code(code: u64) -> Option<Status> {
        use Status::{Cut, Fault, NoAddress, RawStack, Whole};
        [Whole, Cut, Fault, NoAddress, RawStack].get(usize::try_from(code).ok()?).copied()
    }
}

/// The first word of a record. `context` is zero in a task, and tells interrupt contexts apart.
pub const fn header(site: SiteId, words: usize, context: u16) -> u64 {
    site.0 as u64 | (words as u64) << 32 | (context as u64) << 48
}

/// The words that a read always takes, and the most that it can add to those.
pub fn words_of(read: &Read) -> (usize, usize) {
    match read {
        Read::Word(expr) => (1 + usize::from(expr.can_fault()), 0),
        Read::Vector { size, .. } => (usize::from(*size).div_ceil(8), 0),
        Read::FloatStack(_) | Read::Comm => (2, 0),
        Read::Bytes { limit, .. } | Read::Text { limit, .. } => (2, limit.div_ceil(8) as usize),
        Read::Walk(walk) => (2, walk.max_words()),
        Read::Stack => (2, STACK_LIMIT as usize / 8),
    }
}

/// The length of the longest record that a plan can write.
pub fn max_words(plan: &Plan) -> usize {
    HEADER_WORDS + plan.reads.iter().map(words_of).map(|(fixed, more)| fixed + more).sum::<usize>()
}

/// One record, whose length has been checked.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a>(&'a [u64]);

impl<'a> Record<'a> {
    /// Splits the first record off `words`. `None` if there is no whole one.
    #[inline]
    pub fn split(words: &'a [u64]) -> Option<(Record<'a>, &'a [u64])> {
        let length = (*words.first()? >> 32) as u16 as usize;
        let (record, rest) = words.split_at_checked(length)?;
        (length >= HEADER_WORDS).then_some((Record(record), rest))
    }

    /// The records in `words`, up to the first that is not whole.
    #[inline]
    pub fn all(mut words: &'a [u64]) -> impl Iterator<Item = Record<'a>> {
        std::iter::from_fn(move || {
            let (record, rest) = Record::split(words)?;
            words = rest;
            Some(record)
        })
    }

    /// The site that wrote it.
    #[inline]
    pub fn site(self) -> SiteId {
        SiteId(self.0[0] as u32)
    }

    /// Zero in a task, and otherwise which interrupt context it was written in. Idle tasks, which
    /// share one id, each have contexts of their own.
    #[inline]
    pub fn context(self) -> u16 {
        let field = (self.0[0] >> 48) as u16;
        if field & HAS_CPU == 0 { field } else { field % CONTEXTS }
    }

    /// The CPU that wrote it, if that was the kernel.
    #[inline]
    pub fn cpu(self) -> Option<u16> {
        let field = (self.0[0] >> 48) as u16;
        let number = (field & !HAS_CPU) / CONTEXTS;
        if field & HAS_CPU == 0 { number.checked_sub(1) } else { Some(number) }
    }

    /// When it was written, once it has left its engine.
    #[inline]
    pub fn time(self) -> Nanos {
        Nanos(self.0[1])
    }

    /// The stack pointer, which for a native frame is its key.
    #[inline]
    pub fn stack_pointer(self) -> u64 {
        self.0[2]
    }

    /// What the reads of its plan gave.
    #[inline]
    pub fn payload(self) -> &'a [u64] {
        &self.0[HEADER_WORDS..]
    }

    /// All of it, with the header.
    #[inline]
    pub fn words(self) -> &'a [u64] {
        self.0
    }
}

/// What one read gave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reading<'a> {
    /// How the read ended.
    pub status: Status,
    /// Where the bytes were, for the reads that copy memory.
    pub address: Option<u64>,
    /// What was read, without padding.
    pub bytes: &'a [u8],
}

impl<'a> Reading<'a> {
    /// Splits the result of `read` off a payload. `None` if the payload is malformed.
    #[inline]
    pub fn split(read: &Read, payload: &'a [u64]) -> Option<(Reading<'a>, &'a [u64])> {
        let (fixed, rest) = payload.split_at_checked(words_of(read).0)?;
        let plain = |status, words| Reading { status, address: None, bytes: as_bytes(words) };
        match read {
            Read::Word(_) if fixed.len() == 2 => {
                Some((plain(Status::from_code(fixed[0])?, &fixed[1..]), rest))
            }
            Read::Bytes { .. } | Read::Text { .. } | Read::Stack | Read::Walk(_) => {
                Reading::split_memory(payload)
            }
            _ => Some((plain(Status::Whole, fixed), rest)),
        }
    }

    /// The same, for any read that copies memory.
    #[inline]
    pub fn split_memory(payload: &'a [u64]) -> Option<(Reading<'a>, &'a [u64])> {
        let (&[address, extent], rest) = payload.split_first_chunk()?;
        let length = extent as u32 as usize;
        let (data, rest) = rest.split_at_checked(length.div_ceil(8))?;
        let status = Status::from_code(extent >> 32)?;
        Some((Reading { status, address: Some(address), bytes: &as_bytes(data)[..length] }, rest))
    }
}

/// Appends the result of a read that copies memory.
pub fn push_memory(words: &mut Vec<u64>, address: u64, status: Status, bytes: &[u8]) {
    words.extend([address, bytes.len() as u64 | (status as u64) << 32]);
    push_bytes(words, bytes);
}

/// Appends bytes, padded with zeros to a whole word.
pub fn push_bytes(words: &mut Vec<u64>, bytes: &[u8]) {
    words.extend(bytes.chunks(8).map(|chunk| {
        let mut word = [0; 8];
        word[..chunk.len()].copy_from_slice(chunk);
        u64::from_le_bytes(word)
    }));
}

#[inline]
fn as_bytes(words: &[u64]) -> &[u8] {
    zerocopy::IntoBytes::as_bytes(words)
}
