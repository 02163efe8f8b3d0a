//! Kernel records that wait for their place among a thread's user records.
//!
//! Order is by ring position, not by clock: the two sides read different clocks, and converted
//! times would misorder close events.

use std::collections::VecDeque;

use callscope_model::Thread;
use rustc_hash::FxHashMap;

type Positioned = (u64, Box<[u64]>);

/// The waiting records of every thread.
#[derive(Default)]
pub struct Inbox {
    waiting: FxHashMap<Thread, VecDeque<Positioned>>,
}

impl Inbox {
    /// Adds a record made when the head of the thread's user ring was at `position`.
    pub fn push(&mut self, thread: Thread, position: u64, record: &[u64]) {
        self.waiting.entry(thread).or_default().push_back((position, record.into()));
    }

    /// The position of the thread's oldest waiting record.
    pub fn next_position(&self, thread: Thread) -> Option<u64> {
        Some(self.waiting.get(&thread)?.front()?.0)
    }

    /// Appends to `words` the thread's records that belong at or before `position`.
    pub fn take(&mut self, thread: Thread, position: u64, words: &mut Vec<u64>) {
        let Some(queue) = self.waiting.get_mut(&thread) else { return };
        while let Some((_, record)) = queue.pop_front_if(|(at, _)| *at <= position) {
            words.extend_from_slice(&record);
        }
        if queue.is_empty() {
            self.waiting.remove(&thread);
        }
    }

    /// The threads that have records waiting.
    pub fn threads(&self) -> Vec<Thread> {
        self.waiting.keys().copied().collect()
    }
}
