//! Reads one thread's ring. The target can write anything there, so each record is copied out and
//! then checked against its site.

mod batch;
mod skim;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use callscope_contract::ring::{
    FORK_SITE, GAP_SITE, MAX_RECORD, REPEAT_SITE, SIGNAL_SITE, SPAWN_SITE,
};
use callscope_contract::{Inbox, Ring};
use callscope_model::record::{HEADER_WORDS, MAX_WORDS};
use callscope_model::{Consumer, Item, Milestone, Nanos, Signal, SiteId, Thread, Ticks};
use callscope_sys::clock::TickClock;
use callscope_sys::shared::{self, copy_out};

pub use batch::SiteFacts;
use batch::{Batch, End, Run, Timing};

/// Copied at a time, unless one record is longer: few enough to stay in the processor's first
/// cache while they are passed on.
const BATCH_WORDS: usize = 2048;
/// The first batch when reading up to some time, which may be just a record away.
const FIRST_BATCH_WORDS: usize = 64;
/// Room is given back in pieces this large. Waking a writer takes as long as reading a few batches.
const GIVEN_AT_ONCE: u64 = 512 << 10;
/// The length of a typical record, by which the loss in a damaged stretch is reckoned.
const TYPICAL_BYTES: u64 = 40;
/// No thread drops this many records, so a larger count has been scribbled on.
const CREDIBLE_LOSS: u64 = 1 << 48;

/// What the rings of one pass share.
pub struct Pass<'a> {
    /// By site id.
    pub sites: &'a [SiteFacts],
    pub clock: TickClock,
    /// A time after every record that is to be read.
    pub now: Nanos,
    pub buffer: &'a mut [u64; MAX_WORDS],
    pub inbox: &'a mut Inbox,
    pub out: &'a mut dyn Consumer,
}

/// Rewrites a record that has a raw stack.
pub type Unwind<'a> = &'a dyn Fn(&[u64]) -> Vec<u64>;

pub struct RingReader {
    pub thread: Thread,
    /// The position of the next record.
    position: u64,
    /// The committed position, as last noted.
    mark: u64,
    /// The block's count of losses, as far as it has been reported.
    lost: u64,
    last_time: Nanos,
    /// The site and stack pointer of the last record.
    last: (SiteId, u64),
    /// What it reads is not given back to the writer as it goes.
    pub only_looks: bool,
}

impl RingReader {
    pub fn new(thread: Thread) -> RingReader {
        let last = (SiteId(0), 0);
        RingReader {
            thread,
            position: 0,
            mark: 0,
            lost: 0,
            last_time: Nanos(0),
            last,
            only_looks: false,
        }
    }

    /// Notes how far the ring has been written.
    pub fn mark(&mut self, ring: Ring<'_>) {
        self.mark = ring.committed();
    }

    /// That of the next record.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The bytes up to the mark.
    pub fn unread(&self) -> u64 {
        self.mark.wrapping_sub(self.position)
    }

    /// When the next record was made.
    pub fn next_ticks(&self, ring: Ring<'_>) -> Option<Ticks> {
        (self.unread() > 0).then(|| Ticks(ring.at(self.position)[1].load(Relaxed)))
    }

    /// Passes on the records up to the mark, each kernel record in its place among them. With
    /// `until`, stops before the first record after the next that is later than that.
    pub fn drain(
        &mut self,
        ring: Ring<'_>,
        pass: &mut Pass<'_>,
        until: Option<Ticks>,
        unwind: Unwind<'_>,
    ) -> io::Result<()> {
        let start = self.position;
        let mut batch_words = if until.is_some() { FIRST_BATCH_WORDS } else { BATCH_WORDS };
        let mut given_back = start;
        loop {
            self.pass_kernel_records(self.position, pass)?;
            if self.unread() == 0 {
                if self.position != given_back {
                    self.give_back(ring);
                }
                return Ok(());
            }
            if self.unread() > ring.bytes() + MAX_RECORD || !self.mark.is_multiple_of(8) {
                return self.skip_damage(ring, pass);
            }
            let run = self.take_run(ring, pass, batch_words, until, self.position == start);
            batch_words = BATCH_WORDS.min(2 * batch_words);
            self.pass_ordinary(&run, pass)?;
            match run.end {
                End::Boundary if run.words > 0 => {}
                End::Boundary | End::Damaged => return self.skip_damage(ring, pass),
                End::Later => {
                    self.give_back(ring);
                    return Ok(());
                }
                End::Special(words) => {
                    let record = pass.buffer[run.words..run.words + words].to_vec();
                    self.pass_special(&record, pass, unwind)?;
                }
            }
            if self.position.wrapping_sub(given_back) >= GIVEN_AT_ONCE.min(ring.bytes() / 4) {
                self.give_back(ring);
                given_back = self.position;
            }
        }
    }

    /// Reports what is left of a thread that has ended, which may have had no ring.
    pub fn close(
        &mut self,
        ring: Option<Ring<'_>>,
        time: Nanos,
        pass: &mut Pass<'_>,
    ) -> io::Result<()> {
        self.pass_kernel_records(u64::MAX, pass)?;
        match ring {
            Some(ring) => self.report_losses(ring.block.lost.load(Relaxed), time, pass),
            None => Ok(()),
        }
    }

