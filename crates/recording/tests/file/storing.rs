//! Undamaged files, and the paths that they are written to.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use callscope_model::record::header;
use callscope_model::{Consumer, Item, SiteId};
use callscope_recording::{Error, Playback, Reader, Writer};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::program::{Program, SLEEPER};
use crate::{Fact, Facts, replay, seeded};

#[test]
fn a_recording_replays_exactly_but_for_padding() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let program = Program::record(&path, 1, 1500);
    let (facts, damage) = replay(&path).unwrap();
    assert!(damage.is_empty(), "{damage}");
    // Definitions may overtake other items, but never a record.
    let between_records = |facts: &Facts| -> Vec<Vec<String>> {
        let runs = facts.0.split_inclusive(|fact| matches!(fact, Fact::Record(..)));
        let sorted = |run: &[Fact]| {
            let mut lines: Vec<_> = run.iter().map(|fact| format!("{fact:?}")).collect();
            lines.sort();
            lines
        };
        runs.map(sorted).collect()
    };
    assert!(between_records(&facts) == between_records(&program.facts));
    assert_eq!(
        (facts.0.first(), facts.0.last()),
        (program.facts.0.first(), program.facts.0.last())
    );
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn any_whole_records_come_back(
        records in vec((any::<(u32, u16)>(), vec(any::<(u64, u8)>(), 2..40)), 1..1500),
    ) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let mut writer = Writer::create(&path).unwrap();
        let mut program = Program::start(&mut writer, 1);
        let mut words = Vec::new();
        for ((site, context), rest) in records {
            words.push(header(SiteId(site | 1 << 12), rest.len() + 1, context));
            words.extend(rest.iter().map(|(word, shift)| (*word as i64 >> (shift % 64)) as u64));
        }
        let item = Item::Records { thread: SLEEPER, words: &words };
        program.facts.accept(item.clone()).unwrap();
        writer.accept(item).unwrap();
        program.finish(writer);
        prop_assert!(replay(&path).unwrap().0.records().eq(program.facts.records()));
    }
}

#[test]
fn the_fast_paths_change_nothing_that_is_stored() {
    let [quick, general] = [true, false].map(|fast_paths| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut writer = Writer::create(file.path()).unwrap();
        if !fast_paths {
            writer = writer.without_fast_paths();
        }
        let mut program = Program::start(&mut writer, 8);
        program.run(&mut writer, 600);
        program.finish(writer);
        let reader = Reader::open(file.path()).unwrap();
        let mut facts = Facts::default();
        for index in 0..reader.blocks().len() {
            reader.replay_blocks(index..index + 1, &mut facts).unwrap();
        }
        facts.0
    });
    assert!(quick == general);
}

#[test]
fn two_recordings_can_be_pulled_from_in_turn() {
    let files = [9, 10].map(|seed| {
        let file = tempfile::NamedTempFile::new().unwrap();
        (Program::record(file.path(), seed, 200), Reader::open(file.path()).unwrap())
    });
    let mut runs = files.each_ref().map(|(_, reader)| (reader.play().unwrap(), Facts::default()));
    let advance = |(playback, facts): &mut (Playback<'_>, Facts)| playback.advance(facts).unwrap();
    while runs.each_mut().map(advance).contains(&true) {}
    for ((playback, mut facts), (program, _)) in runs.into_iter().zip(&files) {
        assert!(playback.finish(&mut facts).unwrap().is_empty());
        assert!(facts.records().eq(program.facts.records()));
    }
}

#[test]
fn any_block_replays_alone_with_its_open_frames() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let program = Program::record(&path, 2, 300);
    let reader = Reader::open(&path).unwrap();
    assert!(reader.blocks().len() > 20);
    let mut originals = program.facts.records();
    for (index, block) in reader.blocks().iter().enumerate().skip(1) {
        let mut facts = Facts::default();
        assert!(reader.replay_blocks(index..index + 1, &mut facts).unwrap().is_empty());
        program.assert_truthful(&facts);
        assert_eq!(facts.records().count(), block.records as usize);
        for record in facts.records() {
            let Fact::Record(thread, words) = record else { unreachable!() };
            assert!(originals.any(|original| original == record));
            assert!((block.first.0..=block.last.0).contains(&words[1]));
            assert!(facts.0.iter().any(|it| matches!(it, Fact::Open(whose, _) if whose == thread)));
            let name = Item::Named { thread: *thread, comm: &format!("thread-{}", thread.tid) };
            assert!(facts.0.contains(&Fact::Other(format!("{name:?}"))));
        }
    }
}

