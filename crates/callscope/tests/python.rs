//! `python:` probes, on Debian's interpreter and on conda-forge's.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use callscope_testkit::{Background, Scratch, Trace, wait_until};
use serde_json::{Value, json};

const DEBIAN: &str = "/usr/bin/python3.11";

/// A folder with the fixtures, in which `./python` is the interpreter.
fn with_interpreter(interpreter: &Path) -> Scratch {
    let scratch = Scratch::with_fixtures("python");
    scratch.write("python", format!("#!/bin/sh\nexec {} -B \"$@\"\n", interpreter.display()));
    scratch.sh("chmod +x python");
    scratch
}

fn debian() -> Scratch {
    with_interpreter(DEBIAN.as_ref())
}

/// Runs `callscope trace ARGUMENTS` in a shell. Nothing may be lost or skipped.
#[track_caller]
fn trace(scratch: &Scratch, arguments: &str) -> Trace {
    let run = scratch.shell(&format!("callscope trace --format json -o events {arguments}"));
    assert_eq!(run.status, 0, "{}", run.stderr);
    let trace = Trace::new(&scratch.read("events"), run);
    assert_eq!([&trace.summary()["lost"], &trace.summary()["skipped"]], [&json!(0), &json!([])]);
    trace
}

/// A line an event: `>` for a call, `~` a resumption, `<` a return and `!` an unwind.
fn story(trace: &Trace) -> Vec<String> {
    let line = |event: &Value| {
        let function = event["function"].as_str()?;
        let text = match event["event"].as_str()? {
            "call" if event["resumed"] == true => format!("~{function}"),
            "call" => format!(">{function}"),
            "return" => format!("<{function} {}", event["value"]),
            _ => format!("!{function} {}", event["exception"].as_str()?),
        };
        Some(" ".repeat(event["depth"].as_u64()? as usize) + &text)
    };
    trace.events.iter().filter_map(line).collect()
}

/// Runs a module under `sys.setprofile`, and again under callscope. Gives how many events, and how
/// many of them exceptions, the two agree on.
fn against_profiler(scratch: &Scratch, module: &str, is_profiled_too: bool) -> (u64, u64) {
    let mode = if is_profiled_too { "profile" } else { "plain" };
    let counts = scratch.sh(&format!(
        "set -e; export PYTHONHASHSEED=0
        ./python oracle.py profile {module} >untraced
        callscope trace --format json -o events 'python:*!*' -- ./python oracle.py {mode} {module} >traced
        cmp untraced traced
        ./python oracle.py compare events"
    ));
    let (events, exceptions) = counts.trim().split_once(' ').unwrap();
    (events.parse().unwrap(), exceptions.parse().unwrap())
}

fn check_against_profiler(scratch: &Scratch) {
    // With a profiler in the same process, the interpreter uses other handlers.
    for is_profiled_too in [false, true] {
        let (events, exceptions) = against_profiler(scratch, "flow", is_profiled_too);
        assert!(events > 80 * 40 && exceptions >= 80 * 6, "{events} {exceptions}");
    }
    let (events, exceptions) = against_profiler(scratch, "pip --version", false);
    assert!(events > 20_000 && exceptions > 50, "{events} {exceptions}");
}

fn check_flow(scratch: &Scratch) {
    let story = story(&trace(scratch, "-t python:main 'python:*' -- ./python flow.py"));
    let wanted: Vec<String> = scratch.read("flow.txt").lines().map(str::to_owned).collect();
    assert_eq!(story.len(), 80 * wanted.len(), "{}", story[..wanted.len()].join("\n"));
    for round in story.chunks(wanted.len()) {
        assert_eq!(round, wanted);
    }
}

