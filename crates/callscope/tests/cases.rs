//! Every case in `tests/cases`, live and by way of a recording.

use callscope_testkit::{Scratch, root};

fn passes(via: &str) {
    let folders =
        std::fs::read_dir(root().join("tests/cases")).unwrap().map(|entry| entry.unwrap());
    let cases: Vec<_> =
        folders.filter(|entry| entry.path().is_dir()).map(|entry| entry.file_name()).collect();
    let run = |case: &std::ffi::OsString| {
        let command = r#"/usr/bin/python3 "$ROOT/tests/run-cases" callscope "$ROOT/tests/cases""#;
        Scratch::empty().shell(&format!("{command} {} --via {via}", case.display()))
    };
    let failures: Vec<_> = cases.iter().map(run).filter(|run| run.status != 0).collect();
    assert!(!cases.is_empty() && failures.is_empty(), "{failures:#?}");
}

#[test]
fn traced_live() {
    passes("trace");
}

#[test]
fn recorded_and_replayed() {
    passes("record");
}
