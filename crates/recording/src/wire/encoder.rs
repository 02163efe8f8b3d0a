//! Writes values, in the newest version.

use rustc_hash::FxHashMap;

use super::Wire;

#[derive(Default)]
pub struct Encoder {
    pub bytes: Vec<u8>,
    /// Each shared value, with its length in front.
    pub pool: Vec<u8>,
    /// The number of each value in the pool, by its bytes.
    numbers: FxHashMap<Box<[u8]>, usize>,
}

impl Encoder {
    pub fn size(&self) -> usize {
        self.bytes.len() + self.pool.len()
    }

    /// Writes a value with its length in front, so that a reader can step over it.
    pub fn put_sized(&mut self, value: &impl Wire) {
        let start = self.bytes.len();
        value.put(self);
        let end = self.bytes.len();
        (end - start).put(self);
        let length_bytes = self.bytes.len() - end;
        self.bytes[start..].rotate_right(length_bytes);
    }

    /// Writes a field that was added to its type, unless it has the value that its absence means.
    pub fn put_added_field<T: Wire + Default + PartialEq>(&mut self, tag: u8, value: &T) {
        if *value != T::default() {
            tag.put(self);
            self.put_sized(value);
        }
    }

    /// Follows the last field of a struct or a variant.
    pub fn end_fields(&mut self) {
        self.bytes.push(0);
    }

    pub(super) fn put_bytes(&mut self, bytes: &[u8]) {
        bytes.len().put(self);
        self.bytes.extend_from_slice(bytes);
    }

    pub(super) fn put_list<T: Wire>(&mut self, items: &[T]) {
        items.len().put(self);
        for item in items {
            item.put(self);
        }
    }

    /// Moves what `put` writes to the pool, unless it is there already, and writes its number.
    pub(super) fn put_shared(&mut self, put: impl FnOnce(&mut Encoder)) {
        let start = self.bytes.len();
        put(self);
        let value = &self.bytes[start..];
        let number = self.numbers.get(value).copied().unwrap_or_else(|| {
            put_number(&mut self.pool, value.len() as u128);
            self.pool.extend_from_slice(value);
            self.numbers.insert(value.into(), self.numbers.len());
            self.numbers.len() - 1
        });
        self.bytes.truncate(start);
        number.put(self);
    }
}

/// Appends a number in unsigned LEB128.
pub fn put_number(bytes: &mut Vec<u8>, mut number: u128) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}
