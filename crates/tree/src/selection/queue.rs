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

use super::lane::Fate;
use super::triggers::{Kinds, Stake};
use super::{NEVER, Selector};
use crate::Sink;
use crate::definitions::{KnownFunction, KnownSite, Payload};
use crate::emitter::{Emitter, Step, StepKind};
use crate::nesting::{Listener, Owner, Slot};

/// How many events may wait in a lane, besides its open calls.
const MAX_WAITING: usize = 1 << 16;
/// How many may wait inside a trigger that is not decided. Any more are dropped, and counted.
const MAX_IN_TRIGGER: usize = 1 << 20;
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
    stake: Stake,
    /// Counts this one's bytes for as long as it lives.
    held_bytes: Rc<Cell<usize>>,
}

impl Held {
    fn new(step: Step<'_>, stake: Stake, owner: &Rc<Owner>, held_bytes: &Rc<Cell<usize>>) -> Held {
        let held = Held {
            kind: step.kind,
            time: step.time,
            function: step.function.clone(),
            site: step.payload.map(|payload| payload.known.clone()),
            words: step.payload.map(|payload| payload.record.words().into()).unwrap_or_default(),
            owner: owner.clone(),
            stake,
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

/// The kinds of trigger that a call has turned out to be, and whether it passes its other tests.
fn test_at_end<S: Sink>(
    emitter: &mut Emitter<S>,
    call: &Held,
    end: Step<'_>,
    only_errors: bool,
) -> (Kinds, bool) {
    let Held { function, owner, stake, .. } = call;
    let steps = [call.step(), end];
    let mut passes =
        |kind, verdict| stake.decides.includes(kind) && emitter.holds_at_end(verdict, steps, owner);
    let passed = Kinds::of(
        passes(Kinds::TRACE, &function.deferred_trigger),
        passes(Kinds::FILTER, &function.trigger),
    );
    let is_trigger = stake.is_filter_trigger || passed.includes(Kinds::FILTER);
    (passed, emitter.passes_at_end(steps, owner, only_errors, is_trigger))
}

impl<S: Sink> Selector<S> {
    /// Adds a call that is about to open, and gives its position.
    pub(super) fn enqueue_undecided(
        &mut self,
        slot: Slot,
        call: Step<'_>,
        stake: Stake,
    ) -> io::Result<usize> {
        if self.held_bytes.get() > MAX_BYTES {
            let megabytes = MAX_BYTES >> 20;
            let why = format!("the calls that wait for their ends hold more than {megabytes} MiB");
            return Err(io::Error::other(why));
        }
        let lane = &mut self.lanes[slot];
        let state = State::Undecided(lane.open.len());
        lane.queue.push_back(Waiting {
            held: Held::new(call, stake, &lane.owner, &self.held_bytes),
            state,
        });
        Ok(lane.dequeued + lane.queue.len() - 1)
    }

    /// Adds a step that is to be shown, if it gets the triggers that it lacks.
    pub(super) fn enqueue(&mut self, slot: Slot, step: Step<'_>, stake: Stake) -> io::Result<()> {
        let lane = &mut self.lanes[slot];
        lane.queue.push_back(Waiting {
            held: Held::new(step, stake, &lane.owner, &self.held_bytes),
            state: State::Kept,
        });
        if !lane.own_triggers().perhaps.is_empty() && !stake.lacks.is_empty() {
            return Ok(());
        }
        if lane.queue.len() > lane.open.len() + MAX_WAITING {
            self.release(slot, step.time)?;
            self.postpone_first(slot);
        }
        if self.held_bytes.get() > ENOUGH_BYTES {
            self.empty_queue(slot)?;
        }
        self.release(slot, step.time)
    }

    /// Whether there is no room for more `events` of an undecided trigger. If so they are counted.
    pub(super) fn drops(&mut self, slot: Slot, events: u64) -> bool {
        let lane = &mut self.lanes[slot];
        let is_inside = !lane.own_triggers().perhaps.is_empty();
        let is_full = lane.queue.len() >= MAX_IN_TRIGGER || self.held_bytes.get() > ENOUGH_BYTES;
        // Once a call is missing, its callees would be shown under the wrong caller.
        let drops = is_inside && (is_full || lane.dropped > 0);
        if drops {
            lane.dropped += events;
        }
        drops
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
        let decides = call.stake.decides;
        let (passed, kept) = if too_short {
            (Kinds::NONE, false)
        } else {
            test_at_end(&mut self.emitter, call, end, self.filter.errors)
        };
        let lane = &mut self.lanes[slot];
        let mut stake = lane.queue[index].held.stake;
        stake.lacks = stake.lacks & !passed;
        lane.queue[index].state = if kept { State::Kept } else { State::Rejected };
        // The callees of a call that was too short were too, and its hits go with it.
        if too_short || !kept && index + 1 == lane.queue.len() {
            lane.queue.truncate(index);
        } else if !decides.is_empty() {
            self.settle_trigger(slot, index, passed);
        }
        // The callees go first, as so many would otherwise push an outer call out of the queue.
        self.release(slot, end.time)?;
        if kept && self.lanes[slot].own_triggers().perhaps.includes(stake.lacks) {
            self.enqueue(slot, end, stake)?;
        }
        self.report_dropped(slot, decides, passed, end.time)
    }

    pub(super) fn decide_postponed(
        &mut self,
        slot: Slot,
        call: &Held,
        end: Step<'_>,
    ) -> io::Result<()> {
        let mut passed = Kinds::NONE;
        if end.time >= self.long_enough_at(call.time) {
            let kept;
            (passed, kept) = test_at_end(&mut self.emitter, call, end, self.filter.errors);
            if kept && passed.includes(call.stake.lacks) {
                self.show(slot, call.step())?;
                self.show(slot, end)?;
            }
        }
        self.report_dropped(slot, call.stake.decides, passed, end.time)
    }

    /// Gives the events from `index` on the triggers that have passed, and throws away those that
    /// lack one which no outer call can give them.
    fn settle_trigger(&mut self, slot: Slot, index: usize, passed: Kinds) {
        let lane = &mut self.lanes[slot];
        let still_possible = lane.own_triggers().perhaps;
        let mut inside = lane.queue.split_off(index);
        inside.retain_mut(|Waiting { held, .. }| {
            held.stake.lacks = held.stake.lacks & !passed;
            still_possible.includes(held.stake.lacks)
        });
        lane.queue.append(&mut inside);
    }

    /// At the end of a call: says what there was no room for, if it was a trigger that passed.
    fn report_dropped(
        &mut self,
        slot: Slot,
        decides: Kinds,
        passed: Kinds,
        time: Nanos,
    ) -> io::Result<()> {
        let lane = &mut self.lanes[slot];
        if decides.is_empty() || lane.dropped == 0 {
            return Ok(());
        }
        if passed.is_empty() {
            if lane.own_triggers().perhaps.is_empty() {
                lane.dropped = 0;
            }
            return Ok(());
        }
        let count = std::mem::take(&mut lane.dropped);
        let owner = lane.owner.clone();
        self.dropped += count;
        self.lost(&owner, time, count)
    }

    /// Emits all that comes before the first call that is still undecided at `now`.
    pub(super) fn release(&mut self, slot: Slot, now: Nanos) -> io::Result<()> {
        while let Some(Waiting { held, state }) = self.lanes[slot].queue.front() {
            if let State::Undecided(index) = *state {
                if held.function.needs_result
                    || held.stake.waits()
                    || now < self.long_enough_at(held.time)
                {
                    return Ok(());
                }
                self.lanes[slot].open[index].fate = Fate::Shown;
            }
            match self.dequeue(slot) {
                Some(Waiting { state: State::Rejected, .. }) | None => {}
                // Its trigger was postponed, and so cannot have it inside.
                Some(Waiting { held, .. }) if !held.stake.lacks.is_empty() => {
                    self.lanes[slot].dropped += 1
                }
                Some(Waiting { held, .. }) => {
                    self.release_milestones(slot, held.time)?;
                    self.emit(slot, held.step(), Some(&held.owner))?;
                }
            }
        }
        self.release_milestones(slot, NEVER)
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
            if let Some(last) = lane.queue.iter().rposition(is_overdue) {
                let last = lane.dequeued + last;
                while self.lanes[slot].dequeued <= last {
                    self.postpone_first(slot);
                    self.release(slot, now)?;
                }
            }
            self.release_milestones(slot, now.since(PATIENCE))?;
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
