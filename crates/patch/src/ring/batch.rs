//! Checks records that have been copied out of a ring, and gives them their times.

use std::sync::atomic::AtomicU64;

use callscope_contract::ring::FIRST_MARKER;
use callscope_model::record::{self, HEADER_WORDS, MAX_WORDS};
use callscope_model::{Nanos, Read, Role, Site, Ticks};
use callscope_sys::clock::TickClock;
use callscope_sys::shared::prefetch;

/// What the reader needs to know of a site. The default matches no record.
#[derive(Clone, Copy, Default)]
pub struct SiteFacts {
    min_words: u16,
    /// How many lengths its records can have, from `min_words` up.
    lengths: u16,
    pub is_conditional: bool,
    /// Its records hold a stack that is still to be unwound.
    pub has_stack: bool,
    pub is_return: bool,
}

impl SiteFacts {
    pub fn of(site: &Site) -> SiteFacts {
        let plan = &site.capture.plan;
        let fixed: usize = plan.reads.iter().map(|read| record::words_of(read).0).sum();
        let shortest = HEADER_WORDS + fixed;
        let longest = record::max_words(plan).min(MAX_WORDS);
        SiteFacts {
            min_words: shortest as u16,
            lengths: (longest + 1).saturating_sub(shortest) as u16,
            is_conditional: plan.condition.is_some(),
            is_return: site.role == Role::Return,
            has_stack: plan.reads.contains(&Read::Stack),
        }
    }

    /// Whether it is a site that writes records.
    pub fn is_known(self) -> bool {
        self.min_words > 0
    }

    #[inline]
    fn fits(self, length: usize) -> bool {
        length.wrapping_sub(self.min_words.into()) < self.lengths.into()
    }
}

/// Words that start with a record.
pub struct Batch<'a> {
    pub words: &'a mut [u64],
    /// Only records that start before this word belong to the batch.
    pub starts_before: usize,
    /// Nor do those that are later than this.
    pub until: Ticks,
    /// The first record belongs however late it is.
    pub takes_first: bool,
    /// What follows in the ring. It is fetched from the writer's cache as the batch is checked.
    pub coming: &'a [AtomicU64],
}

/// Turns ticks into times that are neither in the future nor before the thread's last.
#[derive(Clone, Copy)]
pub struct Timing {
    pub clock: TickClock,
    pub earliest: Nanos,
    pub latest: Nanos,
}

/// The ordinary records at the front of a batch, which can be passed on as they are.
pub struct Run {
    pub words: usize,
    /// Where the last of them starts.
    pub last_start: usize,
    /// The last time that was given, which may be a special record's.
    pub last_time: Nanos,
    pub end: End,
}

/// Why a run ends.
pub enum End {
    /// The batch has no more whole records.
    Boundary,
    /// The next record is later than was asked for.
    Later,
    /// The next record, of this many words, is a marker or holds a stack. It has its time.
    Special(usize),
    Damaged,
}

impl Batch<'_> {
    /// This is the reader's hot loop.
    #[inline(never)]
    pub fn convert(&mut self, sites: &[SiteFacts], timing: Timing) -> Run {
        let words = &mut *self.words;
        let starts_before = self.starts_before.min(words.len().saturating_sub(HEADER_WORDS - 1));
        let mut at = 0;
        let mut last_start = 0;
        let mut time = timing.earliest;
        let end = loop {
            if at >= starts_before {
                break End::Boundary;
            }
            if let Some(word) = self.coming.get(at) {
                prefetch(word);
            }
            let site = words[at] as u32;
            let length = (words[at] >> 32) as usize;
            let ticks = Ticks(words[at + 1]);
            let is_ordinary = match sites.get(site as usize) {
                Some(facts) if facts.fits(length) => !facts.has_stack,
                _ if is_marker(site, length) => false,
                _ => break End::Damaged,
            };
            if at + length > words.len() {
                break End::Boundary;
            }
            if ticks > self.until && !(self.takes_first && at == 0) {
                break End::Later;
            }
            time = Nanos(timing.clock.to_nanos(ticks).0.min(timing.latest.0).max(time.0));
            words[at + 1] = time.0;
            if !is_ordinary {
                break End::Special(length);
            }
            last_start = at;
            at += length;
        };
        Run { words: at, last_start, last_time: time, end }
    }
}

fn is_marker(site: u32, length: usize) -> bool {
    site >= FIRST_MARKER && (HEADER_WORDS..=MAX_WORDS).contains(&length)
}
