//! Which functions a name, a glob or no probe at all stands for.

use serde_json::{Value, json};

use crate::{Program, calls, column};

fn functions(program: &Program, probe: &str) -> Vec<String> {
    let rows = program.rows("list", probe);
    let mut names: Vec<String> =
        rows.iter().map(|row| row["function"].as_str().expect("a name").into()).collect();
    names.sort();
    names
}

fn has(list: &Value, item: impl Into<Value>) -> bool {
    list.as_array().expect("a list").contains(&item.into())
}

#[test]
fn the_default_set_is_the_programs_own_code_and_its_library_calls() {
    let program = Program::linked("-g -O0");
    let called = calls(&program.trace(&[]));
    assert_eq!(called[0], "main");
    assert!(
        ["twin", "in_library", "strlen", "malloc"].iter().all(|name| has(&called, *name)),
        "{called}"
    );
    assert!(!called.to_string().contains("\"_") && !has(&called, "choose"), "{called}");
    let own = calls(&program.trace(&["--no-libcalls"]));
    assert!(has(&own, "in_library") && !has(&own, "malloc"), "{own}");
}

#[test]
fn a_glob_stays_out_of_system_libraries_and_a_name_does_not() {
    let program = Program::linked("-g -O0");
    assert_eq!(functions(&program, "in*"), ["in_library"]);
    assert_eq!(functions(&program, "libown!*"), ["in_library"]);
    assert_eq!(functions(&program, "*@other.c"), ["from_other_file", "twin"]);
    assert!(functions(&program, "libc.so*!getppi?").contains(&"getppid".to_owned()));
    assert_eq!(program.rows("list", "getppid")[0]["object"], "libc.so.6");
}

#[test]
fn excludes_leave_out_functions_files_and_libraries() {
    let program = Program::linked("-g -O0");
    let args =
        ["-e", "libc.so*!*", "-e", "*@other.c", "-e", "spl?t", "-e", "alias", "-e", "chosen"];
    assert_eq!(calls(&program.trace(&args)), json!(["main", "twin", "guarded", "in_library"]));
}

#[test]
fn statics_of_one_name_are_all_probed_unless_a_file_is_given() {
    let program = Program::linked("-g -O0");
    assert_eq!(program.args("call", "twin"), [json!({"n": 1}), json!({"wide": 2})]);
    assert_eq!(program.args("call", "twin@other.c"), [json!({"wide": 2})]);
}

#[test]
fn an_alias_is_one_function_under_the_name_asked_for() {
    let program = Program::linked("-g -O0");
    assert_eq!(calls(&program.trace(&["alias"])), json!(["alias"]));
    assert_eq!(calls(&program.trace(&["original", "alias"])), json!(["original"]));
}

#[test]
fn an_ifunc_is_its_implementation_and_never_its_resolver() {
    for flags in ["-g -O0", "-g -O2", "-g -O2 -fno-pie -no-pie"] {
        let program = Program::linked(flags);
        let trace = program.trace(&["dispatched"]);
        assert_eq!(trace.outline(), [">dispatched", "<dispatched"], "{flags}");
        assert_eq!(
            (&trace.events[0]["args"], &trace.events[1]["value"]),
            (&json!({"n": 1}), &json!(101))
        );
        let lengths = program.trace(&["strlen if s == \"./prog\""]);
        assert!(has(&column(lengths.of("return", "strlen"), "value"), 6), "{flags}");
    }
}

#[test]
fn a_split_function_is_never_counted_twice() {
    let program = Program::linked("-g -O2");
    let symbols = program.scratch.sh("nm prog");
    assert!(symbols.contains("split.part.0") && symbols.contains("guarded.cold"), "{symbols}");
    // By name, each of the four calls is one call or one hit.
    let named = program.trace(&["split"]);
    assert_eq!((named.of("call", "split").len(), named.of("hit", "split").len()), (2, 2));
    assert_eq!(column(named.of("return", "split"), "value"), json!([0, 1]));
    // A glob sees the two real calls, and the one inlined call that reaches the part.
    let outline = program.trace(&["spl?t"]).outline();
    assert_eq!(outline, [">split", "<split"].repeat(3));
    assert_eq!(functions(&program, "guarded*"), ["guarded"]);
}

#[test]
fn a_stripped_program_has_main_and_names_made_of_offsets() {
    let program = Program::linked("-O0 -s");
    let trace = program.trace(&["--no-libcalls"]);
    let called = calls(&trace);
    assert_eq!(called[0], "main");
    let unnamed = called[1].as_str().expect("a name");
    assert!(unnamed.starts_with("prog+0x"), "{called}");
    assert_eq!(
        (&trace.events[0]["args"], trace.of("return", "main")[0].get("value")),
        (&json!({}), None)
    );
    let again = program.trace(&[&format!("{unnamed} %edi $retval:s32")]);
    assert_eq!(column(&again.events[..2], "args"), json!([{"%edi": 1}, {"$retval": 101}]));
}

#[test]
fn cpp_names_match_with_or_without_templates_and_parameters() {
    for compiler in ["g++", "clang++-19"] {
        let program = Program::build(&format!("{compiler} -g -O0 shapes.cpp -o prog"));
        for (probe, expected) in [
            ("geo::Shape::scale", &["geo::Shape::scale"; 2][..]),
            ("geo::Shape::scale(int)", &["geo::Shape::scale"]),
            ("geo::Shape::scale(char const *) const", &["geo::Shape::scale"]),
            ("geo::Shape::operator()", &["geo::Shape::operator()"]),
            ("geo::Shape::operator*", &["geo::Shape::operator()", "geo::Shape::operator<"]),
            ("geo::larger", &["geo::larger<int>", "geo::larger<long>"]),
            ("geo::larger<long>", &["geo::larger<long>"]),
            ("hidden", &["(anonymous namespace)::hidden"]),
            ("_ZN3geo5Shape5scaleEi", &["geo::Shape::scale"]),
        ] {
            assert_eq!(functions(&program, probe), expected, "{compiler}");
        }
    }
}

#[test]
fn rust_names_match_in_both_manglings_and_open_globs_leave_out_std() {
    for flags in ["", "-C symbol-mangling-version=v0"] {
        let program =
            Program::build(&format!("rustc -g {flags} --crate-name prog stock.rs -o prog"));
        assert_eq!(functions(&program, "prog::label"), ["prog::label"]);
        assert_eq!(functions(&program, "prog::same").len(), 2);
        assert_eq!(
            functions(&program, "prog::Shelf::restock"),
            ["<prog::Shelf as prog::Restock>::restock"]
        );
        assert!(functions(&program, "*").iter().all(|name| !name.starts_with("std::")));
        assert!(!functions(&program, "std::rt::*").is_empty());
    }
}

#[test]
fn go_methods_match_and_the_runtime_is_left_out() {
    let program = Program::build("go build -o prog stock.go");
    for probe in ["main.(*Shelf).Restock", "main.Shelf.Restock", "main.*Restock"] {
        assert_eq!(functions(&program, probe), ["main.(*Shelf).Restock"]);
    }
    assert!(functions(&program, "*").iter().all(|name| !name.starts_with("runtime.")));
    let (status, rows) = program.ask("explain", "runtime.morestack.abi0");
    assert_eq!((status, &rows[0]["reason"]), (1, &json!("unsafe-to-probe")));
}
