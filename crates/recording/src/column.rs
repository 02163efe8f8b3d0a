//! A sequence of mostly small numbers.
//!
//! Every number takes one byte of the narrow stream. One that does not fit there leaves an escape,
//! and goes to the wide stream: a byte count, then that many bytes of its zigzag form.

use crate::wire::{Malformed, Result};

const ESCAPE: u8 = u8::MAX;
/// The bytes of a vector.
const LANES: usize = 16;
/// Numbers are taken this many at a time, so that one word can say which of them are wide.
const GROUP: usize = 64;
/// The most that a wide number takes.
const WIDE_SIZE: usize = 9;

/// Numbers from `-BIAS` to `254 - BIAS` are narrow.
pub struct ColumnWriter<const BIAS: u64> {
    pub narrow: Vec<u8>,
    pub wide: Vec<u8>,
    /// Scratch space for the wide numbers of a group.
    packed: [u8; GROUP * WIDE_SIZE],
}

impl<const BIAS: u64> ColumnWriter<BIAS> {
    pub fn new() -> Self {
        ColumnWriter { narrow: Vec::new(), wide: Vec::new(), packed: [0; _] }
    }

    #[inline(never)]
    pub fn extend(&mut self, numbers: &[u64]) {
        let (groups, rest) = numbers.as_chunks::<GROUP>();
        groups.iter().for_each(|group| self.add_group(group));
        if !rest.is_empty() {
            let mut padded = [0; GROUP];
            padded[..rest.len()].copy_from_slice(rest);
            self.add_group(&padded);
            self.narrow.truncate(self.narrow.len() - (GROUP - rest.len()));
        }
    }

    #[inline(always)]
    fn add_group(&mut self, numbers: &[u64; GROUP]) {
        let mut bytes = [[0; LANES]; GROUP / LANES];
        let mut escapes = 0u64;
        for (index, (bytes, numbers)) in bytes.iter_mut().zip(numbers.as_chunks().0).enumerate() {
            let (narrow, escaped) = narrow::<BIAS>(numbers);
            escapes |= escaped << (LANES * index);
            *bytes = narrow;
        }
        self.narrow.extend_from_slice(bytes.as_flattened());
        if escapes == 0 {
            return;
        }
        let packed = &mut self.packed;
        let mut end = 0;
        while escapes != 0 {
            let number = numbers[escapes.trailing_zeros() as usize % GROUP];
            let zigzag = (number << 1) ^ (number.cast_signed() >> 63).cast_unsigned();
            let size = (zigzag | 1).ilog2() as u8 / 8 + 1;
            let room = &mut packed[end..end + WIDE_SIZE];
            room[0] = size;
            room[1..].copy_from_slice(&zigzag.to_le_bytes());
            end += 1 + usize::from(size);
            escapes &= escapes - 1;
        }
        self.wide.extend_from_slice(&packed[..end]);
    }

    pub fn clear(&mut self) {
        self.narrow.clear();
        self.wide.clear();
    }
}

/// Each number's byte, and a bit for each byte that is an escape.
#[inline(always)]
fn narrow<const BIAS: u64>(numbers: &[u64; LANES]) -> ([u8; LANES], u64) {
    cfg_select! {
        target_arch = "x86_64" => {
            use safe_arch::{
                add_i64_m128i, add_saturating_u16_m128i, cmp_eq_mask_i8_m128i, move_mask_i8_m128i,
                pack_i16_to_u8_m128i, pack_i32_to_i16_m128i,
            };
            // Packing saturates, so halving the width twice leaves a number that fits as it was,
            // and makes any other either negative or too large for a byte.
            let pair =
                |at: usize| add_i64_m128i([numbers[at], numbers[at + 1]].into(), [BIAS; 2].into());
            let four = |at| pack_i32_to_i16_m128i(pair(at), pair(at + 2));
            let eight = |at| {
                let halves = pack_i32_to_i16_m128i(four(at), four(at + 4));
                add_saturating_u16_m128i(halves, [0xff00u16; 8].into()) & [0xffu16; 8].into()
            };
            let bytes = pack_i16_to_u8_m128i(eight(0), eight(8));
            let is_escape = cmp_eq_mask_i8_m128i(bytes, [ESCAPE; LANES].into());
            (bytes.into(), move_mask_i8_m128i(is_escape) as u64)
        }
        _ => {
            let bytes = numbers.map(|number| number.wrapping_add(BIAS).min(ESCAPE.into()) as u8);
            (bytes, (0..LANES).map(|at| u64::from(bytes[at] == ESCAPE) << at).sum())
        }
    }
}

/// The numbers of a wide stream.
pub fn unpack(mut wide: &[u8]) -> Result<Vec<u64>> {
    let mut numbers = Vec::with_capacity(wide.len() / 3);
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
    Ok(numbers)
}

#[derive(Clone, Copy)]
pub struct ColumnReader<'a, const BIAS: u64> {
    narrow: &'a [u8],
    wide: &'a [u64],
}

impl<'a, const BIAS: u64> ColumnReader<'a, BIAS> {
    /// `wide` is from [`unpack`].
    pub fn new(narrow: &'a [u8], wide: &'a [u64]) -> Self {
        ColumnReader { narrow, wide }
    }

    #[inline(always)]
    pub fn next(&mut self) -> Result<u64> {
        let byte = *self.narrow.split_off_first().ok_or(Malformed)?;
        self.widen(byte)
    }

    /// The bytes of the next `count` numbers, each of which must then be widened in turn.
    #[inline(always)]
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.narrow.split_off(..count).ok_or(Malformed)
    }

    #[inline(always)]
    pub fn widen(&mut self, byte: u8) -> Result<u64> {
        if byte == ESCAPE {
            return self.wide.split_off_first().copied().ok_or(Malformed);
        }
        Ok(u64::from(byte).wrapping_sub(BIAS))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_near_every_power_of_two_come_back_and_only_small_ones_are_narrow() {
        let near =
            |bit: u32| (-130..130).map(move |offset| (1u64 << bit).wrapping_add_signed(offset));
        let numbers: Vec<u64> = (0..64).flat_map(near).flat_map(|it| [it, !it]).collect();
        let mut column = ColumnWriter::<127>::new();
        numbers.chunks(GROUP + 7).for_each(|chunk| column.extend(chunk));
        let wide = unpack(&column.wide).ok().unwrap();
        let mut reader = ColumnReader::<127>::new(&column.narrow, &wide);
        assert_eq!(column.narrow.len(), numbers.len());
        for (number, byte) in numbers.iter().zip(&column.narrow) {
            assert_eq!(reader.next().ok(), Some(*number));
            assert_eq!(*byte != ESCAPE, (-127..=127).contains(&number.cast_signed()));
        }
    }
}
