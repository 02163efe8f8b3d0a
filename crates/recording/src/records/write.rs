//! Turns records into differences. This is most of what recording costs.

use callscope_model::record::HEADER_WORDS;
use callscope_model::{Nanos, Record, SiteId};
use zerocopy::IntoBytes;

use super::{
    PREDICTED_WORDS, Previous, SLOTS, Slot, Slots, TIME_BIAS, WORD_BIAS, Way, sign_extend,
};
use crate::column::ColumnWriter;
use crate::section;
use crate::sites::{Counts, Sites};

/// The most records that are coded at a time. What they are turned into stays in the cache.
const RUN_RECORDS: usize = 512;
/// The most differences that a record makes.
const MAX_DIFFERENCES: usize = 2 + PREDICTED_WORDS;
/// The most words of a record that is coded in [`Way::Short`], and in [`Way::Long`]. All of these are
/// coded whether or not it has them, which is quicker than asking: the next record overwrites the
/// rest.
const SHORT_WORDS: usize = HEADER_WORDS + 6;
const LONG_WORDS: usize = HEADER_WORDS + PREDICTED_WORDS;

/// How far a run has come.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub records: usize,
    pub words: usize,
    pub counts: Counts,
    differences: usize,
}

/// The records that were coded last.
pub struct Run {
    pub end: Progress,
    /// Of each record: the index of its first word, and its stack pointer.
    pub starts: [usize; RUN_RECORDS],
    pub stack_pointers: [u64; RUN_RECORDS],
    times: [u64; RUN_RECORDS],
    differences: [u64; RUN_RECORDS * MAX_DIFFERENCES],
}

impl Run {
    /// Codes a record but for any change in its header's upper half, and its unpredicted words.
    #[inline(always)]
    fn push(
        &mut self,
        at: &mut Progress,
        [header, time_ns, stack_pointer]: [u64; HEADER_WORDS],
        payload: &[u64],
        slots: &mut [Slot; SLOTS],
        previous: &mut Previous,
    ) {
        let change = |last: &mut u64, now: u64| now.wrapping_sub(std::mem::replace(last, now));
        let site = header as u32;
        let length = usize::from((header >> 32) as u16);
        let successor = &mut slots[previous.site as usize % SLOTS].successor;
        let out = &mut self.differences[at.differences..at.differences + MAX_DIFFERENCES];
        out[0] = sign_extend(site.wrapping_sub(std::mem::replace(successor, site)));
        out[1] = change(&mut previous.stack_pointer, stack_pointer);
        let slot = &mut slots[site as usize % SLOTS];
        at.counts.add(slot.weight);
        for ((out, last), now) in out[2..].iter_mut().zip(&mut slot.payload).zip(payload) {
            *out = change(last, *now);
        }
        self.times[at.records] = change(&mut previous.time_ns, time_ns);
        self.stack_pointers[at.records] = stack_pointer;
        self.starts[at.records] = at.words;
        previous.site = site;
        at.records += 1;
        at.words += length;
        at.differences += length - 1;
    }

    /// Takes padding out of a predicted word of the record whose differences start at `first`.
    #[inline(always)]
    fn remove_padding(&mut self, first: usize, slot: &mut Slot, index: usize, padding: u64) {
        let difference = &mut self.differences[first + 2 + index];
        *difference = difference.wrapping_sub(padding);
        slot.payload[index] -= padding;
    }

    /// Codes *usual* records: those with the same header as their site's last, and a way of their
    /// own. It calls nothing and its arguments are known to be distinct, so its state stays in
    /// registers.
    #[inline(never)]
    fn push_usual(
        &mut self,
        words: &[u64],
        sites: &Sites,
        slots: &mut [Slot; SLOTS],
        previous: &mut Previous,
    ) {
        let mut at = self.end;
        let mut last = *previous;
        while at.records < RUN_RECORDS
            && let Some(&[header, time_ns, stack_pointer, ref payload @ ..]) =
                words.get(at.words..).and_then(<[u64]>::first_chunk::<SHORT_WORDS>)
        {
            let head = [header, time_ns, stack_pointer];
            let site = SiteId(header as u32);
            let index = site.0 as usize % SLOTS;
            if header != slots[index].header {
                break;
            }
            if slots[index].way == Way::Short {
                self.push(&mut at, head, payload, slots, &mut last);
            } else if slots[index].way == Way::Long
                && let Some([_, _, _, payload @ ..]) = words[at.words..].first_chunk::<LONG_WORDS>()
            {
                let first = at.differences;
                self.push(&mut at, head, payload, slots, &mut last);
                let own = &payload[..at.differences - first - 2];
                sites.find_padding(site, own, |word, padding| {
                    self.remove_padding(first, &mut slots[index], word, padding);
                });
            } else {
                break;
            }
        }
        self.end = at;
        *previous = last;
    }
}

