//! The bytes of a value, some of which may not be known.

use std::ops::Range;

use super::Readings;
use crate::Piece;
use crate::record::{MAX_WORDS, Status};

/// Why a value cannot be known.
pub(super) type Why = &'static str;

pub(super) const NOT_RECORDED: Why = "not recorded";
pub(super) const UNREADABLE: Why = "unreadable memory";
pub(super) const TOO_LARGE: Why = "too large to capture";

/// What a read that ended with `status` lacks.
pub(super) fn shortfall(status: Status) -> Why {
    match status {
        Status::Fault | Status::NoAddress => UNREADABLE,
        Status::Cut => TOO_LARGE,
        Status::Whole | Status::RawStack => NOT_RECORDED,
    }
}

/// A value put together from its pieces.
#[derive(Default)]
pub(super) struct Assembled {
    data: Vec<u8>,
    gaps: Vec<(Range<usize>, Why)>,
}

impl Assembled {
    pub(super) fn new(pieces: &[Piece], readings: &Readings<'_>) -> Assembled {
        let mut value = Assembled::default();
        for piece in pieces.iter().take(MAX_WORDS) {
            match piece {
                Piece::Const(bytes) => value.push(bytes, bytes.len(), NOT_RECORDED),
                Piece::Missing { size } => value.push(&[], *size as usize, "not readable here"),
                Piece::Read { read, offset, size } => {
                    let (known, why) = match readings.get(*read) {
                        // A word that faulted holds a zero, which is not its value.
                        Some(word) if word.address.is_none() && word.status != Status::Whole => {
                            (None, UNREADABLE)
                        }
                        Some(reading) => {
                            (reading.bytes.get(*offset as usize..), shortfall(reading.status))
                        }
                        None => (None, NOT_RECORDED),
                    };
                    value.push(known.unwrap_or_default(), *size as usize, why);
                }
            }
        }
        value
    }

    /// Appends `size` bytes, of which those beyond `known` are a gap.
    fn push(&mut self, known: &[u8], size: usize, why: Why) {
        let size = size.min(MAX_WORDS * 8 - self.data.len());
        let end = self.data.len() + size;
        self.data.extend(known.iter().take(size));
        if self.data.len() < end {
            self.gaps.push((self.data.len()..end, why));
            self.data.resize(end, 0);
        }
    }

    pub(super) fn bytes(&self) -> Bytes<'_> {
        Bytes { data: &self.data, gaps: &self.gaps, start: 0, beyond: TOO_LARGE }
    }
}

/// A value's bytes from some offset on.
#[derive(Clone, Copy)]
pub(super) struct Bytes<'a> {
    data: &'a [u8],
    /// In order, and apart.
    gaps: &'a [(Range<usize>, Why)],
    start: usize,
    /// Why there is nothing after `data`.
    beyond: Why,
}

impl<'a> Bytes<'a> {
    pub(super) fn new(data: &'a [u8], beyond: Why) -> Bytes<'a> {
        Bytes { data, gaps: &[], start: 0, beyond }
    }

    #[must_use]
    pub(super) fn skip(self, offset: usize) -> Bytes<'a> {
        Bytes { start: self.start.saturating_add(offset), ..self }
    }

    /// How many bytes are left, known or not.
    pub(super) fn len(&self) -> usize {
        self.data.len().saturating_sub(self.start)
    }

    /// The bytes up to the first that is not known, and why that one is not.
    pub(super) fn known(&self) -> (&'a [u8], Why) {
        let next = self.gaps.partition_point(|(gap, _)| gap.end <= self.start);
        let (end, why) = match self.gaps.get(next) {
            Some((gap, why)) => (gap.start, *why),
            None => (self.data.len(), self.beyond),
        };
        (self.data.get(self.start..end).unwrap_or_default(), why)
    }

    pub(super) fn unsigned(&self, size: u8) -> Result<u128, Why> {
        let (known, why) = self.known();
        let size = usize::from(size.min(16));
        let mut bytes = [0; 16];
        bytes[..size].copy_from_slice(known.get(..size).ok_or(why)?);
        Ok(u128::from_le_bytes(bytes))
    }

    pub(super) fn word(&self, offset: u32) -> Result<u64, Why> {
        self.skip(offset as usize).unsigned(8).map(|word| word as u64)
    }
}
