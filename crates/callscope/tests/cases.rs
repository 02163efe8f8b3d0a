//! Every case in `tests/cases`, live and by way of a recording.

use callscope_testkit::Scratch;

fn passes(via: &str) {
    let output = Scratch::empty().sh(&format!(
        r#"/usr/bin/python3 "$ROOT/tests/run-cases" callscope "$ROOT/tests/cases" --via {via}"#
    ));
    assert!(output.ends_with(" passed, 0 failed\n"), "{output}");
}

#[test]
fn traced_live() {
    passes("trace");
}

#[test]
fn recorded_and_replayed() {
    passes("record");
}
