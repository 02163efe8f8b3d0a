//! Every case in `tests/cases`, live and by way of a recording.

use std::ffi::OsString;

use callscope_testkit::{Scratch, root};

/// Runs every second case, from this one on, so that two tests share the work.
fn half_pass(first: usize) {
    let entries = std::fs::read_dir(root().join("tests/cases")).unwrap().map(Result::unwrap);
    let folders = entries.filter(|entry| entry.path().is_dir());
    let mut cases: Vec<OsString> = folders.map(|entry| entry.file_name()).collect();
    cases.sort();
    let run = |case: &OsString| {
        let command = r#"/usr/bin/python3 "$ROOT/tests/run-cases" callscope "$ROOT/tests/cases""#;
        Scratch::empty().shell(&format!("{command} {} --via both", case.display()))
    };
    let runs = cases.iter().skip(first).step_by(2).map(run);
    let failures: Vec<_> = runs.filter(|run| run.status != 0).collect();
    assert!(cases.len() > 1 && failures.is_empty(), "{failures:#?}");
}

#[test]
fn the_even_cases_pass() {
    half_pass(0);
}

#[test]
fn the_odd_cases_pass() {
    half_pass(1);
}