    /// Copies about this many words to the pass's buffer, and converts the records there.
    fn take_run(
        &self,
        ring: Ring<'_>,
        pass: &mut Pass<'_>,
        wanted: usize,
        until: Option<Ticks>,
        takes_first: bool,
    ) -> Run {
        let source = ring.at(self.position);
        let first_length = usize::from((source[0].load(Relaxed) >> 32) as u16).min(MAX_WORDS);
        let source = &source[..source.len().min(self.unread() as usize / 8)];
        let count = source.len().min(wanted.max(first_length));
        copy_out(source, &mut pass.buffer[..count]);

        // A record that would start past the ring's end is at its start instead.
        let mut room = ring.bytes() - (self.position & (ring.bytes() - 1));
        if let Some(kernel_record) = pass.inbox.next_position(self.thread) {
            room = room.min(kernel_record.saturating_sub(self.position));
        }
        let mut batch = Batch {
            words: &mut pass.buffer[..count],
            starts_before: room.div_ceil(8) as usize,
            until: until.unwrap_or(Ticks(u64::MAX)),
            takes_first,
            coming: &source[count..],
        };
        let timing = Timing { clock: pass.clock, earliest: self.last_time, latest: pass.now };
        batch.convert(pass.sites, timing)
    }

    fn pass_ordinary(&mut self, run: &Run, pass: &mut Pass<'_>) -> io::Result<()> {
        self.last_time = run.last_time;
        if run.words == 0 {
            return Ok(());
        }
        let words = &pass.buffer[..run.words];
        self.last = (SiteId(words[run.last_start] as u32), words[run.last_start + 2]);
        self.position = self.position.wrapping_add(size_of_val(words) as u64);
        pass.out.accept(Item::Records { thread: self.thread, words })
    }

    fn pass_special(
        &mut self,
        record: &[u64],
        pass: &mut Pass<'_>,
        unwind: Unwind<'_>,
    ) -> io::Result<()> {
        self.position = self.position.wrapping_add(size_of_val(record) as u64);
        let mut report = |milestone| {
            pass.out.accept(Item::Milestone {
                thread: self.thread,
                time: Nanos(record[1]),
                milestone,
            })
        };
        match record[0] as u32 {
            FORK_SITE => report(Milestone::Fork { child: record[2] as u32 }),
            SPAWN_SITE => report(Milestone::Spawn { child: record[2] as u32 }),
            SIGNAL_SITE => report(Milestone::Signal(Signal(record[2] as u8))),
            GAP_SITE => self.report_losses(record[2], Nanos(record[1]), pass),
            REPEAT_SITE => self.report_repeats(&record[HEADER_WORDS..], record[2], pass),
            site => {
                self.last = (SiteId(site), record[2]);
                pass.out.accept(Item::Records { thread: self.thread, words: &unwind(record) })
            }
        }
    }

    fn report_repeats(
        &self,
        sites: &[u64],
        stack_pointer: u64,
        pass: &mut Pass<'_>,
    ) -> io::Result<()> {
        for site in sites {
            let facts = pass.sites.get(*site as usize).copied().unwrap_or_default();
            let site = SiteId(*site as u32);
            // A site with a condition may have written nothing, and then will not again.
            let has_fired = !facts.is_conditional || self.last == (site, stack_pointer);
            if facts.is_known() && has_fired {
                pass.out.accept(Item::Repeat { thread: self.thread, site, stack_pointer })?;
            }
        }
        Ok(())
    }

    fn pass_kernel_records(&self, position: u64, pass: &mut Pass<'_>) -> io::Result<()> {
        let mut words = Vec::new();
        pass.inbox.take(self.thread, position, &mut words);
        if words.is_empty() {
            return Ok(());
        }
        pass.out.accept(Item::Records { thread: self.thread, words: &words })
    }

    fn report_losses(&mut self, total: u64, time: Nanos, pass: &mut Pass<'_>) -> io::Result<()> {
        let count = total.wrapping_sub(self.lost);
        self.lost = total;
        if count == 0 {
            return Ok(());
        }
        let count = if count < CREDIBLE_LOSS { count } else { 1 };
        pass.out.accept(Item::Lost { thread: self.thread, time, count })
    }

    /// Records cannot be told apart after a bad one, so all up to the mark are given up.
    fn skip_damage(&mut self, ring: Ring<'_>, pass: &mut Pass<'_>) -> io::Result<()> {
        let count = self.unread().min(ring.bytes()).div_ceil(TYPICAL_BYTES);
        self.position = self.mark;
        self.give_back(ring);
        pass.out.accept(Item::Lost { thread: self.thread, time: self.last_time, count })
    }

    /// Lets the writer have the room of all that has been read.
    pub fn give_back(&self, ring: Ring<'_>) {
        if !self.only_looks && ring.consume(self.position) {
            shared::wake(&ring.block.consumed);
        }
    }
}
