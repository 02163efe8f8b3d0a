//! Functions with random signatures, traced and compared with what the program itself prints.
//!
//! `SIGNATURE_SEED=N` tries another set of signatures.

mod program;
mod types;

use callscope_testkit::{Scratch, current_go};
use serde_json::Value;

use crate::program::{FUNCTIONS, Linkage};
use crate::types::Language;

/// Counts of the values that a trace got right, and of those that it said it could not know.
#[derive(Debug, Default)]
struct Score {
    right: usize,
    unavailable: Vec<String>,
}

impl Score {
    /// Panics at a value that is wrong.
    fn compare(&mut self, place: &str, printed: &Value, traced: &Value) {
        match (printed, traced) {
            _ if traced.get("unavailable").is_some() => {
                self.unavailable.push(format!("{place}: {traced}"))
            }
            (Value::Object(printed), Value::Object(traced)) if printed.keys().eq(traced.keys()) => {
                for (name, member) in printed {
                    self.compare(&format!("{place}.{name}"), member, &traced[name]);
                }
            }
            (Value::Array(printed), Value::Array(traced)) if printed.len() == traced.len() => {
                printed
                    .iter()
                    .zip(traced)
                    .for_each(|(printed, traced)| self.compare(place, printed, traced));
            }
            // Only so many of one value's pointers are followed.
            (Value::String(_), Value::String(address)) if address.starts_with("0x") => {}
            _ => {
                assert_eq!(traced, printed, "{place}");
                self.right += 1;
            }
        }
    }
}

/// Builds the program with each command, and demands that no value is wrong and that at least
/// `percent` of them are known.
fn check(language: Language, linkage: Linkage, builds: &[&str], percent: usize) {
    let seed = std::env::var("SIGNATURE_SEED").map_or(1, |seed| seed.parse().unwrap());
    let scratch = Scratch::empty();
    let (file, prefix) = match language {
        Language::C => ("main.c", ""),
        Language::Rust => ("main.rs", "main::"),
        Language::Go => ("main.go", "main."),
    };
    scratch.write(file, program::generate(language, linkage, seed));
    for build in builds {
        scratch.sh(&format!("{build} -o prog {file}"));
        let trace = scratch.trace(&[&format!("{prefix}t_*"), "--", "./prog"]);
        assert_eq!(trace.run.stdout.lines().count(), FUNCTIONS);
        let mut score = Score::default();
        for (index, line) in trace.run.stdout.lines().enumerate() {
            let printed: Vec<Value> = serde_json::from_str(line).unwrap();
            let function = format!("{prefix}t_{index}");
            let ([call], [exit]) =
                (&trace.of("call", &function)[..], &trace.of("return", &function)[..])
            else {
                panic!("{build}: {function} was not called exactly once");
            };
            for (name, traced) in call["args"].as_object().into_iter().flatten() {
                let position: usize = name[1..].parse().unwrap();
                score.compare(&format!("{build}: {function} {name}"), &printed[position], traced);
            }
            score.compare(
                &format!("{build}: {function} result"),
                printed.last().unwrap(),
                &exit["value"],
            );
        }
        let all = score.right + score.unavailable.len();
        assert!(all > 5 * FUNCTIONS && score.right * 100 >= all * percent, "{score:#?}");
    }
}

#[test]
fn every_value_of_an_external_c_function_is_known() {
    let builds = ["gcc -g -O0", "gcc -g -O2", "clang-19 -g -O0", "clang-19 -g -O2"];
    check(Language::C, Linkage::Kept, &builds, 100);
}

#[test]
fn no_value_of_a_rewritten_c_function_is_wrong() {
    check(Language::C, Linkage::Loose, &["gcc -g -O2", "clang-19 -g -O3"], 50);
}

#[test]
fn nearly_every_value_of_a_rust_function_is_known() {
    check(
        Language::Rust,
        Linkage::Kept,
        &["rustc -g -C opt-level=0", "rustc -g -C opt-level=3"],
        90,
    );
}

#[test]
fn no_value_of_a_rewritten_rust_function_is_wrong() {
    check(Language::Rust, Linkage::Loose, &["rustc -g -C opt-level=3"], 50);
}

#[test]
fn every_value_of_a_go_function_is_known() {
    let current = current_go().map(|go| format!("{} build", go.display()));
    let builds = Vec::from_iter(current.as_deref().into_iter().chain(["go build"]));
    check(Language::Go, Linkage::Kept, &builds, 100);
}

#[test]
fn no_value_of_a_go_function_with_blank_parameters_is_wrong() {
    check(Language::Go, Linkage::Loose, &["go build", "go build -gcflags=-N"], 50);
}
