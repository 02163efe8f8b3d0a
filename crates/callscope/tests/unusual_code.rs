//! Code that compilers and linkers make only when asked to, or that the kernel knows by its address.

use callscope_testkit::{Scratch, Trace};
use serde_json::{Value, json};

/// One field of each event of a kind, for one function.
fn fields(trace: &Trace, kind: &str, function: &str, pointer: &str) -> Vec<Value> {
    let own = trace.events.iter().filter(|it| it["event"] == kind && it["function"] == function);
    own.map(|event| event.pointer(pointer).cloned().unwrap_or_default()).collect()
}

#[test]
fn the_flags_that_an_outlined_function_returns_are_kept() {
    let scratch = Scratch::with_fixtures("unusual");
    scratch
        .sh("clang-19 -g -Oz -mno-red-zone -mllvm -enable-machine-outliner outlined.c -o program");
    let trace = scratch.trace(&["--", "./program"]);
    assert_eq!(fields(&trace, "call", "OUTLINED_FUNCTION_0", "/depth").len(), 400);
    assert_eq!(trace.run.stdout, scratch.sh("./program"));
}

#[test]
fn a_restartable_sequence_stays_where_it_is_and_takes_no_probe() {
    let scratch = Scratch::with_fixtures("unusual");
    for (section, flags) in [("__rseq_cs", ""), (".data", ""), (".data", "-fno-pie -no-pie")] {
        scratch.sh(&format!(r#"gcc -g -O2 {flags} -DSECTION='"{section}"' sequence.c -o program"#));
        let untraced = scratch.sh("./program");
        let trace = scratch.trace(&["add", "--", "./program"]);
        assert_eq!(trace.run.stdout, untraced, "{section} {flags}");
        assert_eq!(fields(&trace, "return", "add", "/depth").len(), 1000, "{section} {flags}");

        let offset = untraced.lines().nth(1).unwrap();
        let explained = scratch.shell(&format!("callscope explain add+{offset} -x program"));
        assert!(explained.stdout.contains("restartable sequence"), "{explained:?}");
    }
}

#[test]
fn a_return_just_after_a_call_of_abort_is_seen() {
    let scratch = Scratch::with_fixtures("unusual");
    for flags in ["-fno-pie -no-pie", "-fno-plt"] {
        scratch.sh(&format!("gcc -g -Os -fcf-protection {flags} aborts.c -o program"));
        let trace = scratch.trace(&["--", "./program"]);
        assert_eq!(fields(&trace, "return", "expect", "/depth"), [1], "{flags}");
        assert_eq!(trace.summary()["skipped"], json!([]), "{flags}");
    }
}

#[test]
fn library_calls_are_seen_through_a_retpoline_plt() {
    let scratch = Scratch::with_fixtures("unusual");
    for binding in ["lazy", "now"] {
        let linker = format!("-fuse-ld=lld-19 -Wl,-z,retpolineplt,-z,{binding}");
        scratch.sh(&format!("clang-19 -g -mretpoline {linker} library_calls.c -o program"));
        let trace = scratch.trace(&["--", "./program", "42"]);
        assert_eq!(fields(&trace, "call", "atoi", "/args/nptr"), ["42"], "{binding}");
        assert_eq!(fields(&trace, "return", "atoi", "/value"), [42], "{binding}");
        assert_eq!(trace.run.status, 0);
    }
}

#[test]
fn a_method_is_seen_once_with_its_own_this_whichever_base_it_is_called_through() {
    let scratch = Scratch::with_fixtures("unusual");
    for compiler in ["g++ -O0", "g++ -O2", "g++ -O2 -fno-inline"] {
        scratch.sh(&format!("{compiler} -g thunks.cpp -o program"));
        let trace = scratch.trace(&["Both::area side", "Both::next side", "--", "./program"]);
        assert_eq!(fields(&trace, "call", "Both::area", "/args/by"), [2, 3], "{compiler}");
        assert_eq!(fields(&trace, "call", "Both::area", "/args/side"), [7, 7], "{compiler}");
        assert_eq!(fields(&trace, "return", "Both::area", "/value"), [14, 21], "{compiler}");
        assert_eq!(fields(&trace, "call", "Both::next", "/args/side"), [7], "{compiler}");
    }
}

#[test]
fn a_program_that_is_started_through_the_loader_is_traced_as_any_other() {
    let scratch = Scratch::with_fixtures("unusual");
    scratch.sh("gcc -g library_calls.c -o program");
    for probes in [&[][..], &["main", "atoi"]] {
        let command = ["--", "/lib64/ld-linux-x86-64.so.2", "./program", "42"];
        let trace = scratch.trace(&[probes, &command].concat());
        assert_eq!(fields(&trace, "call", "main", "/args/argc"), [2], "{}", trace.run.stderr);
        assert_eq!(fields(&trace, "return", "atoi", "/value"), [42], "{probes:?}");
    }
}

#[test]
fn a_tail_call_through_a_pointer_returns_in_the_large_code_model() {
    let scratch = Scratch::empty();
    let source = "__attribute__((noipa)) int triple(int n) { return 3 * n; }
        __attribute__((noipa)) int apply(int (*f)(int), int n) { return f(n + 1); }
        int main(void) { return apply(triple, 6) != 21; }";
    scratch.write("large.c", source);
    scratch.sh("gcc -g -O2 -mcmodel=large large.c -o program");
    let trace = scratch.trace(&["apply", "--", "./program"]);
    assert_eq!(fields(&trace, "return", "apply", "/value"), [21]);
}
