//! Reads one thread's ring. The target can write anything there, so each record is copied out and
//! then checked against its site.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use callscope_keeper::Block;
use callscope_keeper::layout::{GAP_SITE, MAX_RECORD, REPEAT_SITE, block};
use callscope_model::record::{self, HEADER_WORDS, MAX_WORDS};
use callscope_model::{Consumer, Inbox, Item, Nanos, Read, Site, SiteId, Thread};
use callscope_sys::clock::TickClock;
use callscope_sys::shared::copy_out;
use safe_arch::prefetch_t0;

/// Copied at a time, unless one record is longer: few enough to stay in the processor's first
/// cache while they are passed on.
const BATCH_WORDS: usize = 1280;
/// The length of a typical record, by which the loss in a damaged stretch is reckoned.
const TYPICAL_BYTES: u64 = 40;

/// What the reader needs to know of a site. The default matches no record.
#[derive(Clone, Copy, Default)]
pub struct SiteFacts {
    min_words: u16,
    /// How many lengths its records can have, from `min_words` up.
    lengths: u16,
    conditional: bool,
    /// Its records hold a stack that is still to be unwound.
    pub has_stack: bool,
}

impl SiteFacts {
    pub fn of(site: &Site) -> SiteFacts {
        let plan = &site.capture.plan;
        let fixed: usize = plan.reads.iter().map(|read| record::words_of(read).0).sum();
        SiteFacts {
            min_words: (HEADER_WORDS + fixed) as u16,
            lengths: (record::max_words(plan).min(MAX_WORDS) + 1)
                .saturating_sub(HEADER_WORDS + fixed) as u16,
            conditional: plan.condition.is_some(),
            has_stack: plan.reads.contains(&Read::Stack),
        }
    }

    #[inline]
    fn fits(self, length: usize) -> bool {
        length.wrapping_sub(self.min_words.into()) < self.lengths.into()
    }
}

/// What the rings of one pass share.
pub struct Pass<'a> {
    pub sites: &'a [SiteFacts],
    pub clock: TickClock,
    /// A time after every record that is to be read.
    pub now_ns: u64,
    pub buffer: &'a mut [u64; MAX_WORDS],
    pub inbox: &'a mut Inbox,
    pub out: &'a mut dyn Consumer,
}

/// Rewrites a record that has a raw stack.
pub type Unwind<'a> = &'a dyn Fn(&[u64]) -> Vec<u64>;

pub struct Ring {
    pub thread: Thread,
    /// The bytes read, and the head as last noted.
    tail: u64,
    head: u64,
    /// The block's count of losses, as far as it has been reported.
    lost: u64,
    last_ns: u64,
    /// The site and stack pointer of the last record.
    last: (u32, u64),
}

/// Why a run of ordinary records ended.
enum Break {
    /// At the end of what was copied, or where a kernel record belongs.
    Boundary,
    /// At a record later than was asked for.
    Later,
    /// At a record of this many words, which cannot just be passed on.
    Special(usize),
    Damaged,
}

impl Ring {
    pub fn new(thread: Thread) -> Ring {
        Ring { thread, tail: 0, head: 0, lost: 0, last_ns: 0, last: (0, 0) }
    }

    /// Notes how far the ring has been written. Returns the bytes that are then to be read.
    pub fn mark(&mut self, own: Block<'_>) -> u64 {
        self.head = own.get(block::HEAD);
        self.unread()
    }

    pub fn unread(&self) -> u64 {
        self.head.wrapping_sub(self.tail)
    }

    /// When the next record was made, in ticks.
    pub fn next_ticks(&self, own: Block<'_>) -> Option<u64> {
        (self.unread() > 0).then(|| own.ring_at(self.tail)[1].load(Relaxed))
    }

    /// Passes on the records up to the mark, each kernel record in its place among them. With
    /// `until`, stops before the first record after the next that is later than that many ticks.
    pub fn drain(
        &mut self,
        own: Block<'_>,
        pass: &mut Pass<'_>,
        until: Option<u64>,
        unwind: Unwind<'_>,
    ) -> io::Result<()> {
        let (start, mut batch) = (self.tail, if until.is_some() { 64 } else { BATCH_WORDS });
        loop {
            self.pass_kernel_records(self.tail, pass)?;
            if self.unread() == 0 {
                return Ok(());
            }
            if self.unread() > own.ring_bytes() + MAX_RECORD || !self.head.is_multiple_of(8) {
                return self.skip_damage(own, pass);
            }
            let source = own.ring_at(self.tail);
            let first_words = (source[0].load(Relaxed) >> 32) as u16 as usize;
            let source = &source[..source.len().min(self.unread() as usize / 8)];
            let count = source.len().min(batch.max(first_words.min(MAX_WORDS)));
            copy_out(source, &mut pass.buffer[..count]);
            batch = BATCH_WORDS.min(2 * batch);

            // A record that starts past the ring's end is at its start instead.
            let to_end = own.ring_bytes() - (self.tail & (own.ring_bytes() - 1));
            let to_kernel = pass
                .inbox
                .next_position(self.thread)
                .map_or(u64::MAX, |at| at.saturating_sub(self.tail));
            let starts_before = count.min(to_end.min(to_kernel).div_ceil(8) as usize);
            let (ordinary, why) = self.convert(
                pass,
                count,
                &source[count..],
                starts_before,
                until.unwrap_or(u64::MAX),
                self.tail == start,
            );
            if ordinary > 0 {
                pass.out.accept(Item::Records {
                    thread: self.thread,
                    words: &pass.buffer[..ordinary],
                })?;
            }
            self.tail += 8 * ordinary as u64;
            match why {
                Break::Boundary if ordinary > 0 => {}
                Break::Boundary | Break::Damaged => return self.skip_damage(own, pass),
                Break::Later => break,
                Break::Special(words) => {
                    let record = pass.buffer[ordinary..ordinary + words].to_vec();
                    self.pass_special(&record, pass, unwind)?;
                    self.tail += 8 * words as u64;
                }
            }
            own.consume(self.tail);
        }
        own.consume(self.tail);
        Ok(())
    }

