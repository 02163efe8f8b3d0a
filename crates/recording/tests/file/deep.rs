//! Stacks that are too deep to restate in every block.

use std::fs;

use callscope_recording::{Reader, Writer};
use callscope_testkit::Script;

use crate::{Facts, printed};

const STACK: u64 = 0x7ffd_0000_0000;

/// Recurses to a depth, and makes calls there of which each is stored as soon as it is made.
fn record(depth: u64, calls: usize) -> tempfile::NamedTempFile {
    let mut script = Script::default();
    for level in 0..depth {
        script.call("down", STACK - 64 * level, level as i64);
    }
    for call in 0..calls {
        // A definition ends a block, as a pause does.
        script.leaf(&format!("leaf_{call}"), STACK - 64 * depth, 0);
    }
    for level in (0..depth).rev() {
        script.ret("down", STACK - 64 * level, 0);
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writer = Writer::create(file.path()).unwrap();
    script.play(&mut writer);
    writer.close().unwrap();
    file
}

#[test]
fn size_follows_the_calls_and_not_their_depth() {
    let size = |depth, calls| record(depth, calls).path().metadata().unwrap().len();
    assert!(size(50_000, 60) < 2 * size(50_000, 0));
    assert!(size(400_000, 0) < 15 * size(40_000, 0));
}

#[test]
fn each_block_with_its_continuations_replays_alone() {
    let file = record(5000, 20);
    let reader = Reader::open(file.path()).unwrap();
    let mut records = 0;
    for (index, block) in reader.blocks().iter().enumerate() {
        let mut facts = Facts::default();
        assert!(reader.replay_blocks(index..index + 1, &mut facts).unwrap().is_empty());
        assert_eq!(facts.records().count() as u64, block.records);
        records += block.records;
    }
    assert_eq!(records, 2 * 5020);
}

#[test]
fn damage_costs_the_continuations_too_and_makes_nothing_up() {
    let file = record(5000, 20);
    let whole: std::collections::HashSet<_> = printed(file.path()).unwrap().into_iter().collect();
    let reader = Reader::open(file.path()).unwrap();
    let block = reader.blocks().iter().rev().nth(1).unwrap();
    let mut bytes = fs::read(file.path()).unwrap();
    bytes[block.offset as usize + 70] ^= 1;
    fs::write(file.path(), bytes).unwrap();
    let (_, damage) = crate::replay(file.path()).unwrap();
    assert!(damage.blocks > 1 && damage.records == block.records, "{damage}");
    let events = printed(file.path()).unwrap().into_iter().filter(|line| line.contains("depth"));
    assert_eq!(events.into_iter().find(|event| !whole.contains(event)), None);
}
