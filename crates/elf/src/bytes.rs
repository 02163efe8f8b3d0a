//! Shared views of a file's bytes, which keep the file alive without borrowing from it.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Deref;
use std::sync::Arc;
use std::{fmt, io};

use gimli::{CloneStableDeref, EndianReader, LittleEndian, StableDeref};
use memmap2::Mmap;

/// A range of some [`Storage`]. It is cheap to clone, and gimli can read from it.
pub type Bytes = EndianReader<LittleEndian, Storage>;

/// A mapped file or a buffer.
#[derive(Clone)]
pub struct Storage(Arc<Owner>);

enum Owner {
    Mapped(Mmap),
    Buffer(Vec<u8>),
}

impl Storage {
    pub(crate) fn map(file: &File) -> io::Result<Bytes> {
        // SAFETY: the mapping is read-only. Nothing can stop another process from rewriting the
        // file in place, but linkers and package managers replace files instead.
        let mapping = unsafe { Mmap::map(file) }?;
        Ok(Bytes::new(Storage(Arc::new(Owner::Mapped(mapping))), LittleEndian))
    }

    pub fn buffer(buffer: Vec<u8>) -> Bytes {
        Bytes::new(Storage(Arc::new(Owner::Buffer(buffer))), LittleEndian)
    }
}

impl Deref for Storage {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.0 {
            Owner::Mapped(mapping) => mapping,
            Owner::Buffer(buffer) => buffer,
        }
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Storage({} bytes)", self.len())
    }
}

// SAFETY: the bytes belong to the `Arc`'s contents, which never change or move.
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

/// A symbol's name, left where it is in the file.
#[derive(Clone, PartialEq, Eq)]
pub struct Name(Bytes);

impl Name {
    /// The name at `offset` in a string table, less any `@VERSION`.
    pub(crate) fn at(table: &Bytes, offset: u32) -> Option<Name> {
        let start = offset as usize;
        let end = start + memchr::memchr2(0, b'@', table.get(start..)?).filter(|end| *end > 0)?;
        let bytes = &table.bytes()[start..end];
        (bytes.is_ascii() || str::from_utf8(bytes).is_ok()).then(|| Name(table.range(start..end)))
    }

    pub fn as_str(&self) -> &str {
        // SAFETY: both constructors make sure that the bytes are UTF-8.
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
