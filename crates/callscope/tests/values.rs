//! How each language's names and values are shown, in small programs and in real ones. The cases in
//! `tests/cases` and the `signatures` test cover the calling conventions.

use std::collections::BTreeSet;

use callscope_testkit::{Scratch, Trace, current_go};
use serde_json::{Value, json};

/// Traces a command, which must do what it does untraced.
fn trace(scratch: &Scratch, probes: &[&str], command: &[&str]) -> Trace {
    let untraced = callscope_testkit::run(scratch.command("env").args(command)).ok();
    let trace = scratch.trace(&[probes, &["--"], command].concat());
    assert_eq!((trace.run.status, &trace.run.stdout), (0, &untraced), "{}", trace.run.stderr);
    assert_eq!(trace.summary()["lost"], 0);
    trace
}

fn built(build: &str) -> Scratch {
    let scratch = Scratch::with_fixtures("values");
    scratch.sh(build);
    scratch
}

/// The arguments of the first call of a function.
fn arguments<'a>(trace: &'a Trace, function: &str) -> &'a Value {
    &trace
        .of("call", function)
        .first()
        .unwrap_or_else(|| panic!("{function} in {:?}", called(trace)))["args"]
}

fn result<'a>(trace: &'a Trace, function: &str) -> &'a Value {
    &trace.of("return", function)[0]["value"]
}

/// One argument of every call of a function.
fn all_of<'a>(trace: &'a Trace, function: &str, name: &str) -> BTreeSet<&'a str> {
    trace.of("call", function).iter().filter_map(|call| call["args"][name].as_str()).collect()
}

fn called(trace: &Trace) -> BTreeSet<&str> {
    let calls = trace.events.iter().filter(|event| event["event"] == "call");
    calls.filter_map(|call| call["function"].as_str()).collect()
}

fn is_unavailable(value: &Value) -> bool {
    value["unavailable"].is_string()
}

#[test]
fn library_calls_have_the_parameters_of_their_manual_pages() {
    let scratch = built("gcc -g -fno-builtin library.c -o prog -lm");
    let trace = trace(&scratch, &[], &["./prog", "3"]);
    assert_eq!(
        (arguments(&trace, "atoi"), result(&trace, "atoi")),
        (&json!({"nptr": "3"}), &json!(3))
    );
    assert_eq!(
        (arguments(&trace, "pow"), result(&trace, "pow")),
        (&json!({"x": 2.0, "y": 3.0}), &json!(8.0))
    );
    assert_eq!(arguments(&trace, "qsort")["compar"], "by_value");
    assert_eq!(arguments(&trace, "write"), &json!({"fd": 1, "buf": "8", "count": 1}));
    assert_eq!(arguments(&trace, "strncmp"), &json!({"s1": "8 ", "s2": "8 ", "n": 2}));
    assert!(arguments(&trace, "snprintf")["str"].as_str().unwrap().starts_with("0x"));
}

#[test]
fn what_the_optimiser_dropped_is_unavailable() {
    for compiler in ["gcc", "gcc -gdwarf-4 -gstrict-dwarf", "clang-19"] {
        let scratch = built(&format!("{compiler} -g -O2 unknown.c -o prog"));
        let trace = trace(&scratch, &[], &["./prog"]);
        let right_or_absent = |value: &Value, right: i32| {
            assert!(*value == right || is_unavailable(value), "{compiler}: {value}")
        };
        assert_eq!(arguments(&trace, "ignores")["used"], 3);
        right_or_absent(&arguments(&trace, "ignores")["unused"], 13);
        right_or_absent(&arguments(&trace, "overwrites")["first"], 23);
        right_or_absent(&arguments(&trace, "resets")["stale"], 13);
        right_or_absent(&arguments(&trace, "adjusts")["mode"], 7);
        assert_eq!(arguments(&trace, "scales")["factor"], 9);
        assert_eq!(arguments(&trace, "unwanted")["n"], 3);
        assert!(is_unavailable(result(&trace, "unwanted")), "{compiler}");
    }
}

#[test]
fn a_bad_string_gives_its_address_and_a_long_one_is_cut() {
    let trace = trace(&built("gcc -g unknown.c -o prog"), &["text"], &["./prog"]);
    let strings: Vec<&Value> =
        trace.of("call", "text").iter().map(|call| &call["args"]["s"]).collect();
    assert_eq!(
        strings,
        [&json!({"unavailable": "unreadable memory at 0x10"}), &json!("x".repeat(256) + "…")]
    );
}

