//! One test for each way in which frames begin and end.

use std::sync::Arc;

use callscope_model::{Item, Reason, Refusal, Role, Selection, Thread};
use callscope_testkit::Script;

use crate::{HEAP, MAIN, outline};

const KERNEL: u64 = 0xffff_c900_0000_4000;
const TRIGGERED: Selection = Selection { triggered: true, depth: None, min_time: None };

#[test]
fn a_hidden_exit_ends_a_chain_of_tail_calls_but_no_other_frame() {
    let mut script = Script::default();
    script.call("a", MAIN, 1).tail("a", MAIN).call("b", MAIN, 2).ret("", MAIN, 8);
    script.tail("b", MAIN).ret("", MAIN, 9);
    assert_eq!(outline(&script), ">a 1| >b 2| <b 9|<a 9");
}

#[test]
fn a_tail_call_that_returns_unseen_is_not_an_unwind() {
    let mut script = Script::default();
    script
        .call("main", MAIN, 0)
        .call("a", MAIN - 9000, 1)
        .tail("a", MAIN - 9000)
        .ret("main", MAIN, 0);
    assert_eq!(outline(&script), ">main 0| >a 1| <a ?|<main 0");
}

#[test]
fn the_return_address_tells_a_new_call_from_a_tail_call() {
    let mut script = Script::default();
    script.return_address = 0x1000;
    script.call("a", MAIN, 1).tail("a", MAIN).return_address = 0x1008;
    script.leaf("b", MAIN, 2);
    assert_eq!(outline(&script), ">a 1|<a ?|>b 2|<b 2");
}

#[test]
fn a_function_with_an_unprobed_exit_is_not_said_to_be_unwound() {
    let function = "a".to_owned();
    let reason = Reason::ExitNotObserved;
    let [object, message, remedy] = Default::default();
    let mut script = Script::default();
    script.item(Item::Skipped(Arc::new(Refusal { function, object, reason, message, remedy })));
    script.call("a", MAIN, 1).leaf("b", MAIN, 2);
    assert_eq!(outline(&script), ">a 1|<a ?|>b 2|<b 2");
}

#[test]
fn a_jump_to_the_first_byte_is_not_a_call() {
    let mut script = Script::default();
    script.call("a", MAIN, 1).record(Role::Loop, "a", MAIN, 0).call("a", MAIN, 2).ret("a", MAIN, 3);
    assert_eq!(outline(&script), ">a 1|<a 3");
}

#[test]
fn library_calls_are_leaves_but_for_callbacks() {
    let mut script = Script::default();
    script.record(Role::LibraryEntry, "lib_start", MAIN + 64, 0).call("main", MAIN, 0);
    script.call("lib_qsort", MAIN - 64, 1).record(Role::LibraryEntry, "lib_malloc", MAIN - 200, 2);
    script.ret("", MAIN - 200, 3).call("compare", MAIN - 300, 4).leaf("lib_strcmp", MAIN - 332, 5);
    script.ret("compare", MAIN - 300, 6).ret("", MAIN - 64, 7).ret("main", MAIN, 0);
    assert_eq!(
        outline(&script),
        ">main 0| >lib_qsort 1|  >compare 4|   >lib_strcmp 5|   <lib_strcmp 5|  <compare 6\
         | <lib_qsort 7|<main 0"
    );
}

#[test]
fn a_repeated_record_counts_once_unless_the_handler_jumped_away() {
    let mut script = Script::default();
    let thread = script.thread;
    let site = script.site(Role::Entry, "a");
    let repeat = Item::Repeat { thread, site, stack_pointer: MAIN };
    script.call("a", MAIN, 1).item(repeat.clone()).leaf("a", HEAP, 2).leaf("a", MAIN, 1);
    script.call("a", MAIN, 3).item(repeat).land(MAIN + 8).leaf("a", MAIN, 4);
    assert_eq!(outline(&script), ">a 1| >a 2| <a 2|<a 1|>a 3|!a|>a 4|<a 4");
}

#[test]
fn a_jump_out_of_a_handler_on_another_stack_unwinds_both() {
    let mut script = Script::default();
    script.call("main", MAIN, 0).call("a", MAIN - 64, 1).call("handler", HEAP, 2).land(MAIN - 56);
    script.ret("main", MAIN, 0);
    assert_eq!(outline(&script), ">main 0| >a 1|  >handler 2|  !handler| !a|<main 0");

    let mut script = Script::default();
    script.call("handler", HEAP, 2).land(MAIN).leaf("a", MAIN - 8, 1);
    assert_eq!(outline(&script), ">handler 2|!handler|>a 1|<a 1");
}

#[test]
fn a_signal_stack_inside_a_frame_kills_nothing() {
    let mut script = Script::default();
    script.call("main", MAIN, 0).call("a", MAIN - 65_600, 1).leaf("handler", MAIN - 1500, 2);
    script.ret("a", MAIN - 65_600, 3).ret("main", MAIN, 0);
    assert_eq!(outline(&script), ">main 0| >a 1|  >handler 2|  <handler 2| <a 3|<main 0");
}

