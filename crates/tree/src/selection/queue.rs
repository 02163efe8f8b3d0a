//! Events that wait behind a call whose fate depends on its duration or its result.
//!
//! A queue is either empty or starts with an undecided call. One that is rejected with nothing
//! kept behind it leaves no trace, so a queue normally holds little more than the open calls. If
//! it grows too long, its first call is postponed: should that call pass in the end, it is shown
//! then, without its callees inside it.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use callscope_model::{Nanos, Record};

use super::Selector;
use super::lane::Fate;
use crate::Sink;
use crate::definitions::{KnownFunction, KnownSite, Payload};
use crate::emitter::{Step, StepKind};
use crate::nesting::{Owner, Slot};

/// How many events may wait in a lane, besides its open calls.
const MAX_WAITING: usize = 1 << 16;
/// How long a live trace holds a failure back, in case its caller fails too. A server's `main` never ends.
const PATIENCE: Nanos = Nanos(500_000_000);
/// Once all the lanes hold this many bytes, each lets its events go as if its queue were too long.
const ENOUGH_BYTES: usize = 256 << 20;
/// Open calls cannot be let go, and only in a forged stream do they come to this much.
const MAX_BYTES: usize = 2 * ENOUGH_BYTES;

/// A [`Step`] that owns its parts.
pub(super) struct Held {
    kind: StepKind,
    time: Nanos,
    function: Rc<KnownFunction>,
    site: Option<Rc<KnownSite>>,
    /// The step's record, if it has one.
    words: Box<[u64]>,
    owner: Rc<Owner>,
    /// Counts this one's bytes for as long as it lives.
    held_bytes: Rc<Cell<usize>>,
}

impl Held {
    fn new(step: Step<'_>, owner: &Rc<Owner>, held_bytes: &Rc<Cell<usize>>) -> Held {
        let held = Held {
            kind: step.kind,
            time: step.time,
            function: step.function.clone(),
            site: step.payload.map(|payload| payload.known.clone()),
            words: step.payload.map(|payload| payload.record.words().into()).unwrap_or_default(),
            owner: owner.clone(),
            held_bytes: held_bytes.clone(),
        };
        held_bytes.update(|bytes| bytes + held.size());
        held
    }

    fn size(&self) -> usize {
        size_of::<Waiting>() + size_of_val(&*self.words)
    }

    fn step(&self) -> Step<'_> {
        let parts = self.site.as_ref().zip(Record::split(&self.words));
        let payload = parts.map(|(known, (record, _))| Payload { known, record });
        Step { kind: self.kind, time: self.time, function: &self.function, payload }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.held_bytes.update(|bytes| bytes - self.size());
    }
}

pub(super) struct Waiting {
    held: Held,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    /// The call at this index among the lane's open ones.
    Undecided(usize),
    Kept,
    Rejected,
}

impl<S: Sink> Selector<S> {
    /// Adds a call that is about to open, and gives its position.
    pub(super) fn enqueue_undecided(&mut self, slot: Slot, call: Step<'_>) -> io::Result<usize> {
        if self.held_bytes.get() > MAX_BYTES {
            let megabytes = MAX_BYTES >> 20;
            let why = format!("the calls that wait for their ends hold more than {megabytes} MiB");
            return Err(io::Error::other(why));
        }
        let lane = &mut self.lanes[slot];
        let state = State::Undecided(lane.open.len());
        lane.queue
            .push_back(Waiting { held: Held::new(call, &lane.owner, &self.held_bytes), state });
        Ok(lane.dequeued + lane.queue.len() - 1)
    }

    /// Adds a step that is to be shown.
    pub(super) fn enqueue(&mut self, slot: Slot, step: Step<'_>) -> io::Result<()> {
        let lane = &mut self.lanes[slot];
        lane.queue.push_back(Waiting {
            held: Held::new(step, &lane.owner, &self.held_bytes),
            state: State::Kept,
        });
        if lane.queue.len() > lane.open.len() + MAX_WAITING {
            self.release(slot, step.time)?;
            self.postpone_first(slot);
        }
        if self.held_bytes.get() > ENOUGH_BYTES {
            self.empty_queue(slot)?;
        }
        self.release(slot, step.time)
    }