#[test]
fn an_earlier_recording_lasts_until_the_run_starts() {
    let folder = tempfile::tempdir().unwrap();
    let old = folder.path().join("old");
    let new = folder.path().join("new");
    let earlier = "precious".repeat(10_000);
    fs::write(&old, &earlier).unwrap();
    fs::set_permissions(&old, fs::Permissions::from_mode(0o644)).unwrap();
    for path in [&old, &new] {
        let mut writer = Writer::create(path).unwrap();
        Program::start(&mut writer, 3).run(&mut writer, 100);
        writer.flush().unwrap();
    }
    assert_eq!(fs::read_to_string(&old).unwrap(), earlier);
    assert!(!new.exists());
    for path in [&old, &new] {
        Program::record(path, 3, 1);
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o777, 0o600);
        assert!(replay(path).unwrap().1.is_empty());
    }
}

#[test]
fn flushing_stores_events_soon_but_not_in_tiny_blocks() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let mut writer = Writer::create(&path).unwrap();
    let mut program = Program::start(&mut writer, 4);
    writer.started().unwrap();
    let began = std::time::Instant::now();
    for _ in 0..1000 {
        let item = Item::Records { thread: SLEEPER, words: &[header(SiteId(99), 3, 0), 1, 2] };
        program.facts.accept(item.clone()).unwrap();
        writer.accept(item).unwrap();
        writer.flush().unwrap();
    }
    while !replay(&path).unwrap().0.records().eq(program.facts.records()) {
        assert!(began.elapsed().as_secs() < 300);
        std::thread::sleep(std::time::Duration::from_millis(20));
        writer.flush().unwrap();
    }
    let allowed = 8 + began.elapsed().as_millis() / 100;
    assert!(Reader::open(&path).unwrap().blocks().len() as u128 <= allowed);
}

#[test]
fn a_recording_passes_through_a_fifo() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("fifo");
    assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
    std::thread::scope(|scope| {
        let reading = scope.spawn(|| replay(&path).unwrap());
        let program = Program::record(&path, 5, 200);
        let (facts, damage) = reading.join().unwrap();
        assert!(damage.is_empty() && facts.records().eq(program.facts.records()));
    });
}

#[test]
fn devices_are_written_to_as_they_are() {
    let mode = || fs::metadata("/dev/null").unwrap().permissions().mode();
    let before = mode();
    Program::record(Path::new("/dev/null"), 6, 10);
    assert_eq!(mode(), before);

    let error = Writer::create(Path::new("/dev/full")).unwrap().close().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::StorageFull);
    assert!(error.to_string().starts_with("cannot write /dev/full: No space left"), "{error}");
}

#[test]
fn other_files_are_told_apart() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    assert!(matches!(replay(&path), Err(Error::Unreadable { .. })));
    assert!(matches!(replay(folder.path()), Err(Error::Unreadable { .. })));
    assert!(matches!(replay(Path::new("/dev/zero")), Err(Error::Foreign(_))));
    assert!(matches!(replay(&std::env::current_exe().unwrap()), Err(Error::Foreign(_))));
    fs::write(&path, "").unwrap();
    assert!(matches!(replay(&path), Err(Error::Empty(_))));

    Program::record(&path, 7, 1);
    let mut bytes = fs::read(&path).unwrap();
    bytes[12] = 3;
    fs::write(&path, bytes).unwrap();
    assert!(matches!(replay(&path), Err(Error::Newer { version: 3, .. })));
}
