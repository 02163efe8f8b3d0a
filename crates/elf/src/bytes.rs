//! Shared views of a file's bytes, which keep the file alive without borrowing from it.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Deref;
use std::sync::Arc;
use std::{fmt, io};

use gimli::{CloneStableDeref, EndianReader, LittleEndian, StableDeref};

use crate::mapping::Mapping;

/// A range of some [`Storage`]. It is cheap to clone, and gimli can read from it.
pub type Bytes = EndianReader<LittleEndian, Storage>;

/// A mapped file or a buffer.
#[derive(Clone)]
pub struct Storage(Arc<Owner>);

enum Owner {
    Mapped(Mapping),
    Buffer(Vec<u8>),
}

impl Storage {
    pub(crate) fn map(file: &File) -> io::Result<Bytes> {
        let mapping = Mapping::new(file)?;
        Ok(Bytes::new(Storage(Arc::new(Owner::Mapped(mapping))), LittleEndian))
    }

    /// All of a buffer.
    pub fn buffer(buffer: Vec<u8>) -> Bytes {
        Bytes::new(Storage(Arc::new(Owner::Buffer(buffer))), LittleEndian)
    }
}

impl Deref for Storage {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.0 {
            Owner::Mapped(mapping) => mapping.bytes(),
            Owner::Buffer(buffer) => buffer,
        }
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Storage({} bytes)", self.len())
    }
}

// SAFETY: the bytes belong to the `Arc`'s contents, which never move.
unsafe impl StableDeref for Storage {}
// SAFETY: a clone shares the same `Arc`.
unsafe impl CloneStableDeref for Storage {}

/// Up to `length` bytes from `offset` on, or `None` if `offset` is past the end.
pub(crate) fn part(bytes: &Bytes, offset: u64, length: u64) -> Option<Bytes> {
    let available = (bytes.len() as u64).checked_sub(offset)?;
    Some(bytes.range(offset as usize..(offset + length.min(available)) as usize))
}

/// The text from `offset` up to a NUL.
pub(crate) fn string_at(table: &[u8], offset: u64) -> Option<&str> {
    std::ffi::CStr::from_bytes_until_nul(table.get(offset as usize..)?).ok()?.to_str().ok()
}

/// A table of names that each end with a NUL. It is a copy, so names stay as they were read even if
/// their file is overwritten.
pub(crate) struct Strings(Bytes);

impl Strings {
    pub fn copy(table: &[u8]) -> Strings {
        Strings(Storage::buffer(table.to_vec()))
    }

    pub fn text_at(&self, offset: u64) -> Option<&str> {
        string_at(&self.0, offset)
    }

    /// The name at `offset`, less any `@VERSION`.
    pub fn name_at(&self, offset: u32) -> Option<Name> {
        let start = offset as usize;
        let end = start + memchr::memchr2(0, b'@', self.0.get(start..)?)?;
        let bytes = &self.0.bytes()[start..end];
        let is_text = bytes.is_ascii() || str::from_utf8(bytes).is_ok();
        if bytes.is_empty() || !is_text {
            return None;
        }
        Some(Name(self.0.range(start..end)))
    }
}

/// A symbol's name. It shares its table's memory, so it is cheap to clone.
#[derive(Clone, PartialEq, Eq)]
pub struct Name(Bytes);

impl Name {
    /// The name as text.
    pub fn as_str(&self) -> &str {
        // SAFETY: both constructors make sure that the bytes are UTF-8, and are in a buffer, which
        // nothing changes.
        unsafe { std::str::from_utf8_unchecked(&self.0) }
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Name {
        Name(Storage::buffer(text.into()))
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        self.as_str()
    }
}

impl PartialEq<str> for Name {
    fn eq(&self, other: &str) -> bool {
        self.as_str() == other
    }
}

impl PartialEq<&str> for Name {
    fn eq(&self, other: &&str) -> bool {
        self.as_str() == *other
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}
