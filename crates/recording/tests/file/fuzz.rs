//! Harm that the checksums do not show, as in a file made to break the reader.

use std::fs;
use std::sync::LazyLock;

use callscope_recording::Error;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::program::Program;
use crate::{layout, printed, replay, seeded};

/// Each block of a recording without its index, as a header and uncompressed sections.
pub static BLOCKS: LazyLock<Vec<Vec<Vec<u8>>>> = LazyLock::new(|| {
    let file = tempfile::NamedTempFile::new().unwrap();
    Program::record(file.path(), 31, 12);
    let bytes = fs::read(file.path()).unwrap();
    let mut blocks = layout(&bytes);
    blocks.pop();
    blocks.into_iter().map(|(range, _)| take_apart(&bytes[range])).collect()
});

fn take_apart(block: &[u8]) -> Vec<Vec<u8>> {
    let number = |rest: &mut &[u8]| {
        let length = rest.iter().position(|byte| *byte < 0x80).unwrap() + 1;
        let bytes = rest.split_off(..length).unwrap();
        bytes.iter().rev().fold(0, |number, byte| number << 7 | usize::from(byte & 0x7f))
    };
    let (header, mut rest) = block.split_at(64);
    let mut parts = vec![header.to_vec()];
    while !rest.is_empty() {
        let size = number(&mut rest);
        let length = number(&mut rest);
        let stored = rest.split_off(..length).unwrap();
        parts.push(if size == 0 {
            stored.into()
        } else {
            lz4_flex::decompress(stored, size).unwrap()
        });
    }
    parts
}

/// Joins the parts of a block, lets `harm` at the payload, and makes the checksums right.
pub fn put_together(parts: &[Vec<u8>], harm: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let number =
        |n: usize| [n as u8 | 0x80, (n >> 7) as u8 | 0x80, (n >> 14) as u8 | 0x80, (n >> 21) as u8];
    let section = |bytes: &Vec<u8>| {
        let stored = lz4_flex::compress(bytes);
        let stored = if bytes.is_empty() { bytes } else { &stored };
        [&number(bytes.len())[..], &number(stored.len()), stored].concat()
    };
    let mut payload: Vec<u8> = parts[1..].iter().flat_map(section).collect();
    harm(&mut payload);
    let mut block = parts[0][..52].to_vec();
    block.extend((payload.len() as u32).to_le_bytes());
    block.extend(crc32fast::hash(&payload).to_le_bytes());
    block.extend(crc32fast::hash(&block).to_le_bytes());
    [block, payload].concat()
}

pub fn write(blocks: impl Iterator<Item = Vec<u8>>) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    let bytes: Vec<u8> =
        b"\x89callscope\r\n\x02\0\0\0".iter().copied().chain(blocks.flatten()).collect();
    fs::write(file.path(), bytes).unwrap();
    file
}

#[test]
fn unharmed_blocks_that_are_put_together_again_are_read() {
    let file = write(BLOCKS.iter().map(|parts| put_together(parts, |_| {})));
    let (facts, damage) = replay(file.path()).unwrap();
    assert!(facts.records().count() > 100 && damage.blocks == 0 && !damage.definitions_lost);
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn reading_and_printing_never_panic(
        harms in vec((any::<[Index; 3]>(), prop_oneof![0..12u8, any::<u8>(), Just(255)], 1..4usize), 1..4),
        in_payload in proptest::option::weighted(0.2, any::<(Index, Index, u8)>()),
    ) {
        let mut blocks = BLOCKS.clone();
        for ([block, part, place], byte, length) in harms {
            let part = part.get_mut(block.get_mut(&mut blocks).as_mut_slice());
            let start = place.index(part.len() + 1);
            part[start..].iter_mut().take(length * length).for_each(|it| *it = byte);
        }
        let file = write(blocks.iter().enumerate().map(|(index, parts)| {
            put_together(parts, |payload| {
                if let Some((_, place, byte)) = in_payload.filter(|it| it.0.index(blocks.len()) == index) {
                    *place.get_mut(payload) = byte;
                }
            })
        }));
        match printed(file.path()) {
            Ok(lines) => prop_assert!(lines.last().is_some_and(|last| last.contains("summary"))),
            Err(error) => prop_assert!(matches!(error, Error::NoDefinitions(_) | Error::UnknownFeature(_) | Error::TooLarge(_)), "{error}"),
        }
    }
}
