//! The flight recorder.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use callscope_recording::Writer;

use crate::program::{Program, SLEEPER};
use crate::{Fact, replay};

const BUDGET: u64 = 48 << 10;

#[test]
fn each_dump_holds_the_newest_records_and_the_frames_open_before_them() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let mut writer = Writer::create(&path).unwrap().keeping_last(BUDGET);
    let mut program = Program::start(&mut writer, 21);
    writer.started().unwrap();
    let check = |program: &Program| {
        let (facts, damage) = replay(&path).unwrap();
        assert!(damage.is_empty() && facts.lost() == 0, "{damage}");
        let kept = facts.records().count();
        let all = program.facts.records().count();
        assert!((500..all / 2).contains(&kept), "{kept} of {all}");
        assert!(facts.records().eq(program.facts.records().skip(all - kept)));
        program.assert_truthful(&facts);
        assert!(facts.0.contains(&Fact::Open(SLEEPER, program.stacks[&SLEEPER].concat())));
        let metadata = fs::metadata(&path).unwrap();
        assert!((BUDGET / 2..BUDGET * 5 / 4).contains(&metadata.len()), "{}", metadata.len());
        assert_eq!(metadata.permissions().mode() & 0o777, 0o600);
    };

    program.run(&mut writer, 600);
    assert!(!path.exists());
    writer.dump(callscope_model::Nanos(1 << 41)).unwrap();
    check(&program);
    program.run(&mut writer, 600);
    program.finish(writer);
    check(&program);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_short_run_is_kept_whole_and_replaces_the_old_file_only_then() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(file.path(), "earlier").unwrap();
    let mut writer = Writer::create(file.path()).unwrap().keeping_last(BUDGET);
    let mut program = Program::start(&mut writer, 22);
    writer.started().unwrap();
    program.run(&mut writer, 20);
    assert_eq!(fs::read(file.path()).unwrap(), b"earlier");
    program.finish(writer);
    let (facts, _) = replay(file.path()).unwrap();
    assert!(facts.records().eq(program.facts.records()));
    assert!(!facts.0.iter().any(|fact| matches!(fact, Fact::Open(..))));
}