fn check_values(scratch: &Scratch) {
    let trace = trace(scratch, "'python:*' -- ./python values.py");
    let wanted = format!(
        r#"[null, true, false, 0, -1, 1073741824, -4611686018427387904, 18446744073709551616,
        -1{}, "<int>", 2.5, "", "plain", "é", "€", "😀", "{}…", "bytes",
        [], [1, "a", null, 0.5, "<list>"], [1, 2], [0, 1, 2, 3, 4, 5, 6, 7, "…"],
        {{"k": "v", "2": true}}, {{"a": 1, "c": 3}},
        {{"a": 0, "b": 0, "c": 0, "d": 0, "e": 0, "f": 0, "g": 0, "h": 0, "…": "2 more"}},
        "<Loud>", "<Colour>", "<set>", "<function>"]"#,
        "0".repeat(40),
        "x".repeat(256)
    );
    let wanted: Value = wanted.parse().unwrap();
    let calls = trace.of("call", "same");
    assert_eq!(Value::from_iter(calls.iter().map(|it| it["args"]["value"].clone())), wanted);
    let returns = trace.of("return", "same");
    assert_eq!(Value::from_iter(returns.iter().map(|it| it["value"].clone())), wanted);
    let call = calls[0];
    assert_eq!([&call["language"], &call["object"]], ["python", "__main__"]);
    assert!(call["file"].as_str().unwrap().ends_with("/values.py") && call["line"] == 15, "{call}");

    let kinds = json!({"a": 1, "b": 2, "c": 3, "d": "x", "rest": [4, 5], "more": {"e": 6}});
    assert_eq!(trace.of("call", "kinds")[0]["args"], kinds);
    let wide = &trace.of("call", "wide")[0]["args"];
    assert!(wide["u"] == 19 && wide["…"]["unavailable"].is_string(), "{wide}");
    assert_eq!(trace.of("call", "größe")[0]["args"], json!({"ä": 1}));
    for number in 0..50 {
        let [call] = trace.of("call", &format!("made{number}"))[..] else { panic!("{number}") };
        assert_eq!(call["args"], json!({format!("arg{number}"): number}));
    }
}

fn check_threads_forks_and_recursion(scratch: &Scratch) {
    let trace = trace(scratch, "python:down -- ./python family.py");
    assert_eq!(trace.run.stdout, "20000\n");
    let mut open: BTreeMap<u64, Vec<&Value>> = BTreeMap::new();
    let mut calls: BTreeMap<u64, u64> = BTreeMap::new();
    for event in trace.events.iter().filter(|event| event["function"] == "down") {
        let tid = event["tid"].as_u64().unwrap();
        let stack = open.entry(tid).or_default();
        if event["event"] == "call" {
            assert_eq!(event["depth"], stack.len());
            stack.push(&event["args"]["n"]);
            *calls.entry(tid).or_default() += 1;
        } else {
            assert_eq!(Some(&event["value"]), stack.pop(), "{event}");
        }
    }
    let mut calls: Vec<u64> = calls.into_values().collect();
    calls.sort_unstable();
    assert_eq!(calls, [4, 20 * 11, 20 * 21, 20 * 31, 20_003]);
}

fn check_interpreter(scratch: &Scratch) {
    check_flow(scratch);
    check_values(scratch);
    check_threads_forks_and_recursion(scratch);
    check_against_profiler(scratch);
}

fn check_conda_forge(version: &str) {
    if let Some(interpreter) = callscope_testkit::python(version) {
        check_interpreter(&with_interpreter(&interpreter));
    }
}

#[test]
fn debians_python_3_11() {
    let scratch = debian();
    scratch.sh("./python -m zipfile -e /usr/share/python-wheels/pip-*.whl .");
    check_interpreter(&scratch);
}

#[test]
#[ignore = "long"]
fn python_3_12() {
    check_conda_forge("3.12");
}

#[test]
#[ignore = "long"]
fn python_3_13() {
    check_conda_forge("3.13");
}

#[test]
fn python_3_14() {
    check_conda_forge("3.14");
}

