//! Made-up records in, events out.

mod filters;
mod garbage;
mod nesting;
mod simulation;

use std::collections::HashMap;
use std::io;

use callscope_model::{Summary, Thread, Value};
use callscope_testkit::Script;
use callscope_tree::{Builder, Event, EventKind, Filter, Sink};
use proptest::test_runner::{Config, RngSeed};

/// Addresses in the first thread's stack, and in a stack far below it.
const MAIN: u64 = 0x7ffd_0000_0000;
const HEAP: u64 = 0x5555_0000_0000;

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Writes a line for each event, and checks that calls and their ends pair up within lanes.
#[derive(Default)]
struct Outline {
    lines: Vec<String>,
    /// The function, depth and time of each open call.
    lanes: HashMap<u64, Vec<(String, u32, u64)>>,
}

fn number(value: Option<&Value>) -> String {
    match value {
        Some(Value::Signed(number)) => number.to_string(),
        Some(Value::Errno(number)) => format!("errno {number}"),
        _ => "?".to_owned(),
    }
}

impl Sink for Outline {
    fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        let (name, open) = (&*event.function.name, self.lanes.entry(event.lane).or_default());
        let mut end = |duration_ns| {
            let (function, depth, start_ns) = open.pop().expect("an open call");
            assert_eq!((&*function, depth), (name, event.depth), "after {:#?}", self.lines);
            assert_eq!(event.time_ns.saturating_sub(start_ns), duration_ns);
        };
        let n = number(event.args.first().map(|(_, value)| value));
        let text = match &event.kind {
            EventKind::Call => {
                open.push((name.to_owned(), event.depth, event.time_ns));
                format!(">{name} {n}")
            }
            EventKind::Return { duration_ns, value } => {
                end(*duration_ns);
                format!("<{name} {}", number(value.as_ref()))
            }
            EventKind::Unwind { duration_ns } => {
                end(*duration_ns);
                format!("!{name}")
            }
            EventKind::Hit { .. } => format!("@{name} {n}"),
        };
        self.lines.push(" ".repeat(event.depth as usize) + &text);
        Ok(())
    }

    fn lost(&mut self, _thread: Thread, _comm: &str, _time_ns: u64, count: u64) -> io::Result<()> {
        self.lines.push(format!("lost {count}"));
        Ok(())
    }

    fn split(&mut self, lane: u64, calls: usize, new_lane: u64) -> io::Result<()> {
        let open = self.lanes.get_mut(&lane).expect("a lane with calls");
        let moved = open.split_off(open.len() - calls);
        assert_eq!(self.lanes.insert(new_lane, moved), None);
        Ok(())
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        let calls = self.lines.iter().filter(|line| line.trim_start().starts_with('>'));
        assert_eq!(summary.calls, calls.count() as u64);
        Ok(())
    }
}

fn lines(script: &Script, filter: Filter) -> Vec<String> {
    let mut outline = Outline::default();
    let mut builder = Builder::new(&mut outline, filter);
    script.play(&mut builder);
    builder.finish().unwrap();
    assert!(outline.lanes.values().all(Vec::is_empty), "calls with no end: {:?}", outline.lanes);
    outline.lines
}

/// The events, with `|` between them.
fn outline(script: &Script) -> String {
    lines(script, Filter::default()).join("|")
}
