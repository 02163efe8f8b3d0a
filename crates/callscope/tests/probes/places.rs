//! Lines, offsets and inlined calls.

use serde_json::json;

use crate::{COMPILERS, Program, calls, column, is_unavailable};

#[test]
fn a_line_fires_once_each_time_it_runs() {
    for compiler in COMPILERS {
        let program = Program::shop(compiler);
        let line = program.line("shop.c", "loop");
        let relative = line - (program.line("shop.c", "charge") - 1);
        for place in
            [format!("shop.c:{line}"), format!("charge:{relative}"), "charge;total+=*".to_owned()]
        {
            let trace = program.trace(&[&format!("{place} i")]);
            let hits = trace.of("hit", "charge");
            assert_eq!(
                column(hits.iter().copied(), "line"),
                json!([line, line, line, line]),
                "{place}"
            );
            assert!(hits[0]["file"].as_str().expect("a file").ends_with("/shop.c"));
            for (hit, expected) in hits.iter().zip([0, 1, 2, 0]) {
                let i = &hit["args"]["i"];
                assert!(*i == expected || compiler.ends_with("O2") && is_unavailable(i), "{i}");
            }
        }
    }
}

#[test]
fn every_line_of_a_function_is_probed_in_its_call() {
    let program = Program::shop("gcc -O0");
    let trace = program.trace(&["charge if count == 1", "charge:* if count == 1"]);
    let first = program.line("shop.c", "charge") as u64 - 1;
    let hits = trace.of("hit", "charge");
    let mut offsets: Vec<u64> =
        hits.iter().map(|hit| hit["line"].as_u64().expect("a line") - first).collect();
    assert!(hits.iter().all(|hit| hit["depth"] == 1));
    offsets.retain(|offset| *offset != 4);
    assert_eq!(offsets, [0, 1, 2, 5, 7, 8, 9, 10]);
}

#[test]
fn a_capture_that_is_out_of_scope_on_some_lines_is_unavailable_there() {
    let program = Program::shop("gcc -O0");
    let trace = program.trace(&["charge:* i"]);
    let at = |tag| {
        trace.events.iter().find(|hit| hit["line"] == program.line("shop.c", tag)).expect("a hit")
    };
    assert_eq!(at("loop")["args"]["i"], 0);
    assert!(is_unavailable(&at("till")["args"]["i"]));
}

#[test]
fn inlined_calls_are_hits_with_their_parameters() {
    for compiler in COMPILERS {
        let program = Program::shop(compiler);
        let trace = program.trace(&["discount"]);
        let hits = trace.of("hit", "discount");
        let [first, second] = ["first", "second"].map(|tag| program.line("shop.c", tag));
        assert_eq!(column(hits.iter().copied(), "line"), json!([first, first, second]));
        assert_eq!(column(hits.iter().map(|hit| &hit["args"]), "percent"), json!([10, 10, 50]));
        // Every inlined copy of a line is covered.
        let copies = program.args("hit", &format!("{} amount", program.at("discount")));
        assert_eq!(column(&copies, "amount"), json!([61, 5, 66]));
    }
}

#[test]
fn a_glob_takes_real_calls_only_unless_there_are_none() {
    let program = Program::shop("gcc -O2");
    assert!(program.trace(&["*"]).of("hit", "discount").is_empty());
    assert_eq!(program.trace(&["disc*"]).of("hit", "discount").len(), 3);
}

#[test]
fn an_offset_or_an_address_is_one_instruction() {
    let program = Program::shop("gcc -O0");
    let entry = program.rows("list", "half")[0]["address"].as_str().expect("an address").to_owned();
    let entry = u64::from_str_radix(&entry[2..], 16).expect("hexadecimal");
    // `push %rbp` takes one byte.
    for place in
        ["half+1".to_owned(), format!("{:#x}", entry + 1), format!("prog!{:#x}", entry + 1)]
    {
        let hits = program.args("hit", &format!("{place} %edi"));
        assert_eq!(column(&hits, "%edi"), json!([40, 41, 42, 10, 100, 200, 300]), "{place}");
    }
    assert_eq!(calls(&program.trace(&[&format!("{entry:#x} if amount == 10")])), json!(["half"]));
}

#[test]
fn the_same_probe_twice_fires_once() {
    let program = Program::shop("gcc -O2");
    let place = program.at("till");
    assert_eq!(program.trace(&[&place, &place]).of("hit", "charge").len(), 2);
}
