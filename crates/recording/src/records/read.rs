//! Rebuilds records from their differences.

use std::borrow::Cow;

use callscope_model::record::HEADER_WORDS;
use zerocopy::IntoBytes;

use super::{PREDICTED_WORDS, Previous, SECTIONS, Slots, TIME_BIAS, WORD_BIAS, sign_extend};
use crate::column::{self, ColumnReader};
use crate::wire::{Malformed, Result};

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
    /// Puts the words of the next `count` records at index `start`, and returns where they end.
    pub fn read(&mut self, count: usize, buffer: &mut Vec<u64>, start: usize) -> Result<usize> {
        let (mut previous, mut times, mut words) = (self.previous, self.times, self.words);
        let mut end = start;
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
            if upper_change != 0 {
                slot.set_upper(slot.upper.wrapping_add(upper_change as u32));
            }
            let header = u64::from(slot.upper) << 32 | u64::from(previous.site);

            let start = end;
            end += usize::from(slot.upper as u16);
            if buffer.len() < end {
                buffer.resize(end, 0);
            }
            let (head, payload) =
                buffer[start..end].split_first_chunk_mut::<HEADER_WORDS>().ok_or(Malformed)?;
            *head = [header, previous.time_ns, previous.stack_pointer];
            let changes = words.bytes(payload.len().min(PREDICTED_WORDS))?;
            for ((word, last), change) in payload.iter_mut().zip(&mut slot.payload).zip(changes) {
                *last = last.wrapping_add(words.widen(*change)?);
                *word = *last;
            }
            if payload.len() > PREDICTED_WORDS {
                let rest = payload[PREDICTED_WORDS..].as_mut_bytes();
                rest.copy_from_slice(self.verbatim.split_off(..rest.len()).ok_or(Malformed)?);
            }
        }
        (self.previous, self.times, self.words) = (previous, times, words);
        Ok(end)
    }
}