    /// Ends a call that is still in the queue.
    pub(super) fn decide_queued(
        &mut self,
        slot: Slot,
        position: usize,
        end: Step<'_>,
    ) -> io::Result<()> {
        let lane = &self.lanes[slot];
        let index = position - lane.dequeued;
        let call = &lane.queue[index].held;
        let too_short = end.time < self.long_enough_at(call.time);
        let kept = !too_short
            && self.emitter.passes_at_end([call.step(), end], &call.owner, self.filter.errors);
        let queue = &mut self.lanes[slot].queue;
        if kept {
            queue[index].state = State::Kept;
            return self.enqueue(slot, end);
        }
        // The callees of a call that was too short were too, and its hits go with it.
        if too_short || index + 1 == queue.len() {
            queue.truncate(index);
        } else {
            queue[index].state = State::Rejected;
        }
        self.release(slot, end.time)
    }

    pub(super) fn decide_postponed(
        &mut self,
        slot: Slot,
        call: &Held,
        end: Step<'_>,
    ) -> io::Result<()> {
        if end.time >= self.long_enough_at(call.time)
            && self.emitter.passes_at_end([call.step(), end], &call.owner, self.filter.errors)
        {
            self.show(slot, call.step())?;
            self.show(slot, end)?;
        }
        Ok(())
    }

    /// Emits all that comes before the first call that is still undecided at `now`.
    pub(super) fn release(&mut self, slot: Slot, now: Nanos) -> io::Result<()> {
        while let Some(Waiting { held, state }) = self.lanes[slot].queue.front() {
            if let State::Undecided(index) = *state {
                if held.function.needs_result || now < self.long_enough_at(held.time) {
                    break;
                }
                self.lanes[slot].open[index].fate = Fate::Shown;
            }
            match self.dequeue(slot) {
                Some(Waiting { state: State::Rejected, .. }) | None => {}
                Some(Waiting { held, .. }) => self.emit(slot, held.step(), Some(&held.owner))?,
            }
        }
        Ok(())
    }

    /// As [`Selector::release`], in every lane. Failures that have waited long are let go too.
    pub fn release_all(&mut self, now: Nanos) -> io::Result<()> {
        for slot in 0..self.lanes.len() {
            self.release(slot, now)?;
            if !self.filter.errors {
                continue;
            }
            let lane = &self.lanes[slot];
            let is_overdue = |waiting: &Waiting| {
                matches!(waiting.state, State::Kept) && waiting.held.time + PATIENCE < now
            };
            let Some(last) = lane.queue.iter().rposition(is_overdue) else { continue };
            let last = lane.dequeued + last;
            while self.lanes[slot].dequeued <= last {
                self.postpone_first(slot);
                self.release(slot, now)?;
            }
        }
        Ok(())
    }

    /// Postpones every undecided call, and emits the rest.
    pub(super) fn empty_queue(&mut self, slot: Slot) -> io::Result<()> {
        while !self.lanes[slot].queue.is_empty() {
            self.postpone_first(slot);
            self.release(slot, Nanos(0))?;
        }
        Ok(())
    }

    fn postpone_first(&mut self, slot: Slot) {
        let first = self.lanes[slot].queue.front().map(|waiting| waiting.state);
        if let Some(State::Undecided(index)) = first
            && let Some(Waiting { held, .. }) = self.dequeue(slot)
        {
            self.lanes[slot].open[index].fate = Fate::Postponed(Box::new(held));
        }
    }

    fn dequeue(&mut self, slot: Slot) -> Option<Waiting> {
        let lane = &mut self.lanes[slot];
        let first = lane.queue.pop_front()?;
        lane.dequeued += 1;
        Some(first)
    }
}
