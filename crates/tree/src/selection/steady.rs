//! A lane in which calls are shown as they come, with nothing to wait for.

use std::io;
use std::rc::Rc;

use callscope_model::Nanos;

use super::lane::{Fate, Lane, OpenCall};
use super::triggers::Kinds;
use super::{NEVER, Selector};
use crate::definitions::{KnownFunction, Payload};
use crate::emitter::{Emitter, Step, StepKind};
use crate::nesting::{Ending, Slot};
use crate::{Sink, Spent};

/// A call that has been shown, and is not yet among its lane's open calls.
#[derive(Clone, Copy)]
pub(crate) struct Noted<'a> {
    pub sp: u64,
    pub start: Nanos,
    pub spent_before: Spent,
    pub function: &'a Rc<KnownFunction>,
    pub entry: Payload<'a>,
}

pub(crate) struct Steady<'a, S> {
    lane: &'a mut Lane,
    emitter: &'a mut Emitter<S>,
    /// The kinds of trigger that a call must be inside, other than by way of the lane's parent.
    required_triggers: Kinds,
    depth_limit: u32,
}

impl<S: Sink> Selector<S> {
    #[inline(always)]
    pub fn steady(&mut self, slot: Slot) -> Option<Steady<'_, S>> {
        let lane = &mut self.lanes[slot];
        let ignores_time =
            self.min_time == Nanos(0) && self.since == Nanos(0) && self.until == NEVER;
        (ignores_time && lane.queue.is_empty() && lane.owner.shown).then_some(Steady {
            required_triggers: self.required_triggers & !lane.inherited,
            lane,
            emitter: &mut self.emitter,
            depth_limit: self.depth_limit,
        })
    }
}

impl<S: Sink> Steady<'_, S> {
    /// Whether a plain function's call would be shown, at a depth that is already known.
    #[inline(always)]
    pub fn shows_calls(&self) -> bool {
        let inside = self.lane.own_triggers().surely & (self.required_triggers | Kinds::HIDING);
        self.lane.shown != 0 && inside == self.required_triggers
    }

    /// The lane's totals so far.
    #[inline(always)]
    pub fn spent(&self) -> Spent {
        self.lane.spent
    }

    /// As the listener's `enter`, given [`Steady::shows_calls`], but the call is not made open.
    #[inline(always)]
    pub fn show_entry(
        &mut self,
        time: Nanos,
        function: &Rc<KnownFunction>,
        payload: Payload<'_>,
    ) -> io::Result<()> {
        self.lane.count_probe(function, Some(payload));
        let step = Step { kind: StepKind::Call, time, function, payload: Some(payload) };
        self.lane.emit(step, None, payload.known.numbers.as_ref(), self.depth_limit, self.emitter)
    }

    /// Makes open a call whose entry has been shown.
    pub fn keep_open(&mut self, Noted { function, entry, start, spent_before, .. }: Noted<'_>) {
        let mut triggers = self.lane.own_triggers();
        triggers.surely = triggers.surely | Kinds::of(entry.site().trigger, false);
        let function = Some(function.clone());
        let call = OpenCall { function, start, spent_before, triggers, fate: Fate::Shown };
        self.lane.open.push(call);
    }

    /// Takes the innermost open call if it is shown: its function, its start and the totals then.
    #[inline(always)]
    pub fn take_shown_call(&mut self) -> Option<(Rc<KnownFunction>, Nanos, Spent)> {
        let call = self.lane.open.pop_if(|call| matches!(call.fate, Fate::Shown))?;
        Some((call.function?, call.start, call.spent_before))
    }

    /// As the listener's `leave` at its own exit, for a shown call that is not among the open ones.
    #[inline(always)]
    pub fn show_return(
        &mut self,
        time: Nanos,
        function: &Rc<KnownFunction>,
        (start, spent_before): (Nanos, Spent),
        payload: Payload<'_>,
    ) -> io::Result<()> {
        let spent = self.lane.spent.since(spent_before);
        self.lane.count_probe(function, Some(payload));
        let kind = StepKind::End { ending: Ending::Returned, duration: time.since(start), spent };
        let step = Step { kind, time, function, payload: Some(payload) };
        let is_own = payload.site().function == Some(function.id);
        let numbers = payload.known.numbers.as_ref().filter(|_| is_own);
        self.lane.emit(step, None, numbers, self.depth_limit, self.emitter)
    }
}