fn check_that_the_jit_is_refused(version: &str) {
    let Some(interpreter) = callscope_testkit::python(version) else { return };
    let scratch = Scratch::empty();
    scratch
        .write("hot.py", "def f(n): return n\nt = 0\nfor n in range(20000): t += f(n)\nprint(t)\n");
    let command = format!("{} hot.py", interpreter.display());
    let refused = scratch.shell(&format!("PYTHON_JIT=1 callscope trace python:f -- {command}"));
    assert!(refused.status == 125 && refused.stderr.contains("has its JIT on"), "{refused:?}");

    // Here it is seen only once the JIT's code runs.
    let late = scratch.shell(&format!("callscope record python:f -- env PYTHON_JIT=1 {command}"));
    assert_eq!(late.stdout, "199990000\n");
    assert!(late.stderr.contains("has its JIT on"), "{late:?}");
}

#[test]
#[ignore = "long"]
fn the_jit_of_3_13_is_refused() {
    check_that_the_jit_is_refused("3.13");
}

#[test]
fn the_jit_of_3_14_is_refused() {
    check_that_the_jit_is_refused("3.14");
}

#[test]
fn an_embedded_interpreter_is_traced() {
    let scratch = Scratch::with_fixtures("python");
    scratch.sh("gcc -no-pie -fno-pic embeds.c -l:libpython3.11.so.1.0 -o python");
    check_values(&scratch);
}

#[test]
fn a_stripped_interpreter_is_traced() {
    let scratch = Scratch::with_fixtures("python");
    // These two would lead to the debug info, if that is installed.
    scratch.sh(&format!("objcopy -R .note.gnu.build-id -R .gnu_debuglink {DEBIAN} python"));
    check_flow(&scratch);
}

#[test]
fn builds_that_are_not_known_are_refused() {
    let scratch = Scratch::empty();
    for (declarations, why) in [
        ("", "is older than 3.11"),
        ("const long Py_Version = 0x030f00f0;", "is version 3.15"),
        ("const long Py_Version = 0x030e00a1;", "is an alpha or a beta of 3.14"),
        ("const long Py_Version = 0x030e00f0; int _Py_DecRefShared;", "is a free-threaded build"),
        (
            "const long Py_Version = 0x030e00f0; void *PyCode_Type[7] = {[4] = (void *)208, [6] = main};",
            "is a tail-calling build",
        ),
    ] {
        let common = "void _PyEval_EvalFrameDefault(void) {} int main(void) { return 0; }";
        scratch.write("mock.c", format!("{common}\n{declarations}\n"));
        let run = scratch.shell("gcc mock.c -o mock && callscope trace 'python:*' -- ./mock");
        assert!(run.status == 125 && run.stderr.contains(why), "{why}: {run:?}");
    }
}

#[test]
fn python_and_c_nest_both_ways_and_a_python_function_is_a_trigger() {
    let scratch = debian();
    let probes = "python:checksum sqlite3_step 'libz!crc32'";
    let trigger = r#"-t 'python:mixed!query if text == "b"'"#;
    let nested = trace(&scratch, &format!("{trigger} {probes} -- {DEBIAN} mixed.py"));
    let calls: Vec<String> = nested.outline().into_iter().filter(|it| it.contains('>')).collect();
    assert_eq!(calls, [">query", " >sqlite3_step", "  >checksum", "   >crc32", " >sqlite3_step"]);

    // With only a trigger, its Python callees are shown, and none of the interpreter's functions.
    let alone = trace(&scratch, &format!("-t python:query -- {DEBIAN} mixed.py"));
    assert_eq!(alone.outline(), [">query", " >checksum", " <checksum", "<query"].repeat(2));
    let by_c = trace(&scratch, &format!("-t sqlite3_step python:checksum -- {DEBIAN} mixed.py"));
    assert_eq!(by_c.of("call", "checksum").len(), 2);
}

