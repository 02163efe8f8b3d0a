//! Records, stored as their differences from what the earlier ones in the block predict.
//!
//! The coding needs no definitions, so any run of whole records comes back as it went in. Times
//! have a column of their own: they are noise, and without them the rest repeats as the program's
//! loops do, which LZ4 finds quickly.

use std::borrow::Cow;

use callscope_model::record::HEADER_WORDS;
use zerocopy::IntoBytes;

use crate::column::{self, ColumnReader, ColumnWriter, Cursor};
use crate::section;
use crate::wire::{Malformed, Result};

/// The sections that records take in a payload.
pub const SECTIONS: usize = 5;
/// The most records in one [`Run`].
pub const RUN_RECORDS: usize = column::STAGE / (2 + PREDICTED_WORDS);

/// Words past these are most likely text, and are stored as they are.
const PREDICTED_WORDS: usize = 14;
/// Sites share a slot if their ids are equal modulo this, which costs only space.
const SLOTS: usize = 4096;
/// Time runs forwards, and other words move either way.
const TIME_BIAS: u64 = 0;
const WORD_BIAS: u64 = 127;

/// What the last record of a site held.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Slot {
    /// The site of the record that followed it.
    successor: u32,
    /// The upper half of its header: its length and context.
    upper: u32,
    payload: [u64; PREDICTED_WORDS],
}

#[derive(Clone, Copy, Default)]
struct Previous {
    site: u32,
    time_ns: u64,
    stack_pointer: u64,
}

struct Slots(Box<[Slot; SLOTS]>);

impl Slots {
    fn new() -> Slots {
        let slots = vec![Slot::default(); SLOTS].try_into();
        Slots(slots.unwrap_or_else(|_| unreachable!("the lengths are equal")))
    }

    #[inline(always)]
    fn of(&mut self, site: u32) -> &mut Slot {
        &mut self.0[site as usize % SLOTS]
    }
}

/// Keeps a small negative difference small.
fn sign_extend(number: u32) -> u64 {
    i64::from(number.cast_signed()).cast_unsigned()
}

pub struct RecordWriter {
    slots: Slots,
    previous: Previous,
    times: ColumnWriter<TIME_BIAS>,
    words: ColumnWriter<WORD_BIAS>,
    verbatim: Vec<u8>,
}

/// Adds up to [`RUN_RECORDS`] records to a [`RecordWriter`].
pub struct Run<'a> {
    writer: &'a mut RecordWriter,
    previous: Previous,
    times: Cursor,
    words: Cursor,
}

impl RecordWriter {
    pub fn new() -> RecordWriter {
        RecordWriter {
            slots: Slots::new(),
            previous: Previous::default(),
            times: ColumnWriter::new(),
            words: ColumnWriter::new(),
            verbatim: Vec::new(),
        }
    }

    #[inline(always)]
    pub fn run(&mut self) -> Run<'_> {
        let previous = self.previous;
        Run { writer: self, previous, times: Cursor::default(), words: Cursor::default() }
    }

    pub fn last_time_ns(&self) -> u64 {
        self.previous.time_ns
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
        self.slots.0.fill(Slot::default());
        self.previous = Previous::default();
    }
}