#[test]
fn cpp_names_are_qualified_and_this_is_the_object() {
    for compiler in ["g++", "clang++-19"] {
        let scratch = built(&format!("{compiler} -g names.cpp -o prog"));
        let trace = scratch.trace(&["shop::*", "main::*", "--", "./prog"]);
        let (object, item) = trace.run.stdout.split_once(' ').unwrap();
        assert_eq!(
            arguments(&trace, "shop::Box<long>::Box"),
            &json!({"this": object, "content": 40})
        );
        assert_eq!(
            arguments(&trace, "shop::Box<long>::operator[]"),
            &json!({"this": object, "index": 2})
        );
        assert_eq!(arguments(&trace, "shop::label"), &json!({"stock": {"size": 2}, "item": item}));
        assert_eq!(result(&trace, "shop::label"), "7");
        assert_eq!(arguments(&trace, "shop::order")["pick"], "shop::Box<long>::operator[]");
        assert_eq!(result(&trace, "shop::order"), &json!([0, "none"]));
        assert!(called(&trace).contains("shop::Box<long>::~Box"));
        let lambda =
            called(&trace).into_iter().find(|name| name.ends_with("::operator()")).unwrap();
        assert_eq!(
            (&arguments(&trace, lambda)["n"], result(&trace, lambda)),
            (&json!(2), &json!(84))
        );
    }
}

#[test]
fn the_default_set_of_a_rust_program_is_its_own_code() {
    for (flags, closure) in [
        ("", "own::main::{{closure}}"),
        ("-C symbol-mangling-version=v0", "own::main::{closure#0}"),
    ] {
        let trace =
            trace(&built(&format!("rustc -g {flags} own.rs")), &["--no-libcalls"], &["./own"]);
        let own = [
            "main",
            "own::main",
            closure,
            "<i32 as own::Double>::double",
            "<own::Celsius as core::fmt::Display>::fmt",
        ];
        assert_eq!(called(&trace), own.into());
    }
}

#[test]
fn a_go_server_under_load_is_followed_by_goroutine() {
    let scratch = built("CGO_ENABLED=0 go build server.go");
    let trace = trace(&scratch, &[], &["./server"]);
    let paths: BTreeSet<String> = (0..40).map(|at| format!("/{}/{}", at / 10, at % 10)).collect();
    assert!(all_of(&trace, "main.greet", "path").iter().eq(&paths));
    assert!(called(&trace).contains("net/http.(*conn).serve"));
    assert!(!called(&trace).iter().any(|name| name.starts_with("runtime.")));

    let fetches = trace.of("call", "main.fetch");
    let goroutines: BTreeSet<_> =
        fetches.iter().map(|call| call["goroutine"].as_u64().unwrap()).collect();
    assert_eq!((goroutines.len(), trace.of("return", "main.fetch").len()), (4, 40));
    assert!(fetches.iter().all(|call| call["depth"] == fetches[0]["depth"]));
}

/// In C such a name would be that of a part of `main`.
#[test]
fn a_go_function_may_be_named_cold() {
    let trace = trace(&built("go build cold.go"), &["main.*"], &["./cold"]);
    assert_eq!(arguments(&trace, "main.apply")["step"], "main.cold");
    assert_eq!(result(&trace, "main.cold"), 4);
}

#[test]
fn the_go_runtime_is_refused_with_a_reason() {
    let explained = built("go build -o prog $ROOT/tests/cases/go_panics/main.go").callscope(&[
        "explain",
        "runtime.mallocgc",
        "-x",
        "prog",
        "--format",
        "json",
    ]);
    let row: Value = serde_json::from_str(&explained.stdout).unwrap();
    assert_eq!((explained.status, &row["reason"]), (1, &json!("unsafe-to-probe")));
}

#[test]
fn signatures_are_written_in_the_functions_language() {
    let scratch = built(
        "go build -o go $ROOT/tests/cases/go_values/main.go \
         && rustc -g --crate-name prog -o rust $ROOT/tests/cases/rust_values/main.rs",
    );
    for (program, function, signature) in [
        ("go", "main.t_error", "func main.t_error(n int) (int, error)"),
        ("rust", "prog::t_generic", "fn prog::t_generic(value: [u8; 4]) -> [u8; 4]"),
    ] {
        let row = scratch.callscope(&["list", function, "-x", program, "--format", "json"]).ok();
        assert_eq!(serde_json::from_str::<Value>(&row).unwrap()["signature"], signature);
    }
}

#[test]
fn the_go_cases_pass_with_a_current_release() {
    let Some(go) = current_go() else { return };
    let folder = go.parent().unwrap().display();
    Scratch::empty()
        .sh(&format!("cd $ROOT/tests/cases && PATH={folder}:$PATH ../run-cases callscope . go_*"));
}

/// Debian's gold is optimised C++, with its debug info in another package.
#[test]
fn a_distributions_cpp_program_shows_its_strings() {
    let scratch = built("gcc -c -fPIC unknown.c");
    let link = ["sh", "-c", "ld.gold -shared unknown.o -o linked.so && cksum linked.so"];
    let trace = trace(&scratch, &["*gold!*"], &link);
    assert!(all_of(&trace, "gold::File_read::open", "name").contains("unknown.o"));
    assert!(all_of(&trace, "gold::Output_section::Output_section", "name").contains(".text"));
}

#[test]
fn a_python_extension_is_traced_when_it_is_loaded() {
    let script = "import json; print(json.loads('[1]'))";
    let trace = trace(&Scratch::empty(), &["_json*!*"], &["/usr/bin/python3", "-c", script]);
    assert_eq!(trace.of("return", "PyInit__json").len(), 1);
}
