//! The probe language in user space, and the commands that answer questions about probes.

mod captures;
mod conditions;
mod generated;
mod names;
mod notations;
mod places;
mod queries;
mod refusals;
mod tasks;

use callscope_testkit::{Scratch, Trace};
use serde_json::Value;

const COMPILERS: [&str; 4] = ["gcc -O0", "gcc -O2", "clang-19 -O0", "clang-19 -O2"];

/// A fixture, built as `./prog`.
struct Program {
    scratch: Scratch,
    /// What it prints when it is not traced.
    output: String,
}

impl Program {
    fn build(command: &str) -> Program {
        let scratch = Scratch::with_fixtures("probes");
        scratch.sh(command);
        let output = scratch.sh("./prog");
        Program { scratch, output }
    }

    fn shop(compiler: &str) -> Program {
        // Shown only if the test fails, where it tells which build did.
        println!("built with {compiler}");
        Program::build(&format!("{compiler} -g shop.c -o prog"))
    }

    fn linked(flags: &str) -> Program {
        Program::build(&format!(
            "gcc -g -shared -fPIC library.c -o libown.so &&
             gcc -fno-builtin {flags} linked.c other.c -L. -lown -Wl,-rpath,'$ORIGIN' -o prog"
        ))
    }

    /// The number of the line that ends with `@tag`.
    fn line(&self, file: &str, tag: &str) -> usize {
        let text = self.scratch.read(file);
        1 + text.lines().position(|line| line.contains(&format!("@{tag}"))).expect("the tag")
    }

    /// `shop.c:LINE` for a tag.
    fn at(&self, tag: &str) -> String {
        format!("shop.c:{}", self.line("shop.c", tag))
    }

    /// Also checks that the program does what it does untraced.
    #[track_caller]
    fn trace(&self, args: &[&str]) -> Trace {
        let trace = self.scratch.trace(&[args, &["--", "./prog"]].concat());
        assert_eq!(
            (trace.run.status, &trace.run.stdout),
            (0, &self.output),
            "{}",
            trace.run.stderr
        );
        trace
    }

    /// The `args` of each event of one kind that a probe gives.
    #[track_caller]
    fn args(&self, kind: &str, probe: &str) -> Vec<Value> {
        let events = self.trace(&[probe]).events.into_iter().filter(|event| event["event"] == kind);
        events.map(|event| event["args"].clone()).collect()
    }

    /// The exit status and the JSON rows of `list`, `explain`, `lines` or `vars`.
    #[track_caller]
    fn ask(&self, command: &str, probe: &str) -> (i32, Vec<Value>) {
        let run = self.scratch.callscope(&[command, probe, "-x", "prog", "--format", "json"]);
        assert_eq!(run.stderr, "", "{command} {probe}");
        let rows = run.stdout.lines().map(|line| serde_json::from_str(line).expect("JSON"));
        (run.status, rows.collect())
    }

    /// The rows of a command that must succeed.
    #[track_caller]
    fn rows(&self, command: &str, probe: &str) -> Vec<Value> {
        let (status, rows) = self.ask(command, probe);
        assert_eq!(status, 0, "{command} {probe}: {rows:?}");
        rows
    }
}

/// One field of each value, as a JSON list.
fn column<'a>(values: impl IntoIterator<Item = &'a Value>, field: &str) -> Value {
    values.into_iter().map(|value| value[field].clone()).collect()
}

/// The functions that were called, in order.
fn calls(trace: &Trace) -> Value {
    column(trace.events.iter().filter(|event| event["event"] == "call"), "function")
}

fn is_unavailable(value: &Value) -> bool {
    value["unavailable"].is_string()
}
