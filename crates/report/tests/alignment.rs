//! `diff` on made-up runs, one of which is the other with known edits.

use callscope_report::diff::{Comparison, Noise, Recorder, Run};
use callscope_testkit::Script;
use callscope_tree::{Builder, Filter};
use serde_json::Value;

const STACK: u64 = 0x7ffd_0000_0000;

/// A run in which `main` makes these calls, each of which makes one more.
fn run(calls: &[(String, i64)]) -> Run {
    let mut script = Script::default();
    script.call("main", STACK, 0);
    for (name, n) in calls {
        script.call(name, STACK - 64, *n).leaf("inner", STACK - 128, 0).ret(name, STACK - 64, 0);
    }
    script.ret("main", STACK, 0);
    let mut builder = Builder::new(Recorder::new().unwrap(), Filter::default());
    script.play(&mut builder);
    builder.finish_with_sink().unwrap().0.into_run()
}

fn calls(name: &str, numbers: std::ops::Range<i64>) -> Vec<(String, i64)> {
    numbers.map(|n| (name.to_owned(), n)).collect()
}

/// How many differences of each kind there are in a row, with their function.
fn differences(good: &[Vec<(String, i64)>], bad: &[Vec<(String, i64)>]) -> Vec<String> {
    let [good, bad] = [good, bad].map(|parts| run(&parts.concat()));
    let mut json = Vec::new();
    let comparison = Comparison::new(&good, &bad, &Noise::default(), usize::MAX).unwrap();
    comparison.write_json(&mut json).unwrap();
    let describe = |line: &str| {
        let difference: Value = line.parse().unwrap();
        ["kind", "function"].map(|field| difference[field].as_str().unwrap()).join(" ")
    };
    let lines: Vec<String> = str::from_utf8(&json).unwrap().lines().map(describe).collect();
    lines.chunk_by(PartialEq::eq).map(|run| format!("{} {}", run.len(), run[0])).collect()
}

#[test]
fn one_call_more_or_less_in_a_long_loop_is_one_difference() {
    let whole = [calls("a", 0..5000)];
    let with_gap = [calls("a", 0..3000), calls("a", 3001..5000)];
    assert_eq!(differences(&whole, &whole), [""; 0]);
    assert_eq!(differences(&whole, &with_gap), ["1 only-good a"]);
    assert_eq!(differences(&with_gap, &whole), ["1 only-bad a"]);
}

#[test]
fn a_changed_argument_is_not_a_change_of_flow() {
    assert_eq!(differences(&[calls("a", 0..300)], &[calls("a", 1000..1300)]), ["300 argument a"]);
}

#[test]
fn the_runs_meet_again_after_long_detours() {
    let end = || calls("end", 0..200);
    let short = [calls("a", 0..10), end()];
    assert_eq!(differences(&short, &[calls("a", 0..1000), end()]), ["990 only-bad a"]);
    let found = differences(&[calls("x", 0..500), end()], &[calls("y", 0..700), end()]);
    assert_eq!(found, ["500 only-good x", "700 only-bad y"]);
}
