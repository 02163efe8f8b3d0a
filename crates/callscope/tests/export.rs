//! Each export, read back by its real consumer and compared with the JSON replay.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use callscope_testkit::{Scratch, cached, root, run};
use serde_json::{Value, json};

/// What `odd` is renamed to, as callscope reads it and as a line of text shows it.
const ODD: &str = "a\"<script>&;\né";
const ODD_ON_A_LINE: &str = "a\"<script>&;\\né";

/// A call, with everything that every format has.
#[derive(Clone, Debug, PartialEq)]
struct Call {
    tid: u64,
    comm: String,
    /// The names of its callers and then its own.
    stack: Vec<String>,
    time_ns: u64,
    duration_ns: u64,
    args: Value,
    value: Option<Value>,
    unwound: bool,
}

fn python() -> PathBuf {
    let install = |folder: &std::path::Path| {
        run(Command::new("python3").args(["-m", "venv"]).arg(folder)).ok();
        let packages = ["perfetto==0.59.1", "protobuf==7.37.1", "duckdb==2.0.1"];
        run(Command::new(folder.join("bin/pip")).args(["install", "-q"]).args(packages)).ok();
    };
    cached("export-readers-1", install).join("bin/python")
}

fn read_with(scratch: &Scratch, script: &str, argument: &str) -> Value {
    // babeltrace2's bindings are a Debian package, which only Debian's Python sees.
    let python = if script.starts_with("ctf") { "/usr/bin/python3".into() } else { python() };
    parse(&run(scratch.command(python).args([script, argument])).ok())
}

fn parse(json: &str) -> Value {
    serde_json::from_str(json).unwrap_or_else(|error| panic!("{error}: {json}"))
}

fn text(value: &Value) -> String {
    value.as_str().expect("a string").to_owned()
}

fn number(value: &Value) -> u64 {
    value.as_u64().expect("a number")
}

fn in_order(mut calls: Vec<Call>) -> Vec<Call> {
    calls.sort_by_key(|call| (call.time_ns, call.tid, call.stack.len()));
    calls
}

/// Records `values.c`, exports it to `out`, and returns the calls of the JSON replay.
fn export(format: &str) -> (Scratch, Vec<Call>) {
    let scratch = Scratch::with_fixtures("export");
    scratch.sh(&format!(
        r#"set -e
        gcc -O2 -c odd.c
        gcc -g -O2 -fno-optimize-sibling-calls values.c odd.o -o values
        objcopy --redefine-sym odd=$'a"<script>&;\né' values
        callscope record --no-libcalls -e start -- ./values
        rm values
        callscope export --to {format} -o out"#
    ));
    let calls = replayed(&scratch);
    let has = |function: &str| calls.iter().any(|call| call.stack.last().unwrap() == function);
    assert!(calls.len() > 80 && has(ODD) && calls.iter().any(|call| call.unwound));
    assert!(calls.iter().any(|call| call.args.to_string().contains("<script>")));
    (scratch, calls)
}

fn replayed(scratch: &Scratch) -> Vec<Call> {
    let (mut calls, mut open) = (Vec::new(), BTreeMap::<u64, Vec<Call>>::new());
    for event in scratch.sh("callscope replay --format json").lines().map(parse) {
        let Some(tid) = event["tid"].as_u64() else { continue };
        let stack = open.entry(tid).or_default();
        if event["event"] == "call" {
            assert_eq!(event["depth"], stack.len());
            let comm = text(&event["comm"]);
            let time_ns = number(&event["time_ns"]);
            begin(stack, tid, comm, text(&event["function"]), time_ns, event["args"].clone());
        } else {
            let duration_ns = number(&event["duration_ns"]);
            let value = event.get("value").cloned();
            let unwound = event["event"] == "unwind";
            calls.push(Call { duration_ns, value, unwound, ..stack.pop().unwrap() });
        }
    }
    in_order(calls)
}

fn begin(open: &mut Vec<Call>, tid: u64, comm: String, name: String, time_ns: u64, args: Value) {
    let mut stack = open.last().map_or_else(Vec::new, |caller| caller.stack.clone());
    stack.push(name);
    open.push(Call {
        tid,
        comm,
        stack,
        time_ns,
        duration_ns: 0,
        args,
        value: None,
        unwound: false,
    });
}

