//! A sequence of mostly small numbers.
//!
//! Every number takes one byte of the narrow stream. One that does not fit there leaves an escape,
//! and goes to the wide stream: a byte count, then that many bytes of its zigzag form.

use std::hint::select_unpredictable;

use crate::wire::{Malformed, Result};

const ESCAPE: u8 = u8::MAX;
/// Numbers are tried this many at a time, which the compiler turns into vector code.
const GROUP: usize = 16;
/// The most that a wide number takes.
const WIDE_SIZE: usize = 9;

/// Numbers from `-BIAS` to `254 - BIAS` are narrow.
#[derive(Default)]
pub struct ColumnWriter<const BIAS: u64> {
    pub narrow: Vec<u8>,
    pub wide: Vec<u8>,
}

impl<const BIAS: u64> ColumnWriter<BIAS> {
    /// Uses `numbers` as scratch space.
    #[inline(never)]
    pub fn extend(&mut self, numbers: &mut [u64]) {
        let start = self.narrow.len();
        self.narrow.resize(start + numbers.len(), 0);
        let (groups, rest) = self.narrow[start..].as_chunks_mut::<GROUP>();
        let (mut at, mut wide) = (0, 0);
        for bytes in groups {
            let group = &numbers[at..at + GROUP];
            // Adding one carries an escape out of its byte.
            let biased = || group.iter().map(|number| number.wrapping_add(BIAS));
            if biased().fold(0, |bits, it| bits | it | it.wrapping_add(1)) <= ESCAPE.into() {
                bytes.iter_mut().zip(biased()).for_each(|(byte, number)| *byte = number as u8);
            } else {
                wide = Self::sift(bytes, numbers, at, wide);
            }
            at += GROUP;
        }
        wide = Self::sift(rest, numbers, at, wide);
        self.pack(&numbers[..wide]);
    }

    /// Fills `bytes` from the numbers at index `at`, with no branch that depends on one. Moves the
    /// wide ones down to index `wide`, and returns where they end.
    #[inline(always)]
    fn sift(bytes: &mut [u8], numbers: &mut [u64], at: usize, mut wide: usize) -> usize {
        for (byte, at) in bytes.iter_mut().zip(at..) {
            let biased = numbers[at].wrapping_add(BIAS);
            *byte = biased.min(ESCAPE.into()) as u8;
            numbers[wide] = numbers[at];
            wide += usize::from(biased >= ESCAPE.into());
        }
        wide
    }

    fn pack(&mut self, numbers: &[u64]) {
        let mut end = self.wide.len();
        self.wide.resize(end + numbers.len() * WIDE_SIZE, 0);
        for number in numbers {
            let zigzag = (number << 1) ^ (number.cast_signed() >> 63).cast_unsigned();
            let size = (zigzag | 1).ilog2() as u8 / 8 + 1;
            let room = &mut self.wide[end..end + WIDE_SIZE];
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
