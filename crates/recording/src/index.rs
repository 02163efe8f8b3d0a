//! Where the blocks of a file are: from the index at its end, or failing that from a search.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use zerocopy::IntoBytes;

use crate::block::{HEADER_SIZE, Header, Kind, MARKER, PREAMBLE_SIZE};

/// A file with more blocks gets an empty index, which bounds the writer's memory.
pub const MAX_ENTRIES: usize = 1 << 19;
/// The index ends in its own offset.
const TRAILER_SIZE: u64 = 8;
const SEARCH_STEP: u64 = 64 << 10;

/// The payload of an index at `offset`: every header in order, and so every block's place.
pub fn payload(headers: &[Header], offset: u64) -> Vec<u8> {
    let listed = if headers.len() > MAX_ENTRIES { &[] } else { headers };
    [listed.as_bytes(), &offset.to_le_bytes()].concat()
}

/// A block whose header is known. Its payload may yet be damaged, or cut short.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub offset: u64,
    pub header: Header,
}

/// A file that may have holes in it.
pub struct Source {
    file: File,
    pub size: u64,
}

impl Source {
    pub fn new(file: File) -> io::Result<Source> {
        Ok(Source { size: file.metadata()?.len(), file })
    }

    /// Up to `length` bytes, as the file has them.
    pub fn read(&self, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length.min(self.size.saturating_sub(offset)) as usize];
        self.file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }

    /// `None` if the payload is damaged, cut short or on a sector that cannot be read.
    pub fn payload(&self, Entry { offset, header }: &Entry) -> Option<Vec<u8>> {
        let payload = self.read(offset + HEADER_SIZE, header.length.into()).ok()?;
        header.vouches_for(&payload).then_some(payload)
    }

    /// The block at exactly this offset.
    pub fn entry_at(&self, offset: u64) -> Option<Entry> {
        Some(Entry { offset, header: Header::parse(&self.read(offset, HEADER_SIZE).ok()?)? })
    }

    /// The blocks that the index lists, and then the index itself.
    pub fn listed(&self) -> Option<Vec<Entry>> {
        let trailer = self.read(self.size.checked_sub(TRAILER_SIZE)?, TRAILER_SIZE).ok()?;
        let index = self.entry_at(u64::from_le_bytes(trailer.try_into().ok()?))?;
        if index.header.kind() != Some(Kind::Index) {
            return None;
        }
        let payload = self.payload(&index)?;
        let mut entries = Vec::new();
        let mut offset = PREAMBLE_SIZE;
        for bytes in payload.chunks_exact(HEADER_SIZE as usize) {
            let header = Header::parse(bytes)?;
            entries.push(Entry { offset, header });
            offset += header.size();
        }
        entries.push(index);
        (offset == index.offset).then_some(entries)
    }

    /// Follows the chain of headers, and where it breaks searches for the next one.
    pub fn search(&self) -> Vec<Entry> {
        let mut entries: Vec<Entry> = Vec::new();
        let mut offset = PREAMBLE_SIZE;
        loop {
            let first = entries.first().map(|first| first.header.recording);
            let belongs = |entry: &Entry| first.is_none_or(|id| id == entry.header.recording);
            // If bytes have been taken out of the last block, the next begins before its end.
            let from = entries.last().map_or(0, |last| last.offset + HEADER_SIZE);
            let next = self.entry_at(offset).filter(belongs);
            let Some(entry) = next.or_else(|| self.entries_from(from).find(belongs)) else {
                return entries;
            };
            offset = entry.offset + entry.header.size();
            entries.push(entry);
        }
    }

    fn entries_from(&self, start: u64) -> impl Iterator<Item = Entry> {
        (start..self.size).step_by(SEARCH_STEP as usize).flat_map(|offset| {
            let bytes = self.read(offset, SEARCH_STEP + HEADER_SIZE - 1).unwrap_or_default();
            let entry = |at: usize| {
                let rest = Some(&bytes[at..]).filter(|rest| rest.starts_with(&MARKER))?;
                Some(Entry { offset: offset + at as u64, header: Header::parse(rest)? })
            };
            (0..bytes.len()).filter_map(entry).collect::<Vec<_>>()
        })
    }
}
