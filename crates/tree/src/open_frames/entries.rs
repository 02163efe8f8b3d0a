//! A listener that keeps the records of each open frame.

use std::io;
use std::rc::Rc;

use callscope_model::{Nanos, Record, Space, Thread};

use crate::RuntimeLane;
use crate::definitions::{Definitions, KnownFunction, Payload};
use crate::nesting::{Ending, Listener, Owner, Slot};

/// The records of deeper frames are not kept. A stack of the usual size overflows before this.
const MAX_WORDS: usize = 1 << 22;

struct Lane {
    thread: Thread,
    /// Each frame's entry, and then any `Tail` and `Loop` records that are still in force.
    words: Vec<u64>,
    /// Where each frame's records start in `words`.
    starts: Vec<usize>,
}

impl Lane {
    #[inline]
    fn keep(&mut self, record: Record<'_>) {
        if self.words.len() < MAX_WORDS {
            self.words.extend_from_slice(record.words());
        }
    }
}

#[derive(Default)]
pub(super) struct Entries {
    lanes: Vec<Lane>,
}

impl Entries {
    pub fn thread_of(&self, slot: Slot) -> Thread {
        self.lanes[slot].thread
    }

    /// The records of some lanes in the order in which they were written. The kernel's come last:
    /// they are by another clock, and any user record would have ended their frames.
    pub fn merged(&self, slots: impl Iterator<Item = Slot>, known: &Definitions) -> Vec<u64> {
        let lanes = slots.map(|slot| &self.lanes[slot].words).filter(|words| !words.is_empty());
        let lanes: Vec<&Vec<u64>> = lanes.collect();
        if let [only] = lanes[..] {
            return only.clone();
        }
        let mut records = Vec::new();
        for words in lanes {
            let mut time = Nanos(0);
            for payload in Record::all(words).filter_map(|record| known.payload(record)) {
                time = time.max(payload.record.time());
                records.push((payload.site().space == Space::Kernel, time, payload.record));
            }
        }
        records.sort_by_key(|(is_kernel, time, _)| (*is_kernel, *time));
        records.iter().flat_map(|(_, _, record)| record.words()).copied().collect()
    }

    fn put(&mut self, slot: Slot, lane: Lane) {
        match self.lanes.get_mut(slot) {
            Some(old) => *old = lane,
            None => self.lanes.push(lane),
        }
    }
}

impl Listener for Entries {
    fn open_lane(&mut self, slot: Slot, _: u64, owner: &Rc<Owner>, _: Option<RuntimeLane>) {
        self.put(slot, Lane { thread: owner.thread, words: Vec::new(), starts: Vec::new() });
    }

    fn set_owner(&mut self, slot: Slot, owner: &Rc<Owner>) {
        self.lanes[slot].thread = owner.thread;
    }

    #[inline]
    fn enter(
        &mut self,
        slot: Slot,
        _: Nanos,
        _: &Rc<KnownFunction>,
        payload: Payload<'_>,
    ) -> io::Result<()> {
        let lane = &mut self.lanes[slot];
        lane.starts.push(lane.words.len());
        lane.keep(payload.record);
        Ok(())
    }

    fn enter_inherited_trigger(&mut self, slot: Slot) {
        let lane = &mut self.lanes[slot];
        lane.starts.push(lane.words.len());
    }

    fn jump(&mut self, slot: Slot, payload: Payload<'_>) {
        self.lanes[slot].keep(payload.record);
    }

    fn end_loop(&mut self, slot: Slot) {
        let lane = &mut self.lanes[slot];
        let Some(&start) = lane.starts.last() else { return };
        // The last of the frame's records is the jump.
        if let Some(jump) = Record::all(&lane.words[start..]).skip(1).last() {
            lane.words.truncate(lane.words.len() - jump.words().len());
        }
    }

    #[inline]
    fn leave(&mut self, slot: Slot, _: Nanos, _: Ending, _: Option<Payload<'_>>) -> io::Result<()> {
        let lane = &mut self.lanes[slot];
        if let Some(start) = lane.starts.pop() {
            lane.words.truncate(start);
        }
        Ok(())
    }

    fn split(&mut self, from: Slot, kept: usize, to: Slot, _: u64) -> io::Result<()> {
        let old = &mut self.lanes[from];
        let mut starts = old.starts.split_off(kept);
        let first = starts.first().copied().unwrap_or(old.words.len());
        for start in &mut starts {
            *start -= first;
        }
        let lane = Lane { thread: old.thread, words: old.words.split_off(first), starts };
        self.put(to, lane);
        Ok(())
    }
}
