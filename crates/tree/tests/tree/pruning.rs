//! Triggers that are decided by how they end, and what a pruner leaves of a stream.

use std::io;
use std::rc::Rc;

use callscope_model::{Consumer, Item, Nanos, Record, Selection, Value};
use callscope_testkit::Script;
use callscope_tree::{Condition, Filter, Pruner, Rule, Values};

use crate::{MAIN, lines, pruned_lines};

const TRIGGERED: Selection = Selection { triggered: true, depth: None, min_time: None };

/// A rule for the function `trigger`, which is tested at its end.
pub fn at_end(holds: impl Fn(&Values) -> bool + 'static) -> Vec<Rc<Rule>> {
    let condition = Some(Condition { holds: Box::new(holds), needs_result: true });
    vec![Rc::new(Rule { matches: Box::new(|function| &*function.name == "trigger"), condition })]
}

fn fails(call: &Values) -> bool {
    matches!(call.result, Some((Value::Signed(..0), _)))
}

/// Three requests, of which the second is slow and the third fails.
fn requests(selection: Selection) -> Script {
    let mut script = Script::new(selection);
    script.call("main", MAIN, 0);
    for (n, wait, result) in [(1, 0, 0), (2, 1000, 0), (3, 0, -1)] {
        script.call("trigger", MAIN - 64, n).leaf("a", MAIN - 128, n).wait(wait);
        script.ret("trigger", MAIN - 64, result);
    }
    script.ret("main", MAIN, 0);
    script
}

#[derive(Default)]
struct RecordCount(usize);

impl Consumer for RecordCount {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        if let Item::Records { words, .. } = item {
            self.0 += Record::all(words).count();
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Also checks that the events are the same without the other records.
fn records_kept(script: &Script, filter: Filter) -> usize {
    assert_eq!(pruned_lines(script, filter.clone()), lines(script, filter.clone()));
    let mut pruner = Pruner::new(RecordCount::default(), filter);
    script.play(&mut pruner);
    pruner.finish().unwrap().0
}

#[test]
fn a_trigger_is_decided_by_its_result_or_its_duration() {
    let slow = Filter {
        deferred_triggers: at_end(|call| call.duration > Some(Nanos(500))),
        ..Filter::default()
    };
    assert_eq!(
        lines(&requests(TRIGGERED), slow.clone()).join("|"),
        ">trigger 2| >a 2| <a 2|<trigger 0"
    );
    assert_eq!(records_kept(&requests(TRIGGERED), slow), 2 + 4);

    let failed = Filter { triggers: at_end(fails), ..Filter::default() };
    assert_eq!(
        lines(&requests(Selection::default()), failed).join("|"),
        ">trigger 3| >a 3| <a 3|<trigger -1"
    );
}

#[test]
fn a_trigger_that_passes_shows_those_inside_it_and_not_those_around_it() {
    let nested = |outer, inner| {
        let mut script = Script::new(TRIGGERED);
        script.call("trigger", MAIN, 1).call("trigger", MAIN - 64, 2).leaf("a", MAIN - 128, 3);
        script.ret("trigger", MAIN - 64, inner).ret("trigger", MAIN, outer);
        let filter = Filter { deferred_triggers: at_end(fails), ..Filter::default() };
        records_kept(&script, filter.clone());
        lines(&script, filter).join("|")
    };
    assert_eq!(nested(0, 0), "");
    assert_eq!(nested(0, -1), ">trigger 2| >a 3| <a 3|<trigger -1");
    assert_eq!(nested(-1, 0), ">trigger 1| >trigger 2|  >a 3|  <a 3| <trigger 0|<trigger -1");
}

#[test]
fn calls_that_are_too_short_or_too_deep_are_taken_out() {
    let kept = |selection| records_kept(&requests(selection), Filter::default());
    assert_eq!(kept(Selection::default()), 14);
    assert_eq!(kept(Selection { min_time: Some(Nanos(500)), ..Selection::default() }), 4);
    assert_eq!(kept(Selection { depth: Some(2), ..Selection::default() }), 8);
}

#[test]
fn hidden_exits_that_end_nothing_are_not_kept() {
    let mut script = Script::new(Selection { min_time: Some(Nanos(500)), ..Selection::default() });
    script.call("main", MAIN, 0);
    for n in 0..10 {
        script.ret("", MAIN - 64, n);
    }
    script.call("slow", MAIN - 64, 1).tail("slow", MAIN - 64).wait(1000).ret("", MAIN - 64, 7);
    script.ret("main", MAIN, 0);
    assert_eq!(lines(&script, Filter::default()).join("|"), ">main 0| >slow 1| <slow 7|<main 0");
    assert_eq!(records_kept(&script, Filter::default()), 2 + 3);
}
