//! A sequence of mostly small numbers, written and read without a branch that depends on them.
//!
//! Every number takes one byte of the narrow stream. One that does not fit there leaves an escape,
//! and goes to the wide stream: a byte count, then that many bytes of its zigzag form.

use std::hint::select_unpredictable;

use crate::wire::{Malformed, Result};

const ESCAPE: u8 = u8::MAX;
/// How many numbers may be pushed between commits. A power of two, so that no index needs a check.
pub const STAGE: usize = 1 << 13;

/// Numbers from `-BIAS` to `254 - BIAS` are narrow.
pub struct ColumnWriter<const BIAS: u64> {
    pub narrow: Vec<u8>,
    pub wide: Vec<u8>,
    stage: Box<Stage>,
}

struct Stage {
    narrow: [u8; STAGE],
    wide: [u64; STAGE],
}

/// How much of the stage is filled. Kept apart from the column so that it can stay in registers.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    narrow: usize,
    wide: usize,
}

impl<const BIAS: u64> ColumnWriter<BIAS> {
    pub fn new() -> Self {
        let stage = Box::new(Stage { narrow: [0; STAGE], wide: [0; STAGE] });
        ColumnWriter { narrow: Vec::new(), wide: Vec::new(), stage }
    }

    #[inline(always)]
    pub fn push(&mut self, at: &mut Cursor, number: u64) {
        let biased = number.wrapping_add(BIAS);
        self.stage.narrow[at.narrow % STAGE] = biased.min(ESCAPE.into()) as u8;
        self.stage.wide[at.wide % STAGE] = number;
        at.narrow += 1;
        at.wide += usize::from(biased >= ESCAPE.into());
    }

    pub fn commit(&mut self, at: Cursor) {
        self.narrow.extend_from_slice(&self.stage.narrow[..at.narrow]);
        let mut end = self.wide.len();
        self.wide.resize(end + at.wide * 9, 0);
        for number in &self.stage.wide[..at.wide] {
            let zigzag = (number << 1) ^ (number.cast_signed() >> 63).cast_unsigned();
            let size = (zigzag | 1).ilog2() as u8 / 8 + 1;
            let room = &mut self.wide[end..end + 9];
            room[0] = size;
            room[1..].copy_from_slice(&zigzag.to_le_bytes());
            end += 1 + usize::from(size);
        }
        self.wide.truncate(end);
    }

    pub fn clear(&mut self) {
        self.narrow.clear();
        self.wide.clear();
    }
}

/// The numbers of a wide stream, and one more for [`ColumnReader`] to read ahead into.
pub fn unpack(mut wide: &[u8]) -> Result<Vec<u64>> {
    let mut numbers = Vec::with_capacity(wide.len() / 3 + 1);
    while let Some((&size, rest)) = wide.split_first() {
        if !(1..=8).contains(&size) {
            return Err(Malformed);
        }
        wide = rest.get(usize::from(size)..).ok_or(Malformed)?;
        let padded = || std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0));
        let word = u64::from_le_bytes(rest.first_chunk().copied().unwrap_or_else(padded));
        let zigzag = word & (u64::MAX >> (64 - 8 * size));
        numbers.push((zigzag >> 1) ^ (zigzag & 1).wrapping_neg());
    }
    numbers.push(0);
    Ok(numbers)
}

#[derive(Clone, Copy)]
pub struct ColumnReader<'a, const BIAS: u64> {
    narrow: &'a [u8],
    wide: &'a [u64],
    next_wide: usize,
}

impl<'a, const BIAS: u64> ColumnReader<'a, BIAS> {
    /// `wide` is from [`unpack`].
    pub fn new(narrow: &'a [u8], wide: &'a [u64]) -> Self {
        ColumnReader { narrow, wide, next_wide: 0 }
    }

    #[inline(always)]
    pub fn next(&mut self) -> Result<u64> {
        let byte = *self.narrow.split_off_first().ok_or(Malformed)?;
        let wide = *self.wide.get(self.next_wide).ok_or(Malformed)?;
        self.next_wide += usize::from(byte == ESCAPE);
        Ok(select_unpredictable(byte == ESCAPE, wide, u64::from(byte).wrapping_sub(BIAS)))
    }
}
