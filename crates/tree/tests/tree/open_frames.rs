//! The frames that a writer would restate are those that the builder has open.

use std::collections::BTreeSet;
use std::io;

use callscope_model::{Consumer, Item, Record, Role, SiteId, Space, Thread};
use callscope_testkit::Script;
use callscope_tree::{Builder, CallId, Event, EventKind, Filter, OpenFrames, Run, Sink};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::MAIN;

/// The start times of the open calls.
#[derive(Default)]
struct OpenCalls(FxHashMap<CallId, u64>);

impl Sink for OpenCalls {
    fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        match &event.kind {
            EventKind::Call(call) => self.0.insert(*call, event.time.0),
            EventKind::End(end) => self.0.remove(&end.call),
            EventKind::Hit { .. } => None,
        };
        Ok(())
    }
}

/// Gives a stream to the builder, and to the tracker with and without its fast paths.
struct Comparison {
    builder: Builder<OpenCalls>,
    quick: OpenFrames,
    general: OpenFrames,
    threads: BTreeSet<Thread>,
    entries: FxHashSet<SiteId>,
    native: FxHashSet<SiteId>,
}

impl Comparison {
    fn observe_quickly(&mut self, thread: Thread, words: &[u64]) -> io::Result<()> {
        let records: Vec<Record<'_>> = Record::all(words).collect();
        let starts: Vec<usize> =
            (0..records.len()).map(|at| at * records[0].words().len()).collect();
        let stack_pointers: Vec<u64> = records.iter().map(|it| it.stack_pointer()).collect();
        let is_native = records.iter().all(|record| self.native.contains(&record.site()));
        let run = Run { words, starts: &starts, stack_pointers: &stack_pointers, is_native };
        self.quick.observe_run(thread, run)
    }

    fn check(&mut self) {
        let [quick, general] = [&self.quick, &self.general].map(|frames| {
            self.threads.iter().flat_map(|thread| frames.records_of(*thread)).collect::<Vec<u64>>()
        });
        assert_eq!(quick, general);
        let entries = Record::all(&quick).filter(|record| self.entries.contains(&record.site()));
        let restated: BTreeSet<u64> = entries.map(|entry| entry.time().0).collect();
        assert_eq!(restated, self.builder.sink().0.values().copied().collect());
    }
}

impl Consumer for Comparison {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        if let Item::Site(site) = &item {
            if matches!(site.role, Role::Entry | Role::LibraryCall) {
                self.entries.insert(site.id);
            }
            if site.space == Space::User && site.layout.runtime.is_none() {
                self.native.insert(site.id);
            }
        }
        if let Item::Records { thread, words } = item {
            self.threads.insert(thread);
            self.observe_quickly(thread, words)?;
        } else {
            self.quick.observe(item.clone())?;
        }
        self.general.observe(item.clone())?;
        self.builder.accept(item)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Compares the three after every batch, for batches of several sizes.
pub fn check(script: &Script) {
    for batch in [3, 16, 256] {
        let mut comparison = Comparison {
            builder: Builder::new(OpenCalls::default(), Filter::default()),
            quick: OpenFrames::default(),
            general: OpenFrames::default(),
            threads: BTreeSet::new(),
            entries: FxHashSet::default(),
            native: FxHashSet::default(),
        };
        script.play_in_batches(&mut comparison, batch, Comparison::check);
    }
}

#[test]
fn kernel_calls_goroutines_library_calls_and_loops_are_followed() {
    const KERNEL: u64 = 0xffff_c900_0000_4000;
    let mut script = Script::default();
    script.call("main", MAIN, 0);
    for round in 0..40 {
        script.call("lib_read", MAIN - 64, 1).call("k_read", u64::MAX, 2).leaf("k_a", KERNEL, 3);
        script.call("k_a", KERNEL, 3).context = 1;
        script.leaf("k_irq", KERNEL + 64, 4).context = 0;
        script.ret("k_a", KERNEL, 3).ret("k_read", u64::MAX, 5).ret("", MAIN - 64, 6);
        script.call("a", MAIN - 64, 1).record(Role::Loop, "a", MAIN - 64, 0).call(
            "a",
            MAIN - 64,
            2,
        );
        script.ret("a", MAIN - 64, 3).leaf("b", MAIN - 56, 4).goroutine = Some(round % 3);
        script.call("go", 9000 - round * 64, 7).leaf("go", 8900 - round * 64, 8).goroutine = None;
    }
    check(&script);
}
