//! Rebuilds records from their differences.

use std::borrow::Cow;
use std::ops::Range;

use callscope_model::record::HEADER_WORDS;
use zerocopy::IntoBytes;

use super::{PREDICTED_WORDS, Previous, SECTIONS, Slots, TIME_BIAS, WORD_BIAS, sign_extend};
use crate::allowance::Allowance;
use crate::column::{self, ColumnReader};
use crate::wire::{Flaw, Malformed, Result};

/// The sections of a block's records, ready to be read.
pub struct Columns<'a> {
    sections: [Cow<'a, [u8]>; SECTIONS],
    wide_times: Vec<u64>,
    wide_words: Vec<u64>,
}

impl<'a> Columns<'a> {
    pub fn new(
        sections: [Cow<'a, [u8]>; SECTIONS],
        allowance: &mut Allowance,
    ) -> Result<Columns<'a>> {
        let [_, wide_times, _, wide_words, _] = &sections;
        // A wide number takes at least two bytes, and becomes eight.
        allowance.spend(4 * (wide_times.len() + wide_words.len()))?;
        let wide_times = column::unpack(wide_times)?;
        let wide_words = column::unpack(wide_words)?;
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
    /// Puts the words of the next `count` records at the start of `room`, and returns where they
    /// end. The buffer grows as needed, but not past `room`.
    pub fn read(
        &mut self,
        count: usize,
        buffer: &mut Vec<u64>,
        room: Range<usize>,
    ) -> Result<usize> {
        // As local copies, these stay in registers.
        let RecordReader { mut previous, mut times, mut words, .. } = *self;
        let mut end = room.start;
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
                slot.set_upper(slot.upper().wrapping_add(upper_change as u32));
            }
            let header = slot.header | u64::from(previous.site);

            let start = end;
            end += usize::from(slot.upper() as u16);
            if buffer.len() < end {
                if end > room.end {
                    return Err(Flaw::TooLarge);
                }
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
        self.previous = previous;
        self.times = times;
        self.words = words;
        Ok(end)
    }
}
