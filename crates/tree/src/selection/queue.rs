//! Events that wait behind a call whose fate depends on its duration or its result.
//!
//! A queue is either empty or starts with an undecided call. One that is rejected with nothing
//! kept behind it leaves no trace, so a queue normally holds little more than the open calls. If
//! it grows too long, its first call is postponed: should that call pass in the end, it is shown
//! then, without its callees inside it.

use std::io;
use std::rc::Rc;

use crate::Sink;

use super::{Fate, Selector, Slot};
use crate::definitions::{KnownFunction, KnownSite, Payload};
use crate::emitter::{Owner, Step, StepKind};

/// How many events may wait in a lane, besides its open calls.
const MAX_WAITING: usize = 1 << 16;

/// A [`Step`] that owns its parts.
pub(super) struct Held {
    kind: StepKind,
    time_ns: u64,
    function: Rc<KnownFunction>,
    payload: Option<(Rc<KnownSite>, Box<[u64]>)>,
    owner: Rc<Owner>,
}

impl Held {
    fn new(step: Step<'_>, owner: &Rc<Owner>) -> Held {
        Held {
            kind: step.kind,
            time_ns: step.time_ns,
            function: step.function.clone(),
            payload: step.payload.map(|payload| (payload.known.clone(), payload.words.into())),
            owner: owner.clone(),
        }
    }

    fn step(&self) -> Step<'_> {
        let payload = self.payload.as_ref().map(|(known, words)| Payload { known, words });
        Step { kind: self.kind, time_ns: self.time_ns, function: &self.function, payload }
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
    pub(super) fn enqueue_undecided(&mut self, slot: Slot, call: Step<'_>) -> usize {
        let lane = &mut self.lanes[slot];
        let state = State::Undecided(lane.open.len());
        lane.queue.push_back(Waiting { held: Held::new(call, &lane.owner), state });
        lane.dequeued + lane.queue.len() - 1
    }

    /// Adds a step that is to be shown.
    pub(super) fn enqueue(&mut self, slot: Slot, step: Step<'_>) -> io::Result<()> {
        let lane = &mut self.lanes[slot];
        lane.queue.push_back(Waiting { held: Held::new(step, &lane.owner), state: State::Kept });
        if lane.queue.len() > lane.open.len() + MAX_WAITING {
            self.release(slot, step.time_ns)?;
            self.postpone_first(slot);
        }
        self.release(slot, step.time_ns)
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
        let too_short = end.time_ns < self.long_enough_at(call.time_ns);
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
        self.release(slot, end.time_ns)
    }

    pub(super) fn decide_postponed(
        &mut self,
        slot: Slot,
        call: &Held,
        end: Step<'_>,
    ) -> io::Result<()> {
        if end.time_ns >= self.long_enough_at(call.time_ns)
            && self.emitter.passes_at_end([call.step(), end], &call.owner, self.filter.errors)
        {
            self.show(slot, call.step())?;
            self.show(slot, end)?;
        }
        Ok(())
    }

    /// Emits all that comes before the first call that is still undecided at `now_ns`.
    pub(super) fn release(&mut self, slot: Slot, now_ns: u64) -> io::Result<()> {
        while let Some(Waiting { held, state }) = self.lanes[slot].queue.front() {
            if let State::Undecided(index) = *state {
                if held.function.needs_result || now_ns < self.long_enough_at(held.time_ns) {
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

    /// Postpones every undecided call, and emits the rest.
    pub(super) fn empty_queue(&mut self, slot: Slot) -> io::Result<()> {
        while !self.lanes[slot].queue.is_empty() {
            self.postpone_first(slot);
            self.release(slot, 0)?;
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
        lane.queue.pop_front().inspect(|_| lane.dequeued += 1)
    }
}
