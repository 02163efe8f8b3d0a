//! arm64 files and recordings, read on any machine. `scripts/test-arm64` runs arm64 programs.

use callscope_testkit::Scratch;
use serde_json::Value;

const COMPILERS: [&str; 3] = [
    "aarch64-linux-gnu-gcc -O1",
    "aarch64-linux-gnu-gcc -O2 -mbranch-protection=standard",
    "clang-19 --target=aarch64-linux-gnu -O2 -mbranch-protection=standard",
];

fn built(compiler: &str) -> Scratch {
    let scratch = Scratch::with_fixtures("arm64");
    scratch.sh(&format!("{compiler} -g shapes.c -o shapes"));
    scratch
}

fn json(scratch: &Scratch, query: &str) -> Vec<Value> {
    let text = scratch.sh(&format!("callscope {query} --format json"));
    text.lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn functions_lines_and_variables_are_found() {
    for compiler in COMPILERS {
        let scratch = built(compiler);
        let listed = json(&scratch, "list '*' -x shapes");
        let mut names = Vec::from_iter(listed.iter().map(|it| it["function"].as_str().unwrap()));
        names.sort_unstable();
        assert_eq!(names, ["add_up", "length", "main", "swap_in"], "{compiler}");
        let is_fit = |it: &Value| it["probeable"] == true || it["function"] == "swap_in";
        assert!(listed.iter().all(is_fit), "{compiler}");

        let lines = scratch.sh("callscope lines add_up -x shapes");
        assert!(lines.lines().any(|it| it.trim_start().starts_with("3 ")), "{compiler}: {lines}");
        let variables = scratch.sh("callscope vars length -x shapes");
        assert!(variables.contains("struct vector"), "{compiler}: {variables}");
    }
}

#[test]
fn the_returns_are_those_that_objdump_shows() {
    for compiler in COMPILERS {
        let scratch = built(compiler);
        let returns = scratch.sh(
            "aarch64-linux-gnu-objdump --disassemble=add_up shapes | awk '$3 == \"ret\" { print $1 }'",
        );
        let explained = scratch.sh("callscope explain add_up -x shapes");
        assert_eq!(explained.matches("The return at").count(), returns.lines().count());
        for address in returns.lines() {
            assert!(explained.contains(&format!("The return at 0x{address}")), "{explained}");
        }
    }
}

#[test]
fn a_line_within_an_exclusive_sequence_is_refused() {
    let run = built(COMPILERS[0]).shell("callscope explain swap_in:4 -x shapes");
    assert!(
        run.stdout.contains("cannot be probed") && run.stdout.contains("exclusive"),
        "{}",
        run.stdout
    );
}

#[test]
fn every_function_of_the_c_library_can_be_probed() {
    let library = "$(aarch64-linux-gnu-gcc -print-file-name=libc.so.6)";
    let listed = json(&Scratch::empty(), &format!("list '*' -x {library}"));
    let refused = Vec::from_iter(listed.iter().filter(|it| it["probeable"] != true));
    assert!(listed.len() > 2000 && refused.is_empty(), "{refused:?}");
}

#[test]
fn a_recording_made_on_arm64_opens() {
    let shown = Scratch::with_fixtures("arm64").sh("callscope replay shapes.callscope");
    for call in ["length(v={x=3.0, y=4.0, z=12.0}, scale=0.5) = 9.5", "add_up(", ") = 6"] {
        assert!(shown.contains(call), "{shown}");
    }
}
