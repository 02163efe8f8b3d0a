//! The printers and the statistics, on made-up streams whose times are exact.

use std::cell::RefCell;
use std::io::{self, Write};
use std::rc::Rc;

use callscope_model::{Consumer, Value};
use callscope_report::profile::{Column, Grouping, Key, Profile, Row, Table};
use callscope_report::{Format, Style, json_value, printer, text_value};
use callscope_testkit::Script;
use callscope_tree::{Builder, Filter};

const STACK: u64 = 0x7ffd_0000_0000;
const SIGNAL_STACK: u64 = 0x5555_0000_0000;

#[derive(Clone, Default)]
struct Shared(Rc<RefCell<Vec<u8>>>);

impl Write for Shared {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.borrow_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Also checks that flushing after every record changes nothing.
fn print(script: &Script, format: Format, style: Style) -> String {
    let [whole, flushed] = [usize::from(u16::MAX), 1].map(|batch| {
        let output = Shared::default();
        let mut builder =
            Builder::new(printer(format, Box::new(output.clone()), style), Filter::default());
        script.play_in_batches(&mut builder, batch, |builder| builder.flush().unwrap());
        builder.finish().unwrap();
        String::from_utf8(output.0.take()).unwrap()
    });
    assert_eq!(whole, flushed);
    whole
}

fn sample() -> Script {
    let mut script = Script::default();
    script.call("main", STACK, 2).wait(1000).leaf("a\x1b[2J", STACK - 64, -3).hit(
        "main",
        STACK - 32,
        4,
    );
    script.call("b", STACK - 64, 5).leaf("k_open", u64::MAX, -2).land(STACK - 56).wait(800);
    script.ret("main", STACK, 0).lose(3);
    script
}

#[test]
fn tree_layout() {
    let expected = r"      TIME  DURATION  THREAD
  0.000000            prog/100  main(n=2) {
  0.000001     10 ns  prog/100    a\x1b[2J(n=-3) = -3
  0.000001            prog/100    @ main(n=4) at main.c:7
  0.000001            prog/100    b(n=5) {
  0.000001     10 ns  prog/100      [k] k_open(n=-2) = -2 ENOENT
  0.000001     30 ns  prog/100    } b <unwound>
  0.000001    1.9 us  prog/100  } main = 0
  0.000001            prog/100  !! 3 events lost
";
    assert_eq!(print(&sample(), Format::Tree, Style::default()), expected);
}

#[test]
fn colours_take_no_columns_and_mark_the_kernel() {
    let narrow = Style { width: Some(62), ..Style::default() };
    let coloured = print(&sample(), Format::Tree, Style { colour: true, ..narrow });
    assert!(coloured.contains("\x1b[35mk_open"));
    let uncoloured = String::from_iter(
        coloured.split('\x1b').map(|run| run.split_once('m').map_or(run, |run| run.1)),
    );
    assert_eq!(uncoloured, print(&sample(), Format::Tree, narrow));
    assert_eq!(uncoloured.lines().map(|line| line.chars().count()).max(), Some(62));
}

#[test]
fn stap_layout() {
    let expected = r"     0 prog(100): ->main n=0x2
     1 prog(100):  ->a\x1b[2J n=0xfffffffffffffffd
     1 prog(100):  <-a\x1b[2J return=0xfffffffffffffffd
     1 prog(100):  --main:7 n=0x4
     1 prog(100):  ->b n=0x5
     1 prog(100):   ->k_open n=0xfffffffffffffffe
     1 prog(100):   <-k_open return=-2 ENOENT
     1 prog(100):  <-b <unwound>
     1 prog(100): <-main return=0x0
     0 prog(100): !! 3 events lost
";
    assert_eq!(print(&sample(), Format::Stap, Style::default()), expected);
}

#[test]
fn json_fields() {
    let text = print(&sample(), Format::Json, Style::default());
    let events: Vec<serde_json::Value> = text.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(events[1]["function"], "a\x1b[2J");
    assert_eq!((&events[3]["file"], &events[3]["line"]), (&"/src/main.c".into(), &7.into()));
    let kernel_return = serde_json::json!({
        "event": "return", "time_ns": 1070, "pid": 100, "tid": 100, "comm": "prog",
        "function": "k_open", "object": "vmlinux", "space": "kernel", "depth": 2,
        "duration_ns": 10, "value": -2, "errno": "ENOENT", "args": {},
    });
    assert_eq!(events[6], kernel_return);
    assert_eq!(events[9]["count"], 3);
    let summary =
        serde_json::json!({"event": "summary", "calls": 4, "lost": 3, "probed": 4, "skipped": []});
    assert_eq!(events[10..], [summary]);
}

#[test]
fn values_in_text_and_in_json() {
    let text = |bytes: &[u8], cut| Value::Text { bytes: bytes.to_vec(), cut };
    let cases = [
        (Value::Signed(i128::MIN), "-170141183460469231731687303715884105728", None),
        (Value::Unsigned(u128::MAX), "340282366920938463463374607431768211455", None),
        (Value::Single(0.1), "0.1", None),
        (Value::Double(-1e300), "-1e300", None),
        (Value::Double(f64::NEG_INFINITY), "-inf", Some(r#""-inf""#)),
        (Value::Char(39), r"39 '\''", Some("39")),
        (Value::Octal(0o644), "0644", Some("420")),
        (Value::Null, "NULL", Some("null")),
        (Value::Pointer(0xa0), "0xa0", Some(r#""0xa0""#)),
        (
            text(b"\"\xff\x7f\xc2\x9b", false),
            r#""\"\xff\x7f\u{9b}""#,
            Some("\"\\\"\u{fffd}\\u007f\\u009b\""),
        ),
        (text(&"aé".as_bytes()[..2], true), r#""a…""#, None),
        (
            Value::List { items: vec![Value::Bool(true)], cut: true },
            "[true, …]",
            Some(r#"[true,"…"]"#),
        ),
        (
            Value::Struct(vec![("x".into(), Value::Unavailable("gone".into()))]),
            "{x=<unavailable: gone>}",
            Some(r#"{"x":{"unavailable":"gone"}}"#),
        ),
    ];
    for (value, text, json) in cases {
        let written = [text_value, json_value].map(|write| {
            let mut out = Vec::new();
            write(&mut out, &value);
            String::from_utf8(out).unwrap()
        });
        assert_eq!(written, [text, json.unwrap_or(text)]);
    }
}

/// The text of each line, without the header and the columns.
fn tree_text(script: &Script, style: Style) -> Vec<String> {
    print(script, Format::Tree, style).lines().skip(1).map(|line| line[32..].to_owned()).collect()
}

#[test]
fn a_long_run_keeps_its_start_its_end_and_its_errors() {
    let mut script = Script::default();
    (0..1000).chain([-1]).chain(0..33).for_each(|n| _ = script.leaf("a", STACK, n));
    let lines = tree_text(&script, Style::default());
    let middle = [
        "a(n=31) = 31",
        "... 967 more such calls, the longest 10 ns",
        "a(n=999) = 999",
        "a(n=-1) = -1",
    ];
    assert_eq!(lines[31..35], middle);
    assert_eq!(lines.len(), 35 + 33);
    assert_eq!(tree_text(&script, Style { unfolded: true, ..Style::default() }).len(), 1034);
}

#[test]
fn calls_with_callees_fold_only_if_those_are_the_same() {
    let mut script = Script::default();
    for n in 0..3000 {
        script.call("outer", STACK, n);
        (0..40).for_each(|n| _ = script.leaf("inner", STACK - 64, n));
        script.leaf(if n == 2000 { "odd" } else { "usual" }, STACK - 64, n).ret("outer", STACK, n);
    }
    let lines = tree_text(&script, Style::default());
    let outer = lines.iter().filter(|line| line.starts_with("outer") || line.starts_with("..."));
    let outer = Vec::from_iter(outer.map(|line| line.split([',', ')']).next().unwrap()));
    assert_eq!(
        outer[31..36],
        ["outer(n=31", "... 1", "outer(n=1999", "outer(n=2000", "outer(n=2001"]
    );
    assert_eq!(outer[67..], ["... 966 more such calls", "outer(n=2999"]);
    // Each call that is shown has its braces, 33 inner calls, their fold and one more call.
    assert_eq!(lines.len(), 67 * 37 + 2);
}

#[test]
fn a_call_that_blocks_is_shown_at_once_and_replays_the_same() {
    let output = Shared::default();
    let sink = printer(Format::Tree, Box::new(output.clone()), Style::default());
    let mut builder = Builder::new(sink, Filter::default());
    let mut script = Script::default();
    script.call("wait", STACK, 1).play(&mut builder);
    callscope_testkit::wait_until("the call", || {
        builder.flush().unwrap();
        output.0.borrow().ends_with(b"wait(n=1) {\n")
    });
    script.wait(2_000_000_000).ret("wait", STACK, 0);
    assert_eq!(tree_text(&script, Style::default()), ["wait(n=1) {", "} wait = 0"]);
}

fn rows(script: &Script, grouping: Grouping) -> Vec<Row> {
    let mut profile = Profile::new(grouping);
    let mut builder = Builder::new(&mut profile, Filter::default());
    script.play(&mut builder);
    builder.finish().unwrap();
    profile.rows()
}

fn totals(script: &Script, grouping: Grouping) -> Vec<String> {
    let describe =
        |row: Row| format!("{} {} {} {}", row.function, row.calls, row.total.0, row.own.0);
    rows(script, grouping).into_iter().map(describe).collect()
}

/// `a` recurses in one thread while another thread calls it too.
fn recursion() -> Script {
    let mut script = Script::default();
    script
        .call("a", STACK, 0)
        .call("a", STACK - 64, 0)
        .on(101)
        .leaf("a", SIGNAL_STACK, 0)
        .on(Script::PID);
    script.leaf("b", STACK - 128, 0).ret("a", STACK - 64, 0).ret("a", STACK, 0);
    script
}

#[test]
fn recursion_counts_once_and_each_thread_counts() {
    assert_eq!(totals(&recursion(), Grouping::Functions), ["a 3 80 70", "b 1 10 10"]);
    let a = &rows(&recursion(), Grouping::Functions)[0];
    assert_eq!(
        [a.min, a.mean, a.p50, a.p99, a.max, a.probes].map(|it| it.0),
        [10, 43, 50, 70, 70, 6]
    );
}

#[test]
fn callers_and_callees() {
    let is_a = || Box::new(|function: &callscope_model::Function| &*function.name == "a");
    assert_eq!(
        totals(&recursion(), Grouping::CallersOf(is_a())),
        ["(top level) 2 80 30", "a 1 50 40"]
    );
    assert_eq!(totals(&recursion(), Grouping::CalleesOf(is_a())), ["a 1 50 40", "b 1 10 10"]);
}

#[test]
fn a_comparison_shows_what_came_and_went() {
    let mut earlier = Script::default();
    earlier.leaf("b", STACK, 0).call("gone", STACK, 0).wait(2000).ret("gone", STACK, 0);
    let mut table = Table::comparing(
        rows(&recursion(), Grouping::Functions),
        rows(&earlier, Grouping::Functions),
    );
    table.rank(Column::Total, usize::MAX);
    let expected = "\
CALLS  CHANGE  TOTAL   CHANGE   SELF   CHANGE  FUNCTION
    0      -1   0 ns  -2.0 us   0 ns  -2.0 us  gone  prog
    3      +3  80 ns   +80 ns  70 ns   +70 ns  a  prog
    1       0  10 ns        0  10 ns        0  b  prog
";
    assert_eq!(String::from_utf8(table.text(Style::default())).unwrap(), expected);
}

#[test]
fn values_beyond_the_room_for_rows_share_one() {
    let mut script = Script::default();
    for n in (0..100).chain(0..100) {
        script.leaf("a", STACK, n);
    }
    let mut profile = Profile::new(Grouping::Functions).by(&[Key::Result], 10_000);
    let mut builder = Builder::new(&mut profile, Filter::default());
    script.play(&mut builder);
    builder.finish().unwrap();
    let mut rows = profile.rows();
    let rest = rows.pop().unwrap();
    assert!((1..10).contains(&rows.len()) && rows.iter().all(|row| row.calls == 2));
    assert_eq!((rest.by.len(), rest.calls), (0, 200 - 2 * rows.len() as u64));
}
