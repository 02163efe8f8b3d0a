//! The times for which a thread was off the CPU. Each is shown like a leaf call.

use std::io;

use callscope_model::{Span, ThreadState};

use super::Selector;
use super::triggers::{Kinds, Stake};
use crate::definitions::Payload;
use crate::emitter::{Step, StepKind};
use crate::nesting::Slot;
use crate::{Sink, Spent};

impl<S: Sink> Selector<S> {
    /// Counts a span for every call that is open in `slots`, and shows it in the latest of them.
    pub(super) fn add_span(&mut self, slots: &[Slot], payload: Payload<'_>) -> io::Result<()> {
        let Some(span) = Span::of(payload.record) else { return Ok(()) };
        let more = match span.state {
            ThreadState::Blocked => Spent { blocked: span.duration(), ..Spent::default() },
            ThreadState::Preempted => Spent { preempted: span.duration(), ..Spent::default() },
        };
        for slot in slots {
            self.lanes[*slot].spent += more;
        }

        let innermost =
            slots.iter().filter_map(|slot| Some((*slot, self.lanes[*slot].open.last()?)));
        let Some((slot, call)) = innermost.max_by_key(|(_, call)| call.start) else {
            return Ok(());
        };
        let Some(function) = call.function.clone() else { return Ok(()) };
        let lane = &self.lanes[slot];
        let inside = call.triggers.surely | lane.inherited;
        let lacks = self.required_triggers & !inside;
        let is_wanted = lane.owner.shown
            && !self.filter.errors
            && !inside.includes(Kinds::HIDING)
            && call.triggers.perhaps.includes(lacks)
            && span.end >= self.long_enough_at(span.start)
            && span.start <= self.until;
        let step = Step {
            kind: StepKind::OffCpu,
            time: span.end,
            function: &function,
            payload: Some(payload),
        };
        if !is_wanted {
            Ok(())
        } else if lacks.is_empty() {
            self.show(slot, step)
        } else if self.drops(slot, 1) {
            Ok(())
        } else {
            self.enqueue(slot, step, Stake { lacks, ..Stake::default() })
        }
    }
}
