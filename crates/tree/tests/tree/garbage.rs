//! Records that no program could have made.

use callscope_model::{Item, Nanos, Role, Selection, SiteId, record};
use callscope_testkit::Script;
use callscope_tree::Filter;
use proptest::prelude::*;

use crate::pruning::at_end;
use crate::{HEAP, MAIN, lines, pruned_lines, seeded};

const NAMES: [&str; 7] = ["", "a", "b", "trigger", "failing", "k_a", "k_b"];

fn roles() -> impl Strategy<Value = Role> {
    use Role::{Entry, Hit, Landing, LibraryCall, LibraryEntry, Loop, Return, Tail};
    let hit = Hit { file: None, line: None, inlined: true };
    let roles =
        [Entry, Entry, Entry, Return, Return, LibraryCall, LibraryEntry, Tail, Loop, Landing, hit];
    prop::sample::select(roles.to_vec())
}

/// Few enough addresses that records meet, at every kind of distance.
fn addresses() -> impl Strategy<Value = u64> {
    let bases =
        [0, HEAP, HEAP + 4096, HEAP + (1 << 30), HEAP + (1 << 31), MAIN - 9000, MAIN, u64::MAX];
    (prop::sample::select(bases.to_vec()), 0..4u64)
        .prop_map(|(base, at)| base.wrapping_sub(at * 64))
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn every_call_still_gets_one_end(
        triggered: bool,
        is_deferred: bool,
        depth in prop::option::of(1..5u32),
        min_time_ns in prop::option::of(0..200u64),
        steps in prop::collection::vec((0..48, roles(), 0..NAMES.len(), addresses(), -1..2i64), 0..300),
        junk in prop::collection::vec((0..40u32, 0..12usize, any::<[u64; 4]>()), 0..20),
    ) {
        let mut script = Script::new(Selection { triggered, depth, min_time: min_time_ns.map(Nanos) });
        for (choice, role, name, sp, n) in steps {
            let thread = script.thread;
            let small = name as u32 % 3;
            match choice {
                0 | 1 => script.thread.tid = Script::PID + small,
                2 => script.goroutine = (small == 0).then_some(n as u64),
                3 => script.context = u16::from(small == 0),
                4 => _ = script.lose(1),
                5 if small == 0 => _ = script.end_thread(),
                6 => _ = script.item(Item::Repeat { thread, site: SiteId(small), stack_pointer: sp }),
                7 => _ = script.item(Item::Inherited { thread, stack_pointer: sp }),
                _ => _ = script.record(role, NAMES[name], sp, n),
            }
        }
        for (site, length, words) in junk {
            script.words([record::header(SiteId(site), length, 0)]).words(words);
            script.on(Script::PID + site % 2);
        }
        let mut filter = Filter::default();
        if is_deferred {
            filter.deferred_triggers = at_end(|call| call.duration > Some(Nanos(50)));
        }
        lines(&script, filter.clone());
        pruned_lines(&script, filter);
    }
}
