//! Which calls are shown.

use std::rc::Rc;

use callscope_model::{Nanos, Value};
use callscope_testkit::Script;
use callscope_tree::{Builder, Condition, Filter, Rule, ThreadRule, Values};

use crate::{HEAP, MAIN, Outline, lines, outline};

/// `main` calls `a`, which calls `b` twice and fails. It takes a microsecond in the second `b`.
fn program() -> Script {
    let mut script = Script::default();
    script.call("main", MAIN, 0).call("a", MAIN - 64, 1).leaf("b", MAIN - 128, 2);
    script.call("b", MAIN - 128, 3).hit("b", MAIN - 160, 4).wait(1000).ret("b", MAIN - 128, 5);
    script.ret("a", MAIN - 64, -1).ret("main", MAIN, 0);
    script
}

fn shown(filter: Filter) -> String {
    lines(&program(), filter).join("|")
}

fn rule(name: &'static str, condition: Option<Condition>) -> Vec<Rc<Rule>> {
    vec![Rc::new(Rule { matches: Box::new(move |function| &*function.name == name), condition })]
}

#[test]
fn depths_count_only_what_is_shown() {
    let filter = Filter { excludes: rule("a", None), depth: Some(2), ..Filter::default() };
    assert_eq!(shown(filter), ">main 0| >b 2| <b 2| >b 3| <b 5|<main 0");
}

#[test]
fn a_trigger_may_have_a_condition() {
    let holds = Box::new(|call: &Values| call.args[0].1 == Value::Signed(3));
    let triggers = rule("b", Some(Condition { holds, needs_result: false }));
    assert_eq!(shown(Filter { triggers, ..Filter::default() }), ">b 3| @b 4|<b 5");
}

#[test]
fn a_condition_sees_the_arguments_and_the_result_together() {
    let holds =
        Box::new(|call: &Values| call.result.is_some_and(|(result, _)| *result != call.args[0].1));
    let probes = rule("b", Some(Condition { holds, needs_result: true }));
    assert_eq!(shown(Filter { probes, ..Filter::default() }), ">b 3|<b 5");
}

#[test]
fn errors_are_picked_out() {
    assert_eq!(shown(Filter { errors: true, ..Filter::default() }), ">a 1|<a -1");
}

#[test]
fn a_time_range_keeps_the_calls_that_overlap_it() {
    let filter = Filter { since: Some(Nanos(500)), until: Some(Nanos(600)), ..Filter::default() };
    assert_eq!(shown(filter), ">main 0| >a 1|  >b 3|  <b 5| <a -1|<main 0");
}

#[test]
fn threads_are_picked_by_id_or_name() {
    let mut script = program();
    script.name_thread(101, "worker").leaf("c", HEAP, 1);
    for thread in [ThreadRule::Tid(101), ThreadRule::Comm("worker".into())] {
        let filter = Filter { threads: vec![thread], ..Filter::default() };
        assert_eq!(lines(&script, filter), [">c 1", "<c 1"]);
    }
}

#[test]
fn a_return_condition_hides_a_call_but_not_its_callees() {
    let mut script = Script::default();
    script.call("failing", MAIN, 1).call("failing", MAIN - 64, 2).leaf("a", MAIN - 128, 3);
    script.ret("failing", MAIN - 64, -1).ret("failing", MAIN, 0).call("failing", MAIN, 4);
    assert_eq!(outline(&script), ">failing 2| >a 3| <a 3|<failing -1");
}

#[test]
fn a_call_that_holds_back_too_much_is_shown_after_its_callees() {
    let mut script = Script::default();
    script.call("failing", MAIN, 1);
    (0..40_000).for_each(|n| _ = script.leaf("a", MAIN - 64, n));
    let lines = lines(script.ret("failing", MAIN, -1), Filter::default());
    assert_eq!(lines[0], ">a 0");
    assert_eq!(lines[79_999..], ["<a 39999", ">failing 1", "<failing -1"]);
}

#[test]
fn a_call_that_is_still_open_is_shown_once_it_has_lasted_long_enough() {
    let filter = Filter { min_time: Some(Nanos(1000)), ..Filter::default() };
    let mut builder = Builder::new(Outline::default(), filter);
    Script::default().call("stuck", MAIN, 1).play(&mut builder);
    builder.catch_up(Nanos(1009)).unwrap();
    assert!(builder.sink().lines.is_empty());
    builder.catch_up(Nanos(1010)).unwrap();
    assert_eq!(builder.sink().lines, [">stuck 1"]);
}
