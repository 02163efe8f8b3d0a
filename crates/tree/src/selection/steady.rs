//! A lane in which calls are shown as they come, with nothing to wait for.

use std::io;
use std::rc::Rc;

use callscope_model::Nanos;

use super::lane::{Fate, Lane, OpenCall};
use super::triggers::Kinds;
use super::{NEVER, Selector};
use crate::Sink;
use crate::definitions::{KnownFunction, Payload};
use crate::emitter::{Emitter, Step, StepKind};
use crate::nesting::{Ending, Slot};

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

    #[inline(always)]
    pub fn has_shown_innermost(&self) -> bool {
        matches!(self.lane.open.last(), Some(OpenCall { fate: Fate::Shown, .. }))
    }

    /// As the listener's `enter`, given [`Steady::shows_calls`].
    #[inline(always)]
    pub fn enter(
        &mut self,
        time: Nanos,
        function: &Rc<KnownFunction>,
        payload: Payload<'_>,
    ) -> io::Result<()> {
        let mut triggers = self.lane.own_triggers();
        triggers.surely = triggers.surely | Kinds::of(payload.site().trigger, false);
        self.lane.push(function, payload, time, triggers, Fate::Shown);
        let step = Step { kind: StepKind::Call, time, function, payload: Some(payload) };
        self.lane.emit(step, None, self.depth_limit, self.emitter)
    }

    /// As the listener's `leave` at the call's own exit, given [`Steady::has_shown_innermost`].
    #[inline(always)]
    pub fn leave(&mut self, time: Nanos, payload: Payload<'_>) -> io::Result<()> {
        let Some((function, kind, _)) = self.lane.pop(time, Ending::Returned, Some(payload)) else {
            return Ok(());
        };
        let step = Step { kind, time, function: &function, payload: Some(payload) };
        self.lane.emit(step, None, self.depth_limit, self.emitter)
    }
}
