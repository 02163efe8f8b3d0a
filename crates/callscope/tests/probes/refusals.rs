//! Each probe that cannot be placed gets its own reason and a next step.

use callscope_testkit::Scratch;

use crate::Program;

/// Checks `explain`'s answer, and that its message and remedy hold `words`.
#[track_caller]
fn explained(program: &Program, probe: &str, reason: &str, words: &str) -> String {
    let (status, rows) = program.ask("explain", probe);
    let [row] = &rows[..] else { panic!("{probe}: {rows:?}") };
    let [message, remedy] = ["message", "remedy"].map(|field| row[field].as_str().expect(field));
    assert_eq!(
        (status, row["probeable"].as_bool(), row["reason"].as_str()),
        (1, Some(false), Some(reason)),
        "{row}"
    );
    assert!(!remedy.is_empty() && format!("{message}; {remedy}").contains(words), "{row}");
    message.to_owned()
}

/// Also checks that a trace stops for the same reason, before the program runs.
#[track_caller]
fn refused(program: &Program, probe: &str, reason: &str, words: &str) {
    let message = explained(program, probe, reason, words);
    let run = program.scratch.callscope(&["trace", probe, "--", "./prog"]);
    assert_eq!((run.status, run.stdout.as_str()), (125, ""), "{probe}: {}", run.stderr);
    assert!(run.stderr.contains(&message), "{probe}: {}", run.stderr);
}

#[test]
fn a_place_that_does_not_exist_is_refused_with_the_nearest_that_do() {
    let program = Program::shop("gcc -O0");
    let comment = program.line("shop.c", "comment");
    let around = format!("shop.c:{} and shop.c:{}", comment - 1, comment + 1);
    for (probe, reason, words) in [
        ("chrage", "not-found", "did you mean charge?"),
        ("discuont", "not-found", "did you mean discount?"),
        ("qqqqqq", "not-found", "no function in prog or its libraries"),
        ("pthread_cond_*", "not-found", "'libc.so.6!pthread_cond_*'"),
        ("libq!main", "not-found", "did you mean libc"),
        ("prog!printf", "not-found", "prog imports printf from libc.so.6"),
        ("till", "not-found", "a variable, not a function"),
        ("shop.c", "not-found", "'*@shop.c'"),
        ("charge@other.c", "not-found", "there are some in shop.c"),
        ("shpo.c:40", "not-found", "did you mean shop.c?"),
        ("0x10", "not-found", "holds the address 0x10"),
        (&format!("shop.c:{comment}"), "no-code-at-line", &around),
        ("charge:3", "no-code-at-line", "charge:2 and charge:4"),
        ("charge:500", "no-code-at-line", "nearest line that works is charge:10"),
        ("charge;nothing", "no-code-at-line", "matches the pattern"),
        ("half+2", "not-instruction-boundary", "half+0x1 or half+0x4"),
        ("half+4000", "not-instruction-boundary", "past the end"),
        ("discount%return", "inlined", "only inlined, at 2 places"),
    ] {
        refused(&program, probe, reason, words);
    }
}

