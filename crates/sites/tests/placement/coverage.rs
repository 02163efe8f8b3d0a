//! How many functions of large programs can be patched. Prints the table in `docs/patching.md`.

use std::path::PathBuf;

use callscope_model::Reason;
use callscope_sites::{Assessment, Mode, assess};

use crate::{every_call, open};

const REASONS: [Reason; 4] =
    [Reason::NoRoom, Reason::UnsafeToProbe, Reason::CallsMayBeMissed, Reason::ExitNotObserved];

#[test]
#[ignore = "long"]
fn coverage_is_at_least_99_percent() {
    let programs: [(&str, PathBuf); 8] = [
        ("glibc", "/lib/x86_64-linux-gnu/libc.so.6".into()),
        ("libstdc++", "/lib/x86_64-linux-gnu/libstdc++.so.6".into()),
        ("SQLite, gcc -O2", callscope_testkit::sqlite("gcc")),
        ("SQLite, clang -O2", callscope_testkit::sqlite("clang-19")),
        ("CPython", "/usr/bin/python3.11".into()),
        ("CPython, debug build", "/usr/bin/python3.11d".into()),
        ("git", "/usr/bin/git".into()),
        ("cargo", env!("CARGO").into()),
    ];
    let headings = REASONS.map(|reason| format!("`{}`", reason.word())).join(" | ");
    let mut table = format!("| Program | Functions | Entry and every exit | {headings} |\n");
    table += &format!("|---{}|\n", "|--:".repeat(2 + REASONS.len()));
    let mut lowest = 100f64;
    for (name, path) in programs {
        let elf = open(path);
        let assessments = assess(&elf, &every_call(&elf), Mode::Patch);
        let reasons: Vec<Reason> = assessments.iter().filter_map(first_reason).collect();
        let counts = REASONS.map(|reason| reasons.iter().filter(|it| **it == reason).count());
        assert_eq!(counts.iter().sum::<usize>(), reasons.len(), "{name}: {reasons:?}");
        let functions = assessments.len();
        assert!(functions > 1000, "{name} has only {functions} functions");
        let percent = 100.0 * (functions - reasons.len()) as f64 / functions as f64;
        let counts = counts.map(|count| count.to_string()).join(" | ");
        table += &format!("| {name} | {functions} | {percent:.2}% | {counts} |\n");
        lowest = lowest.min(percent);
    }
    println!("{table}");
    assert!(lowest >= 99.0, "{table}");
}

fn first_reason(assessment: &Assessment) -> Option<Reason> {
    assessment.refusal.iter().chain(&assessment.warnings).map(|it| it.reason).next()
}
