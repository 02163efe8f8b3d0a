//! Checks the variables of optimised loops, which compilers often describe wrongly, against the
//! values that the source gives them.

use std::collections::BTreeMap;
use std::fmt::Write;

use callscope_testkit::{Scratch, Trace};
use serde_json::Value;

const ITERATIONS: i64 = 120;
const BODIES: [&str; 11] = [
    "sink++;",
    "sink = i;",
    "sink = i * 3;",
    "sink += i + 7;",
    "sink = a[i];",
    "t = t * 31ul + b[i];",
    "t += b[i];",
    "a[i] = b[i] * 2;",
    "sink = *p++;",
    "sink = s[i].x;",
    "use(i);",
];

struct Loop {
    title: String,
    /// The line of the `for`. The body is on the next one, and the `return` on the one after.
    line: u64,
    /// What the variables hold before each iteration, and after the last.
    counters: Vec<i64>,
    totals: Vec<i64>,
}

/// A program with a function for each kind of loop.
fn program() -> (String, Vec<Loop>) {
    let mut source = String::from(
        "volatile long sink; int a[1000], b[1000]; struct { int x, y, z; } s[1000];
        __attribute__((noinline)) void use(long v) { sink = v; }\n",
    );
    let mut loops = Vec::new();
    let mut calls = String::new();
    for ty in ["int", "long", "unsigned"] {
        for (start, step, test) in [(0, 1, '<'), (7, 1, '<'), (0, 3, '<'), (ITERATIONS, -1, '>')] {
            let end = start + ITERATIONS * step;
            for (bound, body) in [end.to_string(), "n".into()].iter().flat_map(with_bodies) {
                let name = format!("loop{}", loops.len());
                let title =
                    format!("for ({ty} i = {start}; i {test} {bound}; i += {step})\n{body}");
                let line = source.lines().count() as u64 + 3;
                let header = format!("__attribute__((noinline)) long {name}({ty} n, int *p)");
                writeln!(source, "{header} {{\nlong t = 0;\n{title}\nreturn t; }}").unwrap();
                writeln!(calls, "sink = {name}({end} + count - 1, a);").unwrap();
                let counters: Vec<i64> =
                    (0..=ITERATIONS).map(|iteration| start + iteration * step).collect();
                loops.push(Loop { title, line, totals: totals(body, &counters), counters });
            }
        }
    }
    let fill = "for (int j = 0; j < 1000; j++) a[j] = b[j] = j + 1;";
    writeln!(source, "int main(int count, char **words) {{ {fill}\n{calls} return 0; }}").unwrap();
    (source, loops)
}

fn with_bodies(bound: &String) -> impl Iterator<Item = (&String, &'static str)> {
    BODIES.into_iter().map(move |body| (bound, body))
}

fn totals(body: &str, counters: &[i64]) -> Vec<i64> {
    let iteration = |t: &mut i64, i: &i64| {
        let next = match body {
            "t = t * 31ul + b[i];" => t.wrapping_mul(31).wrapping_add(i + 1),
            "t += b[i];" => *t + i + 1,
            _ => *t,
        };
        Some(std::mem::replace(t, next))
    };
    counters.iter().scan(0, iteration).collect()
}

fn hits_by_line(trace: &Trace) -> BTreeMap<u64, Vec<&Value>> {
    let mut hits = BTreeMap::<u64, Vec<_>>::new();
    for hit in trace.events.iter().filter(|event| event["event"] == "hit") {
        hits.entry(hit["line"].as_u64().unwrap()).or_default().push(&hit["args"]);
    }
    hits
}

fn known(hits: &[&Value], name: &str) -> Vec<i64> {
    hits.iter().filter_map(|args| args[name].as_i64()).collect()
}

/// Whether each value is that of an iteration of its own. The compiler may reorder the iterations.
fn are_among(values: &[i64], iterations: &[i64]) -> bool {
    let count = |all: &[i64], value| all.iter().filter(|it| *it == value).count();
    values.iter().all(|value| count(values, value) <= count(iterations, value))
}

