//! `if` on probes and triggers.

use serde_json::{Value, json};

use crate::{COMPILERS, Program, calls, column};

/// One argument of each call that a probe lets through.
#[track_caller]
fn passing(program: &Program, probe: &str, argument: &str) -> Value {
    column(&program.args("call", probe), argument)
}

#[test]
fn integers_enums_and_pointers_are_compared_as_in_c() {
    let program = Program::shop("gcc -O2");
    for (condition, rounds) in [
        ("round > 100", json!([200, 300])),
        ("round % 200 == 100 && !(round & 8)", json!([100])),
        ("-round < -250 || round == 0x64", json!([100, 300])),
        ("round == LAST_ROUND", json!([300])),
        ("item == NULL", json!([200])),
        ("item->kind == TOOL", json!([100])),
        ("FRUIT == item->kind", json!([300])),
        ("item->delta < 0", json!([100])),
        ("item->tax == &half", json!([100])),
        ("item->next", json!([100])),
        ("!item || item->price < 20", json!([200, 300])),
        ("item->label.code[0] == 'P'", json!([300])),
        ("(unsigned)round > -1", json!([])),
    ] {
        assert_eq!(
            passing(&program, &format!("visit if {condition}"), "round"),
            rounds,
            "{condition}"
        );
    }
}

#[test]
fn text_is_compared_whole_or_by_its_start() {
    let program = Program::shop("gcc -O2");
    for (condition, counts) in [
        (r#"name == "ada""#, json!([5])),
        (r#"name != "ada""#, json!([2, 0])),
        (r#"name ~ "ada*""#, json!([5, 2])),
        (r#"name[:4] == "adam" || count == 5"#, json!([5, 2])),
        (r#"$comm == "prog" && count"#, json!([5, 2])),
        (r#"$comm == "pro""#, json!([])),
        (r#"$comm ~ "pro*""#, json!([5, 2, 0])),
    ] {
        assert_eq!(
            passing(&program, &format!("greet if {condition}"), "count"),
            counts,
            "{condition}"
        );
    }
    assert_eq!(
        passing(&program, r#"visit code=item->label.code if code == "P1""#, "round"),
        json!([300])
    );
}

#[test]
fn a_line_fires_only_while_its_condition_holds() {
    for compiler in COMPILERS {
        let program = Program::shop(compiler);
        let hits = program.args("hit", &format!("{} till if till > 100", program.at("till")));
        assert_eq!(hits, [json!({"till": 161})]);
    }
}

#[test]
fn a_condition_on_the_result_hides_the_whole_call() {
    let program = Program::shop("gcc -O2");
    assert_eq!(program.trace(&["fill%return if $retval < 0"]).outline(), [">fill", "<fill"]);
    assert_eq!(passing(&program, "fill%return if $retval < 0", "room"), json!([2]));
    assert_eq!(passing(&program, "greet if count > 0 && $retval != 3", "count"), json!([2]));
    assert_eq!(passing(&program, "greet%return if count == 5", "count"), json!([5]));
}

#[test]
fn a_return_probe_of_a_function_that_ends_in_a_tail_call_still_has_its_condition() {
    let program = Program::build("gcc -g -O2 relay.c -o prog");
    assert_eq!(passing(&program, "relay%return if last == 7 && $retval > 0", "a"), json!([1]));
    assert_eq!(passing(&program, "relay%return if a == 2", "last"), json!([8]));
}

#[test]
fn probes_of_one_function_add_up() {
    let program = Program::shop("gcc -O2");
    let rounds = |probes: &[&str]| {
        let trace = program.trace(probes);
        column(trace.of("call", "visit").into_iter().map(|call| &call["args"]), "round")
    };
    // The first condition follows a null pointer in the call that the second wants.
    assert_eq!(rounds(&["visit if item->price == 40", "visit if round == 200"]), json!([100, 200]));
    assert_eq!(
        rounds(&["visit if round == 100", "visit%return if $retval == 10"]),
        json!([100, 300])
    );
    assert_eq!(rounds(&["visit if round == 100", "vis*"]), json!([100, 200, 300]));
}

#[test]
fn a_trigger_opens_only_when_its_condition_holds() {
    let program = Program::shop("gcc -O0");
    let trace = program.trace(&["-t", "visit if item->price == 10"]);
    assert_eq!(trace.outline(), [">visit", " >half", " <half", "<visit"]);
    assert_eq!(trace.of("call", "half")[0]["args"]["amount"], 300);
    // Inside another trigger, its other calls are ordinary ones.
    let trace = program.trace(&["-t", "main", "-t", "visit if item->price == 10", "main", "visit"]);
    assert_eq!(calls(&trace), json!(["main", "visit", "visit", "visit"]));
}

#[test]
fn library_functions_and_cpp_types_take_conditions() {
    let linked = Program::linked("-g -O0");
    assert_eq!(linked.trace(&["malloc if $arg1 == 4321"]).of("call", "malloc").len(), 1);
    let shapes = Program::build("g++ -g -O0 shapes.cpp -o prog");
    assert_eq!(
        passing(&shapes, "geo::measure if unit == Unit::Foot", "lengths"),
        json!([[5, 6, 7]])
    );
    assert_eq!(passing(&shapes, r#"geo::measure if name == "short""#, "lengths"), json!([[1, 2]]));
}

#[test]
fn registers_and_typed_captures_mean_the_same_in_a_condition_as_when_shown() {
    let scratch = callscope_testkit::Scratch::empty();
    let events = |kind, probe| {
        let trace = scratch.trace(&[probe, "--", "/bin/echo", "hi"]);
        Vec::from_iter(trace.of(kind, "write").into_iter().map(|event| event["args"].clone()))
    };
    assert_eq!(events("return", "libc!write%return r=%ax:u32 if r == 3"), [json!({"r": 3})]);
    assert_eq!(events("return", "libc!write%return r=%ax if r == 4"), [] as [Value; 0]);
    assert_eq!(events("return", "libc!write%return n=$arg3:u32 if n == 3"), [json!({"n": 3})]);
    assert_eq!(events("call", "libc!write v=+0(%si):u8 if v == 104")[0]["v"], 104);
    assert_eq!(events("call", "libc!write s=+0(%si):string if s ~ \"hi*\"").len(), 1);
    assert_eq!(events("call", "libc!wr[ai]te if 1 + (int *)16 == 20").len(), 1);
}

#[test]
fn an_argument_register_is_kept_for_the_return() {
    let trace = Program::shop("gcc -O2").trace(&["libc!malloc%return n=$arg1:u64"]);
    let asked = column(trace.of("call", "malloc").into_iter().map(|call| &call["args"]), "size");
    let kept = column(trace.of("return", "malloc").into_iter().map(|end| &end["args"]), "n");
    assert!(asked != json!([]) && asked == kept, "{asked} {kept}");
}

#[test]
fn in_a_recording_a_condition_on_an_absent_value_never_holds() {
    let Program { scratch, .. } = Program::shop("gcc -O2");
    scratch.sh("callscope record -- ./prog");
    let calls = |test| scratch.sh(&format!("callscope replay trace.callscope 'main if {test}'"));
    assert!(calls("1 == 1").contains("main(") && !calls("nosuch != \"x\"").contains("main("));
}
