//! Files that are cut short, overwritten in places, or have bytes missing.

use std::collections::HashSet;
use std::fs;
use std::ops::Range;
use std::sync::LazyLock;

use callscope_recording::{Block, Damage, Error, Reader};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::program::Program;
use crate::{Fact, Facts, layout, printed, replay, seeded};

const DEFINITIONS: u32 = 1;
const VERSION: Range<usize> = 12..16;

struct Original {
    program: Program,
    bytes: Vec<u8>,
    blocks: Vec<Block>,
}

static ORIGINAL: LazyLock<Original> = LazyLock::new(|| {
    let file = tempfile::NamedTempFile::new().unwrap();
    let program = Program::record(file.path(), 11, 400);
    let blocks = Reader::open(file.path()).unwrap().blocks().to_vec();
    Original { program, bytes: fs::read(file.path()).unwrap(), blocks }
});

fn replay_bytes(bytes: &[u8]) -> Result<(Facts, Damage), Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(file.path(), bytes).unwrap();
    replay(file.path())
}

/// The records of the blocks that are intact and whose definitions are.
fn recoverable(is_intact: impl Fn(Range<usize>) -> bool) -> Vec<&'static Fact> {
    let Original { program, bytes, blocks } = &*ORIGINAL;
    let definitions_before = |start: usize| bytes[start + 20];
    let copies = layout(bytes).into_iter().filter(|(_, kind)| *kind == DEFINITIONS);
    let intact: Vec<_> = copies
        .filter(|(range, _)| is_intact(range.clone()))
        .map(|(range, _)| definitions_before(range.start))
        .collect();
    let mut records = program.facts.records();
    let of_block = |block: &Block| {
        let start = block.offset as usize;
        let end = (block.offset + block.bytes) as usize;
        let is_defined = (0..definitions_before(start)).all(|number| intact.contains(&number));
        let records: Vec<_> = records.by_ref().take(block.records as usize).collect();
        if is_defined && is_intact(start..end) { records } else { Vec::new() }
    };
    blocks.iter().flat_map(of_block).collect()
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn every_undamaged_block_is_recovered_and_nothing_else(
        cut in proptest::option::of(any::<Index>()),
        harms in vec((any::<(Index, bool)>(), prop_oneof![Just(1), 1..3000usize], 1..=255u8), 0..6),
    ) {
        let Original { program, bytes: original, .. } = &*ORIGINAL;
        let blocks = layout(original);
        let mut bytes = original.clone();
        for ((place, in_header), length, mask) in harms {
            // Headers are a small part of the file, but damage there is the harder case.
            let header = place.get(&blocks).0.start + usize::from(mask) % 64;
            let start = if in_header { header } else { place.index(bytes.len()) };
            bytes[start..].iter_mut().take(length).for_each(|byte| *byte ^= mask);
        }
        prop_assume!(bytes[VERSION] == original[VERSION]);
        bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(original.len())));

        let is_intact = |range: Range<usize>| bytes.get(range.clone()) == original.get(range);
        // The index has a copy of every header.
        let spared = if is_intact(blocks[blocks.len() - 1].0.clone()) { 64 } else { 0 };
        let expected = recoverable(|range| is_intact(range.start + spared..range.end));
        let Ok((facts, damage)) = replay_bytes(&bytes) else {
            prop_assert!(expected.is_empty());
            return Ok(());
        };
        prop_assert!(facts.records().eq(expected.iter().copied()));
        program.assert_truthful(&facts);
        prop_assert_eq!(facts.lost(), damage.records);
        let missing = (program.facts.records().count() - expected.len()) as u64;
        prop_assert!(damage.records == missing || damage.truncated && damage.records < missing);
        prop_assert!(damage.truncated || cut.is_none());
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn blocks_are_found_again_after_bytes_go_missing(place in any::<Index>(), length in 1..5000usize) {
        let mut bytes = ORIGINAL.bytes.clone();
        let start = 100 + place.index(bytes.len() - 100 - length);
        bytes.drain(start..start + length);
        let expected = recoverable(|range| range.end <= start || start + length <= range.start);
        let (facts, damage) = replay_bytes(&bytes).unwrap();
        prop_assert!(facts.records().eq(expected));
        prop_assert!(!damage.is_empty());
    }
}

/// Depths, durations and values are as in the whole recording, and no event comes twice.
#[test]
fn the_tree_around_damage_is_part_of_the_true_tree() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let events = |bytes: &[u8]| {
        fs::write(file.path(), bytes).unwrap();
        printed(file.path()).unwrap().into_iter().filter(|line| line.contains(r#""depth""#))
    };
    let whole: HashSet<_> = events(&ORIGINAL.bytes).collect();
    let full_blocks: Vec<_> = ORIGINAL.blocks.iter().filter(|block| block.records > 50).collect();
    for harmed in full_blocks.chunks_exact(3).step_by(2) {
        let mut bytes = ORIGINAL.bytes.clone();
        [harmed[0], harmed[2]].iter().for_each(|block| bytes[block.offset as usize + 70] ^= 1);
        let mut unseen = whole.clone();
        events(&bytes).for_each(|event| assert!(unseen.remove(&event), "{event}"));
        assert!(unseen.len() < whole.len() / 8, "{} of {}", unseen.len(), whole.len());
    }
}

#[test]
fn a_damaged_signature_costs_nothing() {
    let mut bytes = ORIGINAL.bytes.clone();
    bytes[..100].fill(0);
    let (facts, damage) = replay_bytes(&bytes).unwrap();
    assert!(facts.records().eq(ORIGINAL.program.facts.records()));
    assert_eq!(damage.to_string(), "the recording is damaged, but no event is missing");
}

#[test]
fn the_warning_says_what_is_missing() {
    let block = &ORIGINAL.blocks[5];
    let mut bytes = ORIGINAL.bytes.clone();
    bytes[block.offset as usize + 70] ^= 1;
    bytes.truncate(bytes.len() / 2);
    let warning = replay_bytes(&bytes).unwrap().1.to_string();
    let start =
        format!("the recording is damaged: {} events in 1 block are missing", block.records);
    assert!(warning.starts_with(&start) && warning.contains("it is truncated"), "{warning}");
}

/// As when the traced program reads a recording.
#[test]
fn blocks_of_another_recording_are_not_taken_for_its_own() {
    let other = tempfile::NamedTempFile::new().unwrap();
    Program::record(other.path(), 12, 400);
    let start = ORIGINAL.blocks[5].offset as usize;
    let (before, after) = ORIGINAL.bytes.split_at(start);
    let bytes = [before, &fs::read(other.path()).unwrap(), after].concat();
    assert!(replay_bytes(&bytes).unwrap().0.records().eq(ORIGINAL.program.facts.records()));
}
