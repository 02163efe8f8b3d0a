//! The ring's memory ordering, under a model checker. An emulator would not show a fault in it.
//!
//! The ring here has room for one record, and the writer writes two. The arm64 crate's tests check
//! that its stubs use these orderings.

use std::panic::catch_unwind;

use loom::sync::Arc;
use loom::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use loom::sync::atomic::{AtomicU64, fence};
use loom::thread;

/// For the store and the load of `committed`, and then of `consumed`.
type Orderings = [Ordering; 4];
const CHOSEN: Orderings = [Release, Acquire, Release, Acquire];

struct Ring {
    record: loom::cell::Cell<u64>,
    committed: AtomicU64,
    consumed: AtomicU64,
}

fn wait_for(position: &AtomicU64, value: u64, ordering: Ordering) {
    while position.load(ordering) != value {
        thread::yield_now();
    }
}

fn pass_two_records([commit, see_committed, consume, see_consumed]: Orderings) {
    loom::model(move || {
        let [committed, consumed] = [0; 2].map(AtomicU64::new);
        let ring = std::rc::Rc::new(Ring { record: loom::cell::Cell::new(0), committed, consumed });
        let shared = ring.clone();
        thread::spawn(move || {
            for number in 1..=2 {
                wait_for(&shared.consumed, number - 1, see_consumed);
                shared.record.set(number);
                shared.committed.store(number, commit);
            }
        });
        for number in 1..=2 {
            wait_for(&ring.committed, number, see_committed);
            assert_eq!(ring.record.get(), number);
            ring.consumed.store(number, consume);
        }
    });
}

#[test]
fn a_record_is_neither_read_early_nor_overwritten_early() {
    pass_two_records(CHOSEN);
}

#[test]
fn each_of_the_orderings_is_needed() {
    for index in 0..CHOSEN.len() {
        let mut weaker = CHOSEN;
        weaker[index] = Relaxed;
        assert!(catch_unwind(|| pass_two_records(weaker)).is_err(), "{weaker:?}");
    }
}

#[test]
fn a_writer_that_goes_to_sleep_is_woken() {
    loom::model(|| {
        let words = Arc::new([0; 2].map(AtomicU64::new));
        let shared = words.clone();
        let writer = thread::spawn(move || {
            let [consumed, waiting] = &*shared;
            waiting.store(1, Relaxed);
            // The futex call has this barrier before it compares.
            fence(SeqCst);
            consumed.load(Relaxed) == 0
        });
        let [consumed, waiting] = &*words;
        consumed.store(1, Release);
        // loom models sequential consistency only in fences.
        fence(SeqCst);
        let wakes = waiting.swap(0, Relaxed) != 0;
        let sleeps = writer.join().unwrap();
        assert!(wakes || !sleeps);
    });
}
