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

impl Timing {
    #[inline(always)]
    fn time_of(&self, ticks: Ticks, last: Nanos) -> Nanos {
        Nanos(self.clock.to_nanos(ticks).0.min(self.latest.0).max(last.0))
    }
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
    /// Gives times to the ordinary records at its front, and to a special one that follows them.
    pub fn convert(&mut self, sites: &[SiteFacts], timing: Timing) -> Run {
        let mut run = self.convert_ordinary(sites, timing);
        let at = run.words;
        let Some([header, stamp, _]) = self.header_at(at) else { return run };
        let site = header as u32;
        let length = (header >> 32) as usize;
        let fits = sites.get(site as usize).is_some_and(|facts| facts.fits(length));
        run.end = if !fits && !is_marker(site, length) {
            End::Damaged
        } else if at + length > self.words.len() {
            End::Boundary
        } else if Ticks(stamp) > self.until && !(self.takes_first && at == 0) {
            End::Later
        } else {
            run.last_time = timing.time_of(Ticks(stamp), run.last_time);
            self.words[at + 1] = run.last_time.0;
            End::Special(length)
        };
        run
    }

    /// The start of the record at this word, if it belongs to the batch.
    fn header_at(&self, at: usize) -> Option<[u64; HEADER_WORDS]> {
        self.words[at..].first_chunk().copied().filter(|_| at < self.starts_before)
    }

    /// This is the reader's hot loop.
    #[inline(never)]
    fn convert_ordinary(&mut self, sites: &[SiteFacts], timing: Timing) -> Run {
        let words = &mut *self.words;
        let starts_before = self.starts_before.min(words.len().saturating_sub(HEADER_WORDS - 1));
        let mut until = if self.takes_first { Ticks(u64::MAX) } else { self.until };
        let mut at = 0;
        let mut last_start = 0;
        let mut time = timing.earliest;
        while at < starts_before {
            if let Some(word) = self.coming.get(at) {
                prefetch(word);
            }
            let length = (words[at] >> 32) as usize;
            let ticks = Ticks(words[at + 1]);
            let Some(facts) = sites.get(words[at] as u32 as usize) else { break };
            if !facts.fits(length) || facts.has_stack || at + length > words.len() || ticks > until
            {
                break;
            }
            time = timing.time_of(ticks, time);
            words[at + 1] = time.0;
            until = self.until;
            last_start = at;
            at += length;
        }
        Run { words: at, last_start, last_time: time, end: End::Boundary }
    }
}

fn is_marker(site: u32, length: usize) -> bool {
    site >= FIRST_MARKER && (HEADER_WORDS..=MAX_WORDS).contains(&length)
}
