//! Compares the variables at line probes in optimised SQLite with what gdb shows there.
//!
//! Both runs have the same arguments, no environment and no address randomisation, so even pointers
//! must be equal. Run with `--nocapture` to see the figures and every value that only gdb shows.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use callscope_dwarf::{Body, Dwarf};
use callscope_elf::Elf;
use callscope_lines::Lines;
use callscope_testkit::{Scratch, Trace, sqlite};
use serde_json::{Value, json};

const ROWS: u32 = 3;

/// From the parser, the planner, the code generator and the b-tree. Some are only ever inlined.
const FUNCTIONS: [&str; 12] = [
    "exprAnalyze",
    "lookupName",
    "openDatabase",
    "selectInnerLoop",
    "sqlite3BtreeOpen",
    "sqlite3CreateIndex",
    "sqlite3PagerOpen",
    "sqlite3StartTable",
    "sqlite3VdbeMakeReady",
    "sqlite3WhereBegin",
    "whereLoopAddBtree",
    "wherePathSolver",
];

/// Where gdb is to stop: the lines that have one point, so that hits pair up by their order.
fn plan_for_gdb(program: &Path) -> Value {
    let elf = Arc::new(Elf::open(program).unwrap());
    let dwarf = Dwarf::load(&elf).unwrap().unwrap();
    let lines = Lines::new(dwarf, callscope_sites::processor(elf.architecture()));
    let dwarf = lines.dwarf();
    let own = dwarf.functions_from(&|_| true).into_iter().map(Body::of);
    let mut bodies: Vec<_> = own.filter(|body| FUNCTIONS.contains(&&*body.name)).collect();
    bodies.extend(dwarf.inlined_calls(&|name| FUNCTIONS.contains(&name)));
    let mut by_line = BTreeMap::<_, Vec<Value>>::new();
    for point in bodies.iter().flat_map(|body| lines.line_points(body)) {
        by_line.entry(point.line).or_default().push(json!({
            "function": point.body.name,
            "line": point.line,
            "address": point.address,
            "entry": point.body.function.entry,
        }));
    }
    let points: Vec<_> =
        by_line.into_values().filter(|points| points.len() == 1).flatten().collect();
    json!({ "main": elf.symbols_named("main").next().unwrap().address, "points": points })
}

#[derive(Debug, Default)]
struct Tally {
    lines: usize,
    /// How many scalars gdb shows.
    shown: usize,
    missing: usize,
    wrong: Vec<String>,
}

impl Tally {
    fn compare(&mut self, hit: &Value, leaf: &Value) {
        let path = leaf["path"].as_str().unwrap();
        let ours = hit["args"].pointer(path).filter(|ours| ours.get("unavailable").is_none());
        let describe = || format!("{}:{} {leaf}, here {ours:?}", hit["function"], hit["line"]);
        let is_same = |form: &Value| {
            ours == Some(form) || (form.is_f64() && ours.and_then(Value::as_f64) == form.as_f64())
        };
        self.shown += 1;
        if ours.is_none() {
            self.missing += 1;
            let name = path.split('/').nth(1).unwrap();
            println!(
                "missing: {} {}",
                describe(),
                hit["args"][name].to_string().chars().take(80).collect::<String>()
            );
        } else if leaf["forms"].as_array().is_some_and(|forms| !forms.iter().any(is_same)) {
            self.wrong.push(describe());
        }
    }
}

fn agrees_with_gdb(compiler: &str) {
    let scratch = Scratch::with_fixtures("debug_info");
    let program = sqlite(compiler);
    scratch.write("points.json", plan_for_gdb(&program).to_string());
    let command = format!("{} {ROWS}", program.display());
    scratch.sh(&format!("gdb -nx -batch -x values_in_gdb.py --args {command}"));
    let probes = FUNCTIONS.map(|function| format!("'{function}:* $vars'")).join(" ");
    let run = scratch.shell(&format!(
        "setarch -R env -i \"$(command -v callscope)\" trace {probes} --format json -o hits -- {command}"
    ));
    assert_eq!(run.status, 0, "{}", run.stderr);

    let trace = Trace::new(&scratch.read("hits"), run);
    let mut hits = BTreeMap::<_, Vec<&Value>>::new();
    for hit in trace.events.iter().filter(|event| event["event"] == "hit") {
        hits.entry(hit["line"].as_u64()).or_default().push(hit);
    }
    let mut tally = Tally::default();
    for point in serde_json::from_str::<Vec<Value>>(&scratch.read("shown.json")).unwrap() {
        // A line where no patch fits has no hits here.
        let Some(ours) = hits.get(&point["line"].as_u64()) else { continue };
        let theirs = point["hits"].as_array().unwrap();
        assert_eq!(theirs.len(), ours.len().min(2), "hits of {}", point["line"]);
        tally.lines += 1;
        for (hit, leaves) in ours.iter().zip(theirs) {
            leaves.as_array().unwrap().iter().for_each(|leaf| tally.compare(hit, leaf));
        }
    }
    println!("{compiler}: {tally:#?}");
    assert!(tally.wrong.is_empty());
    assert!(tally.lines >= 500 && tally.shown >= 5000);
    assert!(tally.missing * 20 <= tally.shown, "fewer than 95% of gdb's values");
}

#[test]
fn values_in_sqlite_built_by_gcc_agree_with_gdb() {
    agrees_with_gdb("gcc");
}

#[test]
#[ignore = "long"]
fn values_in_sqlite_built_by_clang_agree_with_gdb() {
    agrees_with_gdb("clang-19");
}