#[test]
fn a_forked_child_stays_inside_its_trigger_until_that_returns() {
    let trace = trace(&debian(), &format!("-t python:spawn python:down -- {DEBIAN} family.py"));
    let parent = &trace.of("call", "spawn")[0]["pid"];
    let calls = trace.of("call", "down");
    let of = |is_parent: bool| {
        let own = calls.iter().filter(|call| (call["pid"] == *parent) == is_parent);
        Value::from_iter(own.map(|call| call["args"]["n"].clone()))
    };
    assert_eq!([of(true), of(false)], [json!([1, 0]), json!([2, 1, 0])]);
}

#[test]
fn names_conditions_and_excludes_select_calls() {
    let scratch = debian();
    let called = |probes: &str, script: &str| {
        let trace = trace(&scratch, &format!("{probes} -- {DEBIAN} -S {script}"));
        let calls = trace.events.iter().filter(|event| event["event"] == "call");
        calls
            .map(|call| format!("{} {}", call["function"].as_str().unwrap(), call["args"]))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        called("'python:same if value == None || value == -1' 'python:*e if ä'", "values.py"),
        [r#"same {"value":null}"#, r#"same {"value":-1}"#, r#"größe {"ä":1}"#]
    );
    assert_eq!(
        called(r#"'python:same if $retval ~ "pl*"'"#, "values.py"),
        [r#"same {"value":"plain"}"#]
    );
    let own = called("'python:*' --exclude 'python:[sq]*'", "mixed.py");
    assert!(own.len() == 5 && own[..2] == ["<module> {}", "main {}"], "{own:?}");
    let library = called("'python:sqlite3!register_*'", "mixed.py");
    assert_eq!(library, ["register_adapters_and_converters {}"]);
}

#[test]
fn mistakes_are_explained_and_python_probes_are_mentioned() {
    let scratch = debian();
    for (command, status, advice) in [
        ("trace python:chekcsum -- PYTHON mixed.py", 0, "no Python function that matches"),
        ("trace 'python:query if txet' -- PYTHON mixed.py", 0, "no parameter of query(db, text)"),
        ("trace sqlite3_step -- PYTHON mixed.py", 0, "the probe 'python:*' shows Python functions"),
        ("trace python:f -- true", 125, "needs a CPython interpreter"),
        ("trace --engine uprobe python:f -- PYTHON", 125, "need the patch engine"),
        ("trace 'python:f x.y' -- PYTHON", 125, "nothing else can be captured"),
        ("trace python:f:3 -- PYTHON", 125, "lines cannot be probed"),
    ] {
        let run = scratch.shell(&format!("callscope {}", command.replace("PYTHON", DEBIAN)));
        assert_eq!(run.stderr.matches(advice).count(), 1, "{command}: {}", run.stderr);
        assert_eq!(run.status, status, "{command}: {}", run.stderr);
    }
    assert!(scratch.sh(&format!("callscope list python:f -x {DEBIAN}")).contains("CPython 3.11"));
}

#[test]
fn a_running_interpreter_is_traced_and_left() {
    let scratch = debian();
    let mut server = Background::start(scratch.command(DEBIAN).arg("server.py"));
    let pid = server.pid().to_string();
    let mut ask = |number| {
        writeln!(server.stdin(), "{number}").unwrap();
        wait_until("the answer", || server.stdout().lines().count() == number);
    };
    ask(1);
    let arguments = ["trace", "--format", "json", "python:*", "-p", &pid];
    let mut tracer = Background::start(scratch.command("callscope").args(arguments));
    wait_until("the attach", || tracer.stderr().contains("attached to") || tracer.has_ended());
    ask(2);
    tracer.signal("INT");
    let run = tracer.wait();
    ask(3);
    assert_eq!(server.wait().ok(), "2\n4\n6\n");
    assert_eq!(story(&Trace::new(&run.stdout.clone(), run)), [">double", "<double 4"]);
}

#[test]
fn recordings_are_replayed_and_analysed() {
    let scratch = debian();
    let record = |file: &str, input: &str| {
        let command = format!("callscope record -o {file} 'python:*' -- {DEBIAN} server.py");
        scratch.shell(&format!("printf '{input}' | {command}")).status
    };
    assert_eq!([record("good", "1\\n2\\n"), record("bad", "1\\n3\\nx\\n")], [0, 1]);
    let json = |command: &str| -> Vec<Value> {
        let run = scratch.shell(&format!("callscope {command} --format json"));
        run.stdout.lines().map(|line| line.parse().unwrap()).collect()
    };
    assert_eq!(json("replay good 'python:double if n == 2'")[1]["value"], 4);
    let report = json("report good");
    assert!(
        report.iter().any(|row| row["function"] == "double" && row["calls"] == 2),
        "{report:?}"
    );
    let origin = &json("why bad")[0]["chain"][1];
    assert_eq!([&origin["function"], &origin["args"]["exception"]], ["serve", "ValueError"]);
    let first = &json("diff good bad")[0];
    assert!(first["function"] == "double" && first["good"] == 2 && first["bad"] == 3, "{first}");
    assert!(scratch.sh("callscope export good --to folded").contains("<module>;serve;double"));
}

#[test]
fn a_flight_recording_has_names_and_the_calls_that_were_open() {
    let scratch = debian();
    scratch.sh(&format!(
        "seq 30000 | callscope record --last 64K 'python:*' -- {DEBIAN} -S server.py"
    ));
    let run = scratch.callscope(&["replay", "--format", "json"]);
    let story = story(&Trace::new(&run.stdout.clone(), run));
    assert!(story.len() < 60_000, "the first calls are given up");
    assert_eq!(story[..2], ["><module>", " >serve"]);
    assert_eq!(story[story.len() - 3..], ["  <double 60000", " <serve null", "<<module> null"]);
}

#[test]
fn a_set_of_python_probes_is_switched_on_and_off() {
    let scratch = debian();
    scratch.write("sets.toml", "[sets.calls]\nprobes = ['python:double']\n");
    let name = format!("python-{}", std::process::id());
    let command = format!(
        "exec callscope trace --format json -o events --probes sets.toml --name {name} \
         -- {DEBIAN} server.py"
    );
    let mut server = Background::start(scratch.command("bash").args(["-c", &command]));
    for (number, switch) in (1..).zip(["disable", "enable", "disable"]) {
        writeln!(server.stdin(), "{number}").unwrap();
        wait_until("the answer", || server.stdout().lines().count() == number);
        scratch.sh(&format!("callscope {switch} calls --name {name}"));
    }
    let run = server.wait();
    let story = story(&Trace::new(&scratch.read("events"), run));
    assert_eq!(story, [">double", "<double 2", ">double", "<double 6"]);
}

#[test]
#[ignore = "long"]
fn cpythons_own_tests_give_their_usual_results() {
    let scratch = debian();
    let modules = [
        "generators",
        "coroutines",
        "asyncgen",
        "exceptions",
        "contextlib",
        "sys_setprofile",
        "sys_settrace",
        "scope",
        "dict",
        "thread",
    ];
    for module in modules {
        let verdicts = |tracer: &str| {
            // A shell ignores SIGINT in a background job, and one of the tests needs it.
            let command = format!(
                "env --default-signal=INT {tracer} {DEBIAN} -B -m unittest -v test.test_{module} 2>&1"
            );
            let verdict = r"grep -aE '^(FAIL|ERROR): |^Ran [0-9]+ |^OK|^FAILED| events lost'";
            scratch.shell(&format!("{command} | {verdict} | sed 's/ in [0-9.]*s$//'")).stdout
        };
        let untraced = verdicts("");
        let traced = verdicts("callscope record 'python:*!*' --");
        assert!(untraced.contains("\nOK"), "{module}: {untraced}");
        let summary =
            traced.strip_prefix(&untraced).unwrap_or_else(|| panic!("{module}: {traced}"));
        assert!(summary.contains(" 0 events lost, 0 skipped"), "{module}: {summary}");
    }
}
