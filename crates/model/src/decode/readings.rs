//! Finding the result of a read in a record, by its index or by the address that it copied.

use crate::record::{Reading, Status};
use crate::{Plan, Read};

/// Where the reads of one plan are among those of another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReadMap(Box<[Option<usize>]>);

impl ReadMap {
    /// Lets fields made for `wanted` be decoded from records that `written` wrote.
    pub fn new(wanted: &Plan, written: &Plan) -> ReadMap {
        let position = |read| written.reads.iter().position(|other| other == read);
        ReadMap(wanted.reads.iter().map(position).collect())
    }
}

/// The payload of one record, with the plan that wrote it. Making one costs nothing.
#[derive(Clone, Copy, Debug)]
pub struct Readings<'a> {
    reads: &'a [Read],
    payload: &'a [u64],
    map: Option<&'a ReadMap>,
}

impl<'a> Readings<'a> {
    /// `payload` is that of a record which `plan` wrote.
    #[inline]
    pub fn new(plan: &'a Plan, payload: &'a [u64]) -> Readings<'a> {
        Readings { reads: &plan.reads, payload, map: None }
    }

    /// The same readings, indexed as in the `wanted` plan of `map`.
    #[inline]
    #[must_use]
    pub fn mapped(self, map: &'a ReadMap) -> Readings<'a> {
        Readings { map: Some(map), ..self }
    }

    /// `None` if the record does not hold this read.
    pub fn get(&self, index: usize) -> Option<Reading<'a>> {
        self.all().nth(self.position(index)?).map(|(_, reading)| reading)
    }

    /// The value of a `Word` read. `None` if the record does not hold it, or if it faulted.
    #[inline(always)]
    pub fn word(&self, index: usize) -> Option<u64> {
        // Every read takes at least a word, so here each takes exactly one.
        if self.reads.len() == self.payload.len() {
            return self.payload.get(self.position(index)?).copied();
        }
        self.search_word(index)
    }

    fn search_word(&self, index: usize) -> Option<u64> {
        let reading = self.get(index).filter(|reading| reading.status == Status::Whole)?;
        Some(u64::from_le_bytes(reading.bytes.try_into().ok()?))
    }

    /// The longest `Text` read that started at `address`.
    pub(super) fn text_at(&self, address: u64) -> Option<Reading<'a>> {
        self.longest_at(address, |read| matches!(read, Read::Text { .. }))
    }

    /// The longest `Bytes` read that started at `address`.
    pub(super) fn bytes_at(&self, address: u64) -> Option<Reading<'a>> {
        self.longest_at(address, |read| matches!(read, Read::Bytes { .. }))
    }

    pub(super) fn count(&self) -> usize {
        self.reads.len()
    }

    fn longest_at(&self, address: u64, is_kind: fn(&Read) -> bool) -> Option<Reading<'a>> {
        self.all()
            .filter(|(read, reading)| is_kind(read) && reading.address == Some(address))
            .map(|(_, reading)| reading)
            .max_by_key(|reading| (reading.bytes.len(), reading.status == Status::Fault))
    }

    #[inline]
    fn position(&self, index: usize) -> Option<usize> {
        match self.map {
            Some(map) => *map.0.get(index)?,
            None => Some(index),
        }
    }

    fn all(&self) -> impl Iterator<Item = (&'a Read, Reading<'a>)> {
        self.reads.iter().scan(self.payload, |payload, read| {
            let reading;
            (reading, *payload) = Reading::split(read, payload)?;
            Some((read, reading))
        })
    }
}