pub struct RecordWriter {
    /// Off, no record counts as a usual one.
    pub fast_paths: bool,
    slots: Slots,
    /// The sites whose slots have to be cleared for the next block. Few, if the block is small.
    used: Vec<u32>,
    previous: Previous,
    run: Box<Run>,
    times: ColumnWriter<TIME_BIAS>,
    words: ColumnWriter<WORD_BIAS>,
    verbatim: Vec<u64>,
}

impl RecordWriter {
    pub fn new() -> RecordWriter {
        RecordWriter {
            fast_paths: true,
            slots: Slots::new(),
            used: Vec::new(),
            previous: Previous::default(),
            run: Box::new(Run {
                end: Progress::default(),
                starts: [0; _],
                stack_pointers: [0; _],
                times: [0; _],
                differences: [0; _],
            }),
            times: ColumnWriter::new(),
            words: ColumnWriter::new(),
            verbatim: Vec::new(),
        }
    }

    /// Adds a run of whole records from the start of `words`.
    pub fn add_run(&mut self, words: &[u64], sites: &Sites) -> Progress {
        self.run.end = Progress::default();
        loop {
            self.run.push_usual(words, sites, &mut self.slots.0, &mut self.previous);
            match Record::split(&words[self.run.end.words..]) {
                Some((record, _)) if self.run.end.records < RUN_RECORDS => {
                    self.push_any(record, sites);
                }
                _ => break,
            }
        }
        let end = self.run.end;
        self.times.extend(&self.run.times[..end.records]);
        self.words.extend(&self.run.differences[..end.differences]);
        end
    }

    #[inline(always)]
    fn push_any(&mut self, record: Record<'_>, sites: &Sites) {
        let RecordWriter { slots, previous, run, .. } = self;
        let header = record.words()[0];
        let site = record.site();
        let slot = slots.of(site.0);
        let upper_change = ((header >> 32) as u32).wrapping_sub(slot.upper());
        if upper_change != 0 {
            if slot.upper() == 0 {
                self.used.push(site.0);
            }
            slot.set_upper((header >> 32) as u32);
        }
        slot.header = header;
        slot.weight = sites.weight(site);
        slot.way = match record.words().len() {
            _ if !self.fast_paths => Way::General,
            ..=SHORT_WORDS if !sites.has_padding(site) => Way::Short,
            ..=LONG_WORDS => Way::Long,
            _ => Way::General,
        };

        let payload = record.payload();
        let (predicted, rest) = payload.split_at(payload.len().min(PREDICTED_WORDS));
        let mut at = run.end;
        let first = at.differences;
        let head = [header, record.time().0, record.stack_pointer()];
        run.push(&mut at, head, predicted, &mut slots.0, previous);
        run.differences[first] = run.differences[first].wrapping_add(u64::from(upper_change) << 32);
        at.differences -= rest.len();
        run.end = at;
        let rest_start = self.verbatim.len();
        self.verbatim.extend_from_slice(rest);
        sites.find_padding(site, payload, |word, padding| {
            match word.checked_sub(PREDICTED_WORDS) {
                Some(index) => self.verbatim[rest_start + index] -= padding,
                None => run.remove_padding(first, slots.of(site.0), word, padding),
            }
        });
    }

    pub fn last_run(&self) -> &Run {
        &self.run
    }

    pub fn last_time(&self) -> Nanos {
        Nanos(self.previous.time_ns)
    }

    /// Appends the sections, and starts afresh.
    pub fn take(&mut self, payload: &mut Vec<u8>) {
        section::put_plain(payload, &self.times.narrow);
        section::put_plain(payload, &self.times.wide);
        section::put_compressed(payload, &self.words.narrow);
        section::put_compressed(payload, &self.words.wide);
        section::put_compressed(payload, self.verbatim.as_bytes());
        self.times.clear();
        self.words.clear();
        self.verbatim.clear();
        // A block's first record follows that of site 0.
        for site in self.used.drain(..).chain([0]) {
            *self.slots.of(site) = Slot::default();
        }
        self.previous = Previous::default();
    }
}