/// Run with `--nocapture` to see the figures.
#[test]
fn a_loops_variables_are_right_or_unavailable_and_few_iterations_are_missed_in_silence() {
    let scratch = Scratch::empty();
    let (source, loops) = program();
    scratch.write("loops.c", source);
    for (compiler, least_percent, least_totals_percent) in [
        ("gcc -O2", 60, 12),
        ("gcc -O3", 50, 8),
        ("clang-19 -O1", 85, 95),
        ("clang-19 -O2", 55, 78),
    ] {
        scratch.sh(&format!("{compiler} -g loops.c -o loops"));
        let trace = scratch.trace(&["loop*:* i t", "--", "./loops"]);
        let hits = hits_by_line(&trace);
        let warnings = trace.summary()["skipped"].to_string();
        let mut shown = 0;
        let mut totals_shown = 0;
        let mut silent = 0;
        for Loop { title, line, counters, totals } in &loops {
            let [head, body, end] =
                [0, 1, 2].map(|n| hits.get(&(line + n)).map_or(&[][..], |it| it));
            let context = format!("{compiler}: {title}");
            let in_body = known(body, "i");
            assert!(are_among(&in_body, &counters[..ITERATIONS as usize]), "{context} {in_body:?}");
            assert!(are_among(&known(body, "t"), totals), "{context} {:?}", known(body, "t"));
            assert!(
                are_among(&known(end, "t"), &totals[ITERATIONS as usize..]),
                "{context} {end:?}"
            );
            // The line of a `for` has three statements.
            assert!(are_among(&known(head, "i"), &counters.repeat(3)), "{context} {head:?}");
            if body.len() == ITERATIONS as usize {
                for (name, right) in [("i", counters), ("t", totals)] {
                    let mut pairs = body.iter().map(|args| args[name].as_i64()).zip(right);
                    let is_in_step =
                        pairs.all(|(value, right)| value.is_none_or(|it| it == *right));
                    assert!(is_in_step, "{context} {name}: {:?}", known(body, name));
                }
            }
            shown += in_body.len();
            totals_shown += known(body, "t").len();
            let is_warned = warnings.contains(&format!("line {} ", line + 1));
            silent += usize::from(body.len() != ITERATIONS as usize && !is_warned);
        }
        let percent = shown * 100 / (loops.len() * ITERATIONS as usize);
        let totals_percent = totals_shown * 100 / (loops.len() * ITERATIONS as usize);
        println!(
            "{compiler}: counter shown in {percent}% of iterations, total in {totals_percent}%, {silent} miscounted in silence"
        );
        assert!(totals_percent >= least_totals_percent, "{compiler}");
        assert!(percent >= least_percent && silent * 100 <= loops.len(), "{compiler}");
    }
}

#[test]
fn a_counter_is_right_or_unavailable_when_declared_outside_its_loop_or_passed_in() {
    let scratch = Scratch::with_fixtures("debug_info");
    let source = scratch.read("counters.c");
    let line = |comment: &str| {
        let mark = format!("/* {comment} */");
        source.lines().position(|text| text.ends_with(&mark)).unwrap() as u64 + 1
    };
    let down: Vec<i64> = (-1..=123).collect();
    let expected = [
        ("after a removed counter", vec![123]),
        ("parameter", down.clone()),
        ("scaled", down.repeat(2)),
        ("struct copy", (0..123).collect()),
    ];
    for compiler in ["gcc -O0", "gcc -O2", "gcc -O3", "clang-19 -O2"] {
        scratch.sh(&format!("{compiler} -g counters.c -o counters"));
        let trace = scratch.trace(&["counters.c:* i", "--", "./counters"]);
        let hits = hits_by_line(&trace);
        for (comment, right) in &expected {
            let values = known(&hits[&line(comment)], "i");
            assert!(are_among(&values, right), "{compiler} {comment}: {values:?}");
            let must_be_known = compiler == "gcc -O0" || *comment == "struct copy";
            assert!(!must_be_known || !values.is_empty(), "{compiler} {comment}");
        }
    }
}

/// gdb shows what the compiler says, so it proves that each reproducer has its fault.
#[test]
fn each_quirk_withholds_a_value_that_gdb_shows_wrongly() {
    let scratch = Scratch::with_fixtures("quirks");
    let up: Vec<i64> = (0..ITERATIONS).collect();
    let down: Vec<i64> = (1..=ITERATIONS).collect();
    for (quirk, right) in [
        ("gcc-removed-counter", &up),
        ("gcc-unsigned-distance", &down),
        ("llvm-vectorised", &up),
        ("llvm-stale-counter", &up),
        ("llvm-masked-dividend", &down),
    ] {
        let compiler = if quirk.starts_with("gcc") { "gcc" } else { "clang-19" };
        scratch.sh(&format!("{compiler} -g -O2 {quirk}.c -o program"));
        let listed = scratch.sh(&format!("callscope list {quirk}.c:7 -x program --format json"));
        let address = |row: &str| serde_json::from_str::<Value>(row).unwrap()["address"].clone();
        let main = scratch.sh("nm program | awk '$3 == \"main\" { printf \"0x\" $1 }'");
        let mut script = String::new();
        for address in listed.lines().map(address) {
            let place = format!("*((char *) main - {main} + {})", address.as_str().unwrap());
            writeln!(script, "break {place}\ncommands\nsilent\nprint i\ncontinue\nend").unwrap();
        }
        scratch.write("script", format!("start\n{script}continue\n"));
        let printed = scratch.sh("gdb -nx -batch -x script program");
        let by_gdb: Vec<i64> =
            printed.lines().filter_map(|line| line.split_once(" = ")?.1.parse().ok()).collect();
        assert!(!are_among(&by_gdb, right), "{quirk}: gdb is right, with {by_gdb:?}");

        let trace = scratch.trace(&["-v", &format!("{quirk}.c:7 i"), "--", "./program"]);
        let hits = &hits_by_line(&trace)[&7];
        assert!(trace.run.stderr.contains(&format!("quirk {quirk}")), "{}", trace.run.stderr);
        assert!(are_among(&known(hits, "i"), right), "{quirk}: {hits:?}");
    }
}