#[test]
fn a_capture_that_makes_no_sense_is_refused_with_what_would() {
    let program = Program::shop("gcc -O0");
    for (probe, words) in [
        ("charge cuont", "did you mean count?"),
        ("charge item->prise", "price, kind, label, small, delta, weight, bytes, sizes, next, tax"),
        ("charge count->x", "`int` has no member `x`"),
        ("charge *count", "not a pointer"),
        ("charge count:string", "not a string"),
        ("charge @nothing", "no symbol"),
        ("charge ((struct itme *)item)->price", "no type `struct itme`"),
        ("fill *opaque", "cast the pointer"),
        ("rest%return $retval", "returns nothing"),
        ("charge:2 $retval", "%return"),
        ("charge if item->kind == TOLL", "did you mean TOOL"),
        ("charge if item->label", "not an integer"),
        ("charge if total > 0", "cannot be read here"),
        (r#"charge if count == "3""#, "is not text"),
        (r#"greet if name < "b""#, "no order"),
        (r#"greet if name ~ "*a""#, "at the end"),
        ("greet if $comm == prog", "in quotes"),
    ] {
        refused(&program, probe, "bad-capture", words);
    }
}

#[test]
fn missing_debug_info_is_told_from_that_of_another_build() {
    let program = Program::build("gcc shop.c -o prog");
    for probe in ["charge:2", "shop.c:44", "charge count", "charge $vars", "charge@shop.c"] {
        refused(&program, probe, "no-debug-info", "prog has no debug info; build it with -g");
    }
    program.scratch.sh("gcc -g -O1 shop.c -o prog.debug && gcc -g shop.c -o prog &&
         objcopy --strip-debug --add-gnu-debuglink=prog.debug prog && echo >> prog.debug");
    refused(&program, "charge:2", "no-debug-info", "prog.debug is the debug info of another build");
    let run = program.scratch.callscope(&["vars", "main", "-x", "/bin/cat"]);
    assert_eq!(run.status, 125);
    assert!(run.stderr.contains("coreutils-dbgsym"), "{}", run.stderr);
}

#[test]
fn the_names_that_the_compiler_and_the_linker_hide_are_explained() {
    let linked = Program::linked("-g -O2");
    explained(&linked, "guarded.cold", "not-found", "probe `guarded`");
    linked.scratch.sh("rm libown.so");
    explained(&linked, "in_library", "not-found", "a library that cannot be found");
    explained(&Program::linked("-s"), "twin", "not-found", "stripped");
    let shapes = Program::build("g++ -g shapes.cpp -o prog");
    explained(&shapes, "measure", "not-found", "did you mean geo::measure?");
    explained(&shapes, "geo::Shape::scale(long)", "not-found", "geo::Shape::scale(int)");
}

#[test]
fn triggers_and_excludes_must_be_functions() {
    let program = Program::shop("gcc -O0");
    for (args, words) in [
        (&["-t", "charge:2"][..], "cannot be a trigger"),
        (&["-t", "discount"], "cannot be a trigger"),
        (&["-t", "charge%return if %rax > 0"], "before its result is known"),
        (&["-e", "charge:2"], "cannot be an exclude"),
        (&["charge", "-e", "ch*"], "is excluded"),
    ] {
        let run = program.scratch.callscope(&[&["trace"], args, &["--", "./prog"]].concat());
        assert!(run.status == 125 && run.stderr.contains(words), "{args:?}: {run:?}");
    }
}

#[test]
fn bad_input_gets_one_clear_message() {
    let program = Program::shop("gcc -O0");
    program.scratch.sh("head -c 3000 prog > cut");
    for (args, words) in [
        (&["list", "main", "-x", "absent"][..], "absent"),
        (&["lines", "main", "-x", "shop.c"], "not an ELF"),
        (&["vars", "main", "-x", "cut"], "truncated"),
        (&["explain", "main", "-p", "4194305"], "no process 4194305"),
        (&["lines", "charge_item"], "-x FILE"),
        (&["lines", "chrage", "-x", "prog"], "did you mean charge?"),
        (&["explain", "charge item->", "-x", "prog"], "charge item->\n               ^"),
    ] {
        let run = program.scratch.callscope(args);
        assert!(run.status == 125 && run.stderr.contains(words), "{args:?}: {run:?}");
    }
    assert_eq!(program.ask("list", "chrage").0, 1);
}

#[test]
fn a_program_that_lacks_a_library_is_said_not_to_have_loaded() {
    let scratch = Scratch::empty();
    scratch.write("main.c", "int main(void) { return 0; }");
    scratch
        .sh("gcc -shared main.c -o libgone.so && gcc main.c -Wl,--no-as-needed -L. -lgone -o prog");
    let run = scratch.shell("callscope trace main.c:1 -- ./prog");
    assert_eq!(run.status, 127);
    assert!(run.stderr.contains("none of the program's own files was loaded"), "{}", run.stderr);
}
