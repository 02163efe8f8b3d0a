//! Turns records into differences. This is most of what recording costs.

use callscope_model::record::HEADER_WORDS;
use callscope_model::{Nanos, Record};
use zerocopy::IntoBytes;

use super::{PREDICTED_WORDS, Previous, SLOTS, Slot, Slots, TIME_BIAS, WORD_BIAS, sign_extend};
use crate::column::ColumnWriter;
use crate::section;
use crate::sites::{self, Sites};

/// The most records that are coded at a time. What they are turned into stays in the cache.
const RUN_RECORDS: usize = 256;
/// The most differences that a record makes.
const MAX_DIFFERENCES: usize = 2 + PREDICTED_WORDS;
/// A *usual* record is one with no padding and no more words than this. All of these are
/// coded whether or not it has them, which is quicker than asking: the next record overwrites the
/// rest.
const USUAL_WORDS: usize = HEADER_WORDS + 6;

/// How far a run has come.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub records: usize,
    pub words: usize,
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
        let predicted = &mut slots[site as usize % SLOTS].payload;
        for ((out, last), now) in out[2..].iter_mut().zip(predicted).zip(payload) {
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

    /// Codes records for as long as each is a usual one with the same header as its site's last.
    /// It calls nothing and its arguments are known to be distinct, so its state stays in registers.
    #[inline(never)]
    fn push_usual(&mut self, words: &[u64], slots: &mut [Slot; SLOTS], previous: &mut Previous) {
        let mut at = self.end;
        let mut last = *previous;
        while at.records < RUN_RECORDS
            && let Some(&[header, time_ns, stack_pointer, ref payload @ ..]) =
                words.get(at.words..).and_then(<[u64]>::first_chunk::<USUAL_WORDS>)
            && header == slots[header as u32 as usize % SLOTS].usual_header
            && header != 0
        {
            self.push(&mut at, [header, time_ns, stack_pointer], payload, slots, &mut last);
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
    scrubbed: Vec<u64>,
    times: ColumnWriter<TIME_BIAS>,
    words: ColumnWriter<WORD_BIAS>,
    verbatim: Vec<u8>,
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
            scrubbed: Vec::new(),
            times: ColumnWriter::new(),
            words: ColumnWriter::new(),
            verbatim: Vec::new(),
        }
    }

    /// Adds a run of whole records from the start of `words`.
    pub fn add_run(&mut self, words: &[u64], sites: &Sites) -> Progress {
        self.run.end = Progress::default();
        while self.run.end.records < RUN_RECORDS
            && let Some((record, _)) = Record::split(&words[self.run.end.words..])
        {
            if record.words()[0] != self.slots.of(record.site().0).usual_header
                || words.len() - self.run.end.words < USUAL_WORDS
            {
                self.push_any(record, sites);
            } else {
                self.run.push_usual(words, &mut self.slots.0, &mut self.previous);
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
        let padded = sites.padded(record.site());
        let is_short = record.words().len() <= USUAL_WORDS;
        let slot = slots.of(record.site().0);
        let upper_change = ((header >> 32) as u32).wrapping_sub(slot.upper);
        if upper_change != 0 {
            if slot.upper == 0 {
                self.used.push(record.site().0);
            }
            slot.set_upper((header >> 32) as u32);
        }
        let is_usual = self.fast_paths && is_short && padded.is_none();
        slot.usual_header = if is_usual { header } else { 0 };

        let mut payload = record.payload();
        if let Some(site) = padded {
            sites::scrub(site, record, &mut self.scrubbed);
            payload = &self.scrubbed;
        }
        let (predicted, rest) = payload.split_at(payload.len().min(PREDICTED_WORDS));
        let mut at = run.end;
        let first = at.differences;
        let head = [header, record.time().0, record.stack_pointer()];
        run.push(&mut at, head, predicted, &mut slots.0, previous);
        run.differences[first] = run.differences[first].wrapping_add(u64::from(upper_change) << 32);
        if !rest.is_empty() {
            self.verbatim.extend_from_slice(rest.as_bytes());
            at.differences -= rest.len();
        }
        run.end = at;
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
        section::put_compressed(payload, &self.verbatim);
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
