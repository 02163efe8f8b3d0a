//! The runs of bytes that make up a block's payload, each compressed on its own.

use std::borrow::Cow;

use crate::allowance::Allowance;
use crate::wire::{Decoder, Malformed, Result, Version, put_number};

/// LZ4 cannot do better than this, so a claim of more is not worth the memory.
const MAX_RATIO: usize = 255;
/// In place of the expanded size: the bytes are stored as they are.
const PLAIN: usize = 0;

pub fn put_plain(payload: &mut Vec<u8>, bytes: &[u8]) {
    put(payload, PLAIN, bytes);
}

/// Falls back on plain bytes if they are shorter.
pub fn put_compressed(payload: &mut Vec<u8>, bytes: &[u8]) {
    let compressed = lz4_flex::compress(bytes);
    if compressed.len() < bytes.len() {
        put(payload, bytes.len(), &compressed);
    } else {
        put_plain(payload, bytes);
    }
}

fn put(payload: &mut Vec<u8>, expanded_size: usize, stored: &[u8]) {
    put_number(payload, expanded_size as u128);
    put_number(payload, stored.len() as u128);
    payload.extend_from_slice(stored);
}

/// Reads a payload of exactly `N` sections.
pub fn split<'a, const N: usize>(
    payload: &'a [u8],
    allowance: &mut Allowance,
) -> Result<[Cow<'a, [u8]>; N]> {
    // Sections are the same in every version.
    let mut input = Decoder::new(payload, Version::NEWEST, *allowance);
    let mut sections = std::array::from_fn(|_| Cow::default());
    for section in &mut sections {
        let size = input.get()?;
        let stored = input.get_bytes()?;
        *section =
            if size == PLAIN { stored.into() } else { expand(stored, size, allowance)?.into() };
    }
    if input.is_empty() { Ok(sections) } else { Err(Malformed) }
}

fn expand(stored: &[u8], size: usize, allowance: &mut Allowance) -> Result<Vec<u8>> {
    if size > stored.len() * MAX_RATIO {
        return Err(Malformed);
    }
    allowance.spend(size)?;
    lz4_flex::decompress(stored, size).ok().filter(|bytes| bytes.len() == size).ok_or(Malformed)
}