#[test]
fn coroutines_on_small_adjacent_stacks_get_their_own_returns() {
    for step in [2048, -2048] {
        let [a, b, c] = [0, 1, 2].map(|index| HEAP.wrapping_add_signed(index * step));
        let mut script = Script::default();
        script.call("a", a, 1).call("b", b, 2).call("c", c, 3);
        script.ret("a", a, 4).ret("b", b, 5).ret("c", c, 6);
        assert_eq!(outline(&script), ">a 1| >b 2|  >c 3|<a 4| <b 5|  <c 6");
    }
}

#[test]
fn coroutines_may_switch_by_longjmp() {
    let mut script = Script::default();
    script.call("resume", MAIN, 1).land(HEAP).call("yield", HEAP - 64, 2).land(MAIN - 32);
    script.ret("resume", MAIN, 3).call("resume", MAIN, 4).land(HEAP - 96).ret(
        "yield",
        HEAP - 64,
        5,
    );
    script.land(MAIN - 32).ret("resume", MAIN, 6);
    assert_eq!(outline(&script), ">resume 1| >yield 2|<resume 3|>resume 4| <yield 5|<resume 6");
}

#[test]
fn an_abandoned_coroutine_is_unwound_when_its_stack_is_reused() {
    let mut script = Script::default();
    script.call("resume", MAIN, 1).call("a", HEAP, 2).ret("resume", MAIN, 3).leaf("b", HEAP, 4);
    assert_eq!(outline(&script), ">resume 1| >a 2|<resume 3| !a|>b 4|<b 4");
}

#[test]
fn a_coroutine_can_be_taken_from_a_thread_that_has_gone_quiet() {
    let mut script = Script::default();
    script.call("a", HEAP, 1).name_thread(101, "other").ret("a", HEAP, 2);
    script.on(Script::PID).leaf("b", MAIN, 3);
    assert_eq!(outline(&script), ">a 1|<a 2|>b 3|<b 3");
}

#[test]
fn a_trigger_follows_its_goroutine_and_no_other() {
    let mut script = Script::new(TRIGGERED);
    script.goroutine = Some(1);
    script.call("trigger", 9000, 1).goroutine = Some(2);
    script.leaf("a", 8000, 2).goroutine = Some(1);
    script.name_thread(101, "other").call("a", 8000, 3).goroutine = None;
    script.leaf("k_write", u64::MAX, 4).on(Script::PID).end_thread().on(101).goroutine = Some(1);
    script.ret("trigger", 9000, 5).leaf("a", 9000, 6);
    assert_eq!(outline(&script), ">trigger 1| >a 3|  >k_write 4|  <k_write 4| !a|<trigger 5");
}

#[test]
fn a_forked_child_is_triggered_until_it_leaves_the_trigger() {
    let mut script = Script::new(TRIGGERED);
    let thread = script.thread;
    script.item(Item::Inherited { thread, stack_pointer: MAIN }).leaf("a", MAIN - 64, 1);
    script.ret("trigger", MAIN, 0).leaf("a", MAIN - 64, 2);
    assert_eq!(outline(&script), ">a 1|<a 1");
}

#[test]
fn kernel_frames_nest_under_the_user_frame_and_interrupts_stand_apart() {
    let mut script = Script::default();
    script.call("main", MAIN, 0).call("k_open", u64::MAX, 1).call("k_a", KERNEL, 2);
    script.call("k_b", KERNEL, 3).context = 1;
    script.leaf("k_irq", KERNEL + 64, 4).context = 0;
    script.ret("k_b", KERNEL, -2).ret("k_a", KERNEL, -2).call("k_missed", KERNEL, 5);
    script
        .record(Role::Landing, "k_", KERNEL + 8, 0)
        .ret("k_open", u64::MAX, 6)
        .ret("main", MAIN, 0);
    assert_eq!(
        outline(&script),
        ">main 0| >k_open 1|  >k_a 2|   >k_b 3|>k_irq 4|<k_irq 4|   <k_b errno -2|  <k_a errno -2\
         |  >k_missed 5|  <k_missed ?| <k_open 6|<main 0"
    );
}

#[test]
fn a_return_after_a_loss_may_be_a_later_calls_so_it_has_no_value() {
    let mut script = Script::default();
    script.call("a", MAIN, 1).lose(2).ret("a", MAIN, 2).leaf("a", MAIN, 3);
    assert_eq!(outline(&script), ">a 1|lost 2|<a ?|>a 3|<a 3");
}

#[test]
fn exec_unwinds_every_stack_of_the_process() {
    let mut script = Script::default();
    script.call("resume", MAIN, 1).call("a", HEAP, 2).call("exec", MAIN - 64, 3).end_thread();
    let thread = Thread { pid: Script::PID, tid: Script::PID };
    script.item(Item::Named { thread, comm: "next" }).ret("a", HEAP, 4).leaf("main", MAIN - 128, 5);
    assert_eq!(outline(&script), ">resume 1| >a 2| >exec 3| !exec|!resume| !a|>main 5|<main 5");
}