/// The slices of a list of Chrome trace events, which must be balanced and in order on each thread.
fn slices(trace: &Value) -> Vec<Call> {
    let (mut calls, mut threads) = (Vec::new(), BTreeMap::<u64, (String, u64, Vec<Call>)>::new());
    for event in trace["traceEvents"].as_array().unwrap() {
        let tid = number(&event["tid"]);
        let args = &event["args"];
        let (comm, last_ns, open) = threads.entry(tid).or_default();
        if event["ph"] == "M" {
            *comm = text(&args["name"]);
            continue;
        }
        let time_ns = (event["ts"].as_f64().unwrap() * 1000.0).round() as u64;
        assert!(time_ns >= std::mem::replace(last_ns, time_ns));
        if event["ph"] == "B" {
            begin(open, tid, comm.clone(), text(&event["name"]), time_ns, args.clone());
        } else if event["ph"] == "E" {
            let call = open.pop().unwrap();
            let value = args.get("return").cloned();
            let unwound = args["$unwound"] == true;
            calls.push(Call { duration_ns: time_ns - call.time_ns, value, unwound, ..call });
        }
    }
    assert!(threads.values().all(|(_, _, open)| open.is_empty()));
    in_order(calls)
}

/// The self time of each distinct stack.
fn self_times(calls: &[Call]) -> BTreeMap<Vec<String>, i64> {
    let mut times = BTreeMap::new();
    for call in calls {
        *times.entry(call.stack.clone()).or_default() += call.duration_ns as i64;
        if let [callers @ .., _] = &call.stack[..]
            && !callers.is_empty()
        {
            *times.entry(callers.to_vec()).or_default() -= call.duration_ns as i64;
        }
    }
    times
}

#[test]
fn chrome_json_has_every_call() {
    let (scratch, calls) = export("chrome");
    assert_eq!(slices(&parse(&scratch.read("out"))), calls);
}

#[test]
fn perfetto_reads_every_call() {
    let (scratch, calls) = export("perfetto");
    assert_eq!(slices(&read_with(&scratch, "perfetto_to_chrome.py", "out")), calls);
}

#[test]
fn perfetto_reads_calls_that_are_deeper_than_one_of_its_tracks() {
    let scratch = Scratch::with_fixtures("export");
    scratch.sh("gcc -g -O0 deep.c -o deep && callscope record down -- ./deep && callscope export -o a.pftrace");
    let timed = |calls: Vec<Call>| -> Vec<_> {
        calls
            .into_iter()
            .map(|call| (call.time_ns, call.duration_ns, call.args, call.value))
            .collect()
    };
    let expected = timed(replayed(&scratch));
    assert_eq!(expected.len(), 1201);
    assert!(timed(slices(&read_with(&scratch, "perfetto_to_chrome.py", "a.pftrace"))) == expected);
}