    /// Reports what is left of a thread that has ended.
    pub fn close(&mut self, own: Block<'_>, time_ns: u64, pass: &mut Pass<'_>) -> io::Result<()> {
        self.pass_kernel_records(u64::MAX, pass)?;
        self.report_losses(own.get(block::LOST), time_ns, pass)
    }

    /// Checks the records at the front of the buffer and turns their ticks into nanoseconds.
    /// Returns how many words are ordinary records. The first is never too late if `eager`.
    /// Meanwhile the words `coming` next are fetched from the cache of the thread that wrote them.
    #[inline(never)]
    fn convert(
        &mut self,
        pass: &mut Pass<'_>,
        count: usize,
        coming: &[AtomicU64],
        starts_before: usize,
        until: u64,
        eager: bool,
    ) -> (usize, Break) {
        let (words, clock, now_ns) = (&mut pass.buffer[..count], pass.clock, pass.now_ns);
        let starts_before = starts_before.min(count.saturating_sub(HEADER_WORDS - 1));
        let (sites, mut at, mut last_at, mut last_ns) = (pass.sites, 0, 0, self.last_ns);
        let why = loop {
            if at >= starts_before {
                break Break::Boundary;
            }
            coming.get(at).inspect(|word| prefetch_t0(*word));
            let (header, time) = (words[at], &mut words[at + 1]);
            let (site, length) = (header as u32, (header >> 32) as usize);
            let facts = sites.get(site as usize).filter(|facts| facts.fits(length));
            let is_ordinary = facts.is_some_and(|facts| !facts.has_stack);
            let is_marker = || site >= REPEAT_SITE && (HEADER_WORDS..=MAX_WORDS).contains(&length);
            if facts.is_none() && !is_marker() {
                break Break::Damaged;
            } else if at + length > count {
                break Break::Boundary;
            } else if *time > until && !(eager && at == 0) {
                break Break::Later;
            }
            last_ns = clock.to_ns(*time).min(now_ns).max(last_ns);
            *time = last_ns;
            if !is_ordinary {
                break Break::Special(length);
            }
            (last_at, at) = (at, at + length);
        };
        self.last_ns = last_ns;
        if at > 0 {
            self.last = (words[last_at] as u32, words[last_at + 2]);
        }
        (at, why)
    }

    fn pass_special(
        &mut self,
        record: &[u64],
        pass: &mut Pass<'_>,
        unwind: Unwind<'_>,
    ) -> io::Result<()> {
        let (thread, stack_pointer) = (self.thread, record[2]);
        match record[0] as u32 {
            GAP_SITE => self.report_losses(record[2], record[1], pass),
            REPEAT_SITE => record[HEADER_WORDS..].iter().try_for_each(|site| {
                // A site with a condition may have written nothing, and then will not again.
                let has_fired = |facts: &SiteFacts| {
                    !facts.conditional || self.last == (*site as u32, stack_pointer)
                };
                match pass
                    .sites
                    .get(*site as usize)
                    .filter(|facts| facts.min_words > 0 && has_fired(facts))
                {
                    Some(_) => pass.out.accept(Item::Repeat {
                        thread,
                        site: SiteId(*site as u32),
                        stack_pointer,
                    }),
                    None => Ok(()),
                }
            }),
            site => {
                self.last = (site, stack_pointer);
                pass.out.accept(Item::Records { thread, words: &unwind(record) })
            }
        }
    }

    fn pass_kernel_records(&mut self, position: u64, pass: &mut Pass<'_>) -> io::Result<()> {
        let mut words = Vec::new();
        pass.inbox.take(self.thread, position, &mut words);
        if words.is_empty() {
            Ok(())
        } else {
            pass.out.accept(Item::Records { thread: self.thread, words: &words })
        }
    }

    fn report_losses(&mut self, total: u64, time_ns: u64, pass: &mut Pass<'_>) -> io::Result<()> {
        /// No thread drops this many records, so a larger count has been scribbled on.
        const CREDIBLE: u64 = 1 << 48;
        match total.wrapping_sub(std::mem::replace(&mut self.lost, total)) {
            0 => Ok(()),
            count => pass.out.accept(Item::Lost {
                thread: self.thread,
                time: Nanos(time_ns),
                count: if count < CREDIBLE { count } else { 1 },
            }),
        }
    }

    /// Records cannot be told apart after a bad one, so all up to the mark are given up.
    fn skip_damage(&mut self, own: Block<'_>, pass: &mut Pass<'_>) -> io::Result<()> {
        let count = self.unread().min(own.ring_bytes()).div_ceil(TYPICAL_BYTES);
        self.tail = self.head;
        own.consume(self.tail);
        pass.out.accept(Item::Lost { thread: self.thread, time: Nanos(self.last_ns), count })
    }
}
