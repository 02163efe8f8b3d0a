//! Made-up records in, events out.

mod filters;
mod garbage;
mod nesting;
mod open_frames;
mod pruning;
mod simulation;

use std::collections::HashMap;
use std::io;

use callscope_model::{Nanos, Summary, Value};
use callscope_testkit::Script;
use callscope_tree::{
    Builder, CallId, Event, EventKind, Filter, Loss, Outcome, PerCall, Pruner, Sink,
};
use proptest::test_runner::{Config, RngSeed};

/// Addresses in the first thread's stack, and in a stack far below it.
const MAIN: u64 = 0x7ffd_0000_0000;
const HEAP: u64 = 0x5555_0000_0000;

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[derive(Debug)]
struct OpenCall {
    id: CallId,
    parent: Option<CallId>,
    function: String,
    depth: u32,
    start: Nanos,
    callees: Nanos,
}

/// Writes a line for each event. It keeps a stack for each lane, to check what events say about
/// their calls and parents.
#[derive(Default)]
struct Outline {
    lines: Vec<String>,
    /// Every event in full.
    events: Vec<String>,
    lanes: HashMap<u64, Vec<OpenCall>>,
    depths: PerCall<u32>,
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
        let Event { time, thread, lane, depth, parent, .. } = *event;
        self.events.push(format!("{:?}", (&event.kind, time, thread, lane, parent, event.args)));
        let name = &*event.function.name;
        let open = self.lanes.entry(lane).or_default();
        if !matches!(event.kind, EventKind::End(_)) {
            let parents_depth = parent.map(|parent| *self.depths.get_mut(parent).expect("open"));
            assert_eq!(parents_depth, depth.checked_sub(1), "after {:#?}", self.lines);
            assert!(open.last().is_none_or(|caller| Some(caller.id) == parent));
        }
        let n = number(event.args.first().map(|(_, value)| value));
        let text = match &event.kind {
            EventKind::Call(id) => {
                assert_eq!(self.depths.insert(*id, depth), None);
                let function = name.to_owned();
                open.push(OpenCall {
                    id: *id,
                    parent,
                    function,
                    depth,
                    start: time,
                    callees: Nanos(0),
                });
                format!(">{name} {n}")
            }
            EventKind::End(end) => {
                let call = open.pop().expect("an open call");
                assert_eq!((&*call.function, call.depth), (name, depth), "after {:#?}", self.lines);
                assert_eq!((call.id, call.parent), (end.call, parent));
                assert_eq!(time.since(call.start), end.duration);
                assert_eq!(end.duration.since(call.callees), end.own);
                assert_eq!(self.depths.remove(end.call), Some(depth));
                if let Some(caller) = open.last_mut() {
                    caller.callees += end.duration;
                }
                match &end.outcome {
                    Outcome::Returned(value) => format!("<{name} {}", number(value.as_ref())),
                    Outcome::Unwound(_) => format!("!{name}"),
                }
            }
            EventKind::Hit { .. } => format!("@{name} {n}"),
        };
        self.lines.push(" ".repeat(depth as usize) + &text);
        Ok(())
    }

    fn lost(&mut self, loss: Loss<'_>) -> io::Result<()> {
        self.lines.push(format!("lost {}", loss.count));
        Ok(())
    }

    fn split(&mut self, lane: u64, calls: &[CallId], new_lane: u64) -> io::Result<()> {
        let open = self.lanes.get_mut(&lane).expect("a lane with calls");
        let moved = open.split_off(open.len() - calls.len());
        assert!(moved.iter().map(|call| &call.id).eq(calls));
        assert!(self.lanes.insert(new_lane, moved).is_none());
        Ok(())
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        let calls = self.lines.iter().filter(|line| line.trim_start().starts_with('>'));
        assert_eq!(summary.calls, calls.count() as u64);
        Ok(())
    }
}

/// Also checks that the fast paths change nothing.
fn lines(script: &Script, filter: Filter) -> Vec<String> {
    let [quick, general] = [true, false].map(|fast_paths| {
        let mut outline = Outline::default();
        let mut builder = Builder::new(&mut outline, filter.clone());
        if !fast_paths {
            builder = builder.without_fast_paths();
        }
        script.play(&mut builder);
        builder.finish().unwrap();
        assert!(
            outline.lanes.values().all(Vec::is_empty),
            "calls with no end: {:?}",
            outline.lanes
        );
        outline
    });
    assert_eq!(quick.events, general.events);
    quick.lines
}

/// The events that are left after a pruner. Their estimates of probe cost can differ.
fn pruned_lines(script: &Script, filter: Filter) -> Vec<String> {
    let mut outline = Outline::default();
    let mut pruner = Pruner::new(Builder::new(&mut outline, filter.clone()), filter);
    script.play(&mut pruner);
    pruner.finish().unwrap().finish().unwrap();
    outline.lines
}

/// The events, with `|` between them.
fn outline(script: &Script) -> String {
    lines(script, Filter::default()).join("|")
}