impl Run<'_> {
    /// `record` is the words of one whole record.
    #[inline(always)]
    pub fn push(&mut self, record: &[u64]) {
        let Some((&[header, time_ns, stack_pointer], payload)) = record.split_first_chunk() else {
            return;
        };
        let RecordWriter { slots, times, words, verbatim, .. } = &mut *self.writer;
        let (site, upper) = (header as u32, (header >> 32) as u32);
        let now = Previous { site, time_ns, stack_pointer };
        let previous = std::mem::replace(&mut self.previous, now);

        let expected = std::mem::replace(&mut slots.of(previous.site).successor, site);
        let slot = slots.of(site);
        let upper_change = upper.wrapping_sub(std::mem::replace(&mut slot.upper, upper));
        let site_change = sign_extend(site.wrapping_sub(expected));
        words.push(&mut self.words, site_change.wrapping_add(u64::from(upper_change) << 32));
        times.push(&mut self.times, time_ns.wrapping_sub(previous.time_ns));
        words.push(&mut self.words, stack_pointer.wrapping_sub(previous.stack_pointer));
        for (&word, last) in payload.iter().zip(&mut slot.payload) {
            words.push(&mut self.words, word.wrapping_sub(std::mem::replace(last, word)));
        }
        if payload.len() > PREDICTED_WORDS {
            verbatim.extend_from_slice(payload[PREDICTED_WORDS..].as_bytes());
        }
    }

    #[inline(always)]
    pub fn commit(self) {
        self.writer.previous = self.previous;
        self.writer.times.commit(self.times);
        self.writer.words.commit(self.words);
    }
}

/// The sections of a block's records, ready to be read.
pub struct Columns<'a> {
    sections: [Cow<'a, [u8]>; SECTIONS],
    wide_times: Vec<u64>,
    wide_words: Vec<u64>,
}

impl<'a> Columns<'a> {
    pub fn new(sections: [Cow<'a, [u8]>; SECTIONS]) -> Result<Columns<'a>> {
        let [_, wide_times, _, wide_words, _] = &sections;
        let (wide_times, wide_words) = (column::unpack(wide_times)?, column::unpack(wide_words)?);
        Ok(Columns { sections, wide_times, wide_words })
    }

    pub fn reader(&self) -> RecordReader<'_> {
        let [times, _, words, _, verbatim] = &self.sections;
        RecordReader {
            slots: Slots::new(),
            previous: Previous::default(),
            times: ColumnReader::new(times, &self.wide_times),
            words: ColumnReader::new(words, &self.wide_words),
            verbatim,
        }
    }
}

pub struct RecordReader<'a> {
    slots: Slots,
    previous: Previous,
    times: ColumnReader<'a, TIME_BIAS>,
    words: ColumnReader<'a, WORD_BIAS>,
    verbatim: &'a [u8],
}

impl RecordReader<'_> {
    /// The words of the next `count` records, which are put at the start of `buffer`.
    pub fn read<'b>(&mut self, count: usize, buffer: &'b mut Vec<u64>) -> Result<&'b [u64]> {
        let (mut previous, mut times, mut words) = (self.previous, self.times, self.words);
        let mut end = 0;
        for _ in 0..count {
            let change = words.next()?;
            let successor = &mut self.slots.of(previous.site).successor;
            *successor = successor.wrapping_add(change as u32);
            previous = Previous {
                site: *successor,
                time_ns: previous.time_ns.wrapping_add(times.next()?),
                stack_pointer: previous.stack_pointer.wrapping_add(words.next()?),
            };
            let slot = self.slots.of(previous.site);
            let upper_change = change.wrapping_sub(sign_extend(change as u32)) >> 32;
            slot.upper = slot.upper.wrapping_add(upper_change as u32);
            let header = u64::from(slot.upper) << 32 | u64::from(previous.site);

            let start = end;
            end += usize::from(slot.upper as u16);
            if buffer.len() < end {
                buffer.resize(end, 0);
            }
            let (head, payload) =
                buffer[start..end].split_first_chunk_mut::<HEADER_WORDS>().ok_or(Malformed)?;
            *head = [header, previous.time_ns, previous.stack_pointer];
            for (word, last) in payload.iter_mut().zip(&mut slot.payload) {
                *last = last.wrapping_add(words.next()?);
                *word = *last;
            }
            if payload.len() > PREDICTED_WORDS {
                let rest = payload[PREDICTED_WORDS..].as_mut_bytes();
                rest.copy_from_slice(self.verbatim.split_off(..rest.len()).ok_or(Malformed)?);
            }
        }
        (self.previous, self.times, self.words) = (previous, times, words);
        Ok(&buffer[..end])
    }
}