#[test]
fn babeltrace_reads_every_call() {
    let (scratch, mut calls) = export("ctf");
    for call in calls.iter_mut().filter(|call| call.value == Some(json!(true))) {
        call.value = Some(json!(1));
    }
    assert_eq!(slices(&read_with(&scratch, "ctf_to_chrome.py", "out")), calls);

    let printed = scratch.sh("callscope export --to ctf -o out && babeltrace2 out");
    assert_eq!(printed.matches(" lttng_ust_cyg_profile:func_entry: ").count(), calls.len());
    assert!(printed.contains(r#"" }, { addr = 0x"#) && printed.contains(", procname = "));
    assert!(printed.contains(r#"function = "fib", object = "values", args = { n = 6 }"#));
    assert!(scratch.read("out/symbols/functions.txt").contains("0 T fib\n"));
}

#[test]
fn threads_share_ctf_streams_when_there_are_many() {
    let scratch = Scratch::empty();
    let count = scratch.sh(r#"set -e
        gcc -g -O2 -fno-optimize-sibling-calls "$ROOT/bench/threads.c" -o threads
        callscope record fib -- ./threads 300 3 >/dev/null
        callscope export --to ctf -o out
        babeltrace2 out | grep -c func_exit"#);
    assert_eq!(count.trim(), "1500");
}

#[test]
fn duckdb_reads_every_call() {
    let (scratch, calls) = export("parquet");
    let rows = read_with(
        &scratch,
        "query.py",
        "WITH RECURSIVE calls AS (FROM read_parquet('out')), nested AS (
            SELECT *, [function] AS stack FROM calls WHERE parent_id IS NULL
            UNION ALL SELECT c.*, list_append(p.stack, c.function)
            FROM calls c JOIN nested p ON c.parent_id = p.call_id)
        SELECT * EXCLUDE (start_time) FROM nested",
    );
    let codecs = "SELECT DISTINCT compression FROM parquet_metadata('out')";
    assert_eq!(read_with(&scratch, "query.py", codecs)[0]["compression"], "SNAPPY");
    let call = |row: &Value| Call {
        tid: number(&row["tid"]),
        comm: text(&row["comm"]),
        stack: row["stack"].as_array().unwrap().iter().map(text).collect(),
        time_ns: number(&row["time_ns"]),
        duration_ns: number(&row["duration_ns"]),
        args: parse(&text(&row["args"])),
        value: row["value"].as_str().map(parse),
        unwound: row["ended_by"] == "unwind",
    };
    let rows = rows.as_array().unwrap();
    assert_eq!(in_order(rows.iter().map(call).collect()), calls);
    let self_ns: u64 = rows.iter().map(|row| number(&row["self_ns"])).sum();
    assert_eq!(self_ns as i64, self_times(&calls).values().sum::<i64>());
}

#[test]
fn the_manuals_query_spans_recordings() {
    let manual = std::fs::read_to_string(root().join("docs/export.md")).unwrap();
    let block = |language: &str| {
        let (_, rest) = manual.rsplit_once(&format!("```{language}\n")).unwrap();
        rest.split_once("```").unwrap().0
    };
    let scratch = Scratch::with_fixtures("export");
    scratch.sh("gcc -g -O2 fleet.c -o fleet");
    scratch.sh("for n in 2 3 4; do callscope record -o $n.callscope -- ./fleet $n || exit; done");
    scratch.sh(block("sh"));
    let host = scratch.sh("uname -n");
    assert_eq!(
        read_with(&scratch, "query.py", block("sql")),
        json!([{"host": host.trim(), "caller": "serve", "failures": 9, "slowest_path": "/missing"}])
    );
    let ids = "SELECT count(*) - count(DISTINCT call_id) AS repeated,
        count(DISTINCT recording_id) AS recordings FROM '*.parquet'";
    assert_eq!(read_with(&scratch, "query.py", ids), json!([{"repeated": 0, "recordings": 3}]));
}

#[test]
fn folded_stacks_add_up() {
    let (scratch, calls) = export("folded");
    let line = |(stack, self_ns): (Vec<String>, i64)| {
        let names = stack.iter().map(|name| name.replace(ODD, ODD_ON_A_LINE).replace(';', ":"));
        format!("{} {self_ns}\n", names.collect::<Vec<_>>().join(";"))
    };
    assert_eq!(scratch.read("out"), self_times(&calls).into_iter().map(line).collect::<String>());
}

#[test]
fn the_flame_graph_is_xml_whose_frames_rest_on_their_callers() {
    let (scratch, _) = export("svg");
    let svg = read_with(&scratch, "read_svg.py", "out");
    let frames = svg["frames"].as_array().unwrap();
    assert!(text(&frames[0]["title"]).starts_with("main (1 call, "), "{svg}");

    let place = |frame: &Value| ["x", "y", "width"].map(|key| frame[key].as_f64().unwrap());
    let floor = frames.iter().map(|frame| place(frame)[1]).fold(0.0, f64::max);
    for [x, y, width] in frames.iter().map(place).filter(|[_, y, _]| *y < floor) {
        let holds = |[left, row, room]: [f64; 3]| {
            row == y + 18.0 && left <= x + 0.02 && x + width <= left + room + 0.03
        };
        assert!(frames.iter().map(place).any(holds));
    }

    scratch.sh("callscope export trace.callscope '*script*' --to svg -o out");
    let svg = read_with(&scratch, "read_svg.py", "out");
    assert_eq!(svg["elements"], json!(["g", "rect", "style", "svg", "text", "title"]));
    assert!(text(&svg["frames"][0]["title"]).starts_with(&format!("{ODD_ON_A_LINE} (3 calls, ")));
}

#[test]
fn coroutines_get_tracks_of_their_own() {
    let scratch = Scratch::with_fixtures("export");
    scratch.sh("gcc -g -O2 -fno-optimize-sibling-calls coroutines.c -o coroutines
        callscope record --no-libcalls -- ./coroutines && callscope export --to chrome -o out");
    let calls = slices(&parse(&scratch.read("out")));
    let of = |name| calls.iter().filter(move |call: &&Call| call.stack.last().unwrap() == name);
    let begun = |name| of(name).filter(|call| call.args.get("$continued").is_none()).count();
    assert_eq!([begun("resume"), begun("body"), begun("step")], [8, 2, 6]);
    assert_eq!(of("step").filter(|step| step.value.is_some()).count(), 6);
    let agrees =
        |step: &Call| step.args.get("round").is_none_or(|it| Some(it) == step.value.as_ref());
    assert!(of("step").filter(|step| step.value.is_some()).all(agrees), "{calls:?}");
}

#[test]
fn nothing_else_is_overwritten() {
    let (scratch, _) = export("folded");
    let before = scratch.sh("cksum *");
    for (arguments, cause) in [
        ("--to ctf -o .", "holds other files"),
        ("--to chrome -o ./trace.callscope", "would overwrite the recording"),
        ("values.c --to chrome -o out", "not a callscope recording"),
        ("-o out.txt", "name a format with --to"),
        ("--to parquet -o /dev/full", "No space left"),
    ] {
        let run = scratch.shell(&format!("callscope export {arguments}"));
        assert!(run.status == 125 && run.stderr.contains(cause), "{run:?}");
    }
    assert_eq!(scratch.sh("cksum *"), before);
}

#[test]
fn report_and_top_count_values_as_duckdb_does() {
    let scratch = Scratch::with_fixtures("export");
    let target = "--no-libcalls -- ./shop 1000";
    scratch.sh(&format!(
        "gcc -g -O0 -pthread $ROOT/examples/shop.c -o shop && callscope record {target} && callscope export -o a.parquet"
    ));
    let counts = |rows: Vec<Value>, key: &str| -> BTreeMap<String, u64> {
        let name = |row: &Value| format!("{} {}", row["function"], row.pointer(key).unwrap());
        rows.iter().map(|row| (name(row), number(&row["calls"]))).collect()
    };
    for (key, column) in [("n", "(args->>'n')::INT"), ("comm", "comm")] {
        let query = format!(
            "SELECT function, {column} AS key, count(*) AS calls FROM 'a.parquet' WHERE key NOTNULL GROUP BY ALL"
        );
        let expected =
            counts(read_with(&scratch, "query.py", &query).as_array().unwrap().clone(), "/key");
        assert!(expected.len() > 5, "{expected:?}");
        for command in ["report", "top", "top --count"] {
            let target = if command == "report" { "" } else { target };
            let rows =
                scratch.sh(&format!("callscope {command} --by {key} --format json {target}"));
            let rows = rows.lines().map(parse).collect();
            assert_eq!(counts(rows, &format!("/by/{key}")), expected, "{command} --by {key}");
        }
    }
}

#[test]
fn a_sleep_is_a_slice_and_a_thread_state() {
    let scratch = Scratch::with_fixtures("export");
    scratch.sh("gcc -g -O0 -pthread $ROOT/tests/fixtures/analysis/waits.c -o waits");
    let callscope = scratch.unprivileged_callscope();
    scratch.sh(&format!("{callscope} record --sched work nap -- ./waits"));
    scratch.sh("callscope export -o a.pftrace && callscope export -o a.json");
    let calls = slices(&read_with(&scratch, "perfetto_to_chrome.py", "a.pftrace"));
    assert_eq!(calls, slices(&parse(&scratch.read("a.json"))));
    let is_sleep =
        |it: &&Call| it.stack == ["work", "nap", "blocked"] && it.duration_ns > 199_000_000;
    let sleep = calls.iter().find(is_sleep).expect("the sleep");

    let switches = read_with(&scratch, "thread_states.py", "a.pftrace");
    let expected = [
        json!({"time_ns": sleep.time_ns, "from": sleep.tid, "to": 0, "state": 1}),
        json!({"time_ns": sleep.time_ns + sleep.duration_ns, "from": 0, "to": sleep.tid, "state": 0}),
    ];
    assert!(switches.as_array().unwrap().windows(2).any(|pair| pair == expected), "{switches}");
}

#[test]
fn stacks_are_rooted_at_the_process_when_there_are_several_programs() {
    let scratch = Scratch::empty();
    scratch.write("main.c", "int main(void) {}");
    scratch.sh("gcc -g main.c -o one && cp one two && callscope record main -o single -- ./one");
    scratch.sh("callscope record 'one!main' 'two!main' -o both -- sh -c './one; ./two; ./two'");
    let stacks = |arguments: &str| {
        scratch.sh(&format!("callscope export --to folded {arguments} | cut -d' ' -f1"))
    };
    assert_eq!(stacks("both"), "one\none;main\ntwo\ntwo;main\n");
    assert_eq!(stacks("both --root function"), "main\n");
    assert_eq!(stacks("single"), "main\n");
    assert_eq!(stacks("single --root process"), "one\none;main\n");
    assert!(scratch.sh("callscope export both --to svg").contains("<title>two (2 runs, "));
}

#[test]
fn a_named_thread_that_calls_first_is_no_second_program() {
    let scratch = Scratch::empty();
    let program = r#"#include <pthread.h>
        #include <sys/prctl.h>
        #include <unistd.h>
        void *work(void *unused) { return 0; }
        int main(void) {
            pthread_t thread;
            prctl(PR_SET_NAME, "worker");
            pthread_create(&thread, 0, work, 0);
            pthread_join(thread, 0);
            prctl(PR_SET_NAME, "app");
            usleep(100000);
            work(0);
        }"#;
    scratch.write("app.c", program);
    scratch.sh("gcc -g -pthread app.c -o app && callscope record work -- ./app");
    assert_eq!(scratch.sh("callscope export --to folded | cut -d' ' -f1"), "work\n");
}
