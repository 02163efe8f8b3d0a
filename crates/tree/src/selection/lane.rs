//! The open calls of one lane, and the place in the tree of each event on it.

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;

use callscope_model::{Nanos, Role};

use super::milestones::HeldMilestone;
use super::queue::{Held, Waiting};
use super::triggers::{Inside, Kinds};
use crate::definitions::{KnownFunction, Payload};
use crate::emitter::{Emitter, Position, Step, StepKind};
use crate::nesting::{Ending, Owner, Slot};
use crate::numbers::Numbers;
use crate::{CallId, End, EventKind, Outcome, RuntimeLane, Sink, Spent};

pub(super) enum Fate {
    Hidden,
    /// Its call has been emitted, or is in the queue and certain to be.
    Shown,
    /// Its call is at this position in the queue.
    Undecided(usize),
    /// Still undecided, but taken out of the queue so that what follows need not wait.
    Postponed(Box<Held>),
}

pub(super) struct OpenCall {
    /// `None` for a trigger that a forked child was already inside.
    pub function: Option<Rc<KnownFunction>>,
    pub start: Nanos,
    /// What [`Lane::spent`] was just before it began.
    pub spent_before: Spent,
    pub triggers: Inside,
    pub fate: Fate,
}

/// A call that the sink has been given, and that has not ended.
#[derive(Clone, Copy)]
pub(super) struct Emitted {
    pub id: CallId,
    /// The durations of its callees that have ended.
    callees: Nanos,
}

pub(super) struct Lane {
    pub id: u64,
    pub owner: Rc<Owner>,
    pub runtime: Option<RuntimeLane>,
    /// The lane that this one interrupted or was resumed by. The id tells if the slot was reused.
    pub parent: Option<(Slot, u64)>,
    /// The triggers that the parent was inside.
    pub inherited: Kinds,
    /// The depth of its outermost shown call, and the call of another lane that it is inside.
    pub base: u32,
    pub outer: Option<CallId>,
    /// How many of its open calls have left the queue to be shown, or cut by the depth limit.
    pub shown: u32,
    /// Those of them within the limit, and then spare entries, which keep their indexes.
    pub emitted: Vec<Emitted>,
    /// The totals since it was opened.
    pub spent: Spent,
    pub open: Vec<OpenCall>,
    pub queue: VecDeque<Waiting>,
    /// Those that came while the queue was not empty.
    pub milestones: VecDeque<HeldMilestone>,
    /// The position of the queue's front, among all that was ever in it.
    pub dequeued: usize,
    /// How many events of an undecided trigger there was no room for.
    pub dropped: u64,
}

impl Lane {
    pub fn new(id: u64, owner: Rc<Owner>, runtime: Option<RuntimeLane>) -> Lane {
        Lane {
            id,
            owner,
            runtime,
            parent: None,
            inherited: Kinds::NONE,
            base: 0,
            outer: None,
            shown: 0,
            emitted: Vec::new(),
            spent: Spent::default(),
            open: Vec::new(),
            queue: VecDeque::new(),
            milestones: VecDeque::new(),
            dequeued: 0,
            dropped: 0,
        }
    }

    #[inline]
    pub fn own_triggers(&self) -> Inside {
        self.open.last().map(|call| call.triggers).unwrap_or_default()
    }

    /// The call that the next one to be shown would be inside.
    #[inline(always)]
    pub fn innermost(&self) -> Option<CallId> {
        match self.emitted.get((self.shown as usize).wrapping_sub(1)) {
            Some(call) => Some(call.id),
            None => self.outer,
        }
    }

    #[inline(always)]
    pub fn push(
        &mut self,
        function: &Rc<KnownFunction>,
        entry: Payload<'_>,
        start: Nanos,
        triggers: Inside,
        fate: Fate,
    ) {
        let spent_before = self.spent;
        self.count_probe(function, Some(entry));
        let function = Some(function.clone());
        self.open.push(OpenCall { function, start, spent_before, triggers, fate });
    }

    /// Counts a probe of this function. Its cost falls after the time in its record.
    #[inline(always)]
    pub fn count_probe(&mut self, function: &KnownFunction, payload: Option<Payload<'_>>) {
        // Whole totals are added, as a wide load of what narrow stores have just written stalls.
        const fn cost(probes: u64, reading_probes: u64) -> Spent {
            Spent { probes, reading_probes, blocked: Nanos(0), preempted: Nanos(0) }
        }
        static COSTS: [[Spent; 2]; 2] = [[cost(0, 0), cost(0, 1)], [cost(1, 0), cost(1, 1)]];
        let reads_memory = payload.is_some_and(|payload| payload.known.reads_memory);
        self.spent += COSTS[usize::from(function.is_in_user_space)][usize::from(reads_memory)];
    }

    /// Takes the innermost open call, and says how it ended.
    #[inline(always)]
    pub fn pop(
        &mut self,
        time: Nanos,
        ending: Ending,
        exit: Option<Payload<'_>>,
    ) -> Option<(Rc<KnownFunction>, StepKind, Fate)> {
        let OpenCall { function, start, spent_before, fate, .. } = self.open.pop()?;
        let function = function?;
        let spent = self.spent.since(spent_before);
        self.count_probe(&function, exit);
        Some((function, StepKind::End { ending, duration: time.since(start), spent }, fate))
    }

    /// `owner` is the thread that made a step which has been held, as lanes move between threads.
    /// `numbers` is for [`Emitter::emit`].
    #[inline(always)]
    pub fn emit<S: Sink>(
        &mut self,
        step: Step<'_>,
        owner: Option<&Owner>,
        numbers: Option<&Numbers>,
        depth_limit: u32,
        emitter: &mut Emitter<S>,
    ) -> io::Result<()> {
        self.shown -= u32::from(matches!(step.kind, StepKind::End { .. }));
        let level = self.shown as usize;
        let depth = self.base.saturating_add(self.shown);
        let parent = self.innermost();
        self.shown += u32::from(matches!(step.kind, StepKind::Call));
        if depth >= depth_limit {
            return Ok(());
        }
        match step.kind {
            StepKind::Call => {
                let call = self.begin_call(level, emitter);
                let at = self.position(owner, depth, parent);
                emitter.emit(step, at, numbers, || EventKind::Call(call))
            }
            StepKind::End { ending, duration, spent } => {
                let Emitted { id, callees } = self.emitted[level];
                if let Some(caller) = self.emitted.get_mut(level.wrapping_sub(1)) {
                    caller.callees += duration;
                }
                emitter.emit(step, self.position(owner, depth, parent), numbers, || {
                    EventKind::End(End {
                        call: id,
                        duration,
                        own: duration.since(callees),
                        spent,
                        outcome: match ending {
                            Ending::Unwound(cause) => Outcome::Unwound(cause),
                            _ => Outcome::Returned(None),
                        },
                        failed: false,
                        errno: None,
                    })
                })
            }
            StepKind::Hit => {
                let at = self.position(owner, depth, parent);
                emitter.emit(step, at, numbers, || hit_at(step.payload))
            }
            StepKind::OffCpu => emitter.emit_off_cpu(step, self.position(owner, depth, parent)),
        }
    }

    #[inline(always)]
    fn position<'a>(
        &'a self,
        owner: Option<&'a Owner>,
        depth: u32,
        parent: Option<CallId>,
    ) -> Position<'a> {
        let owner = owner.unwrap_or(&self.owner);
        Position { owner, lane: self.id, runtime_lane: self.runtime, depth, parent }
    }

    #[inline(always)]
    fn begin_call<S: Sink>(&mut self, level: usize, emitter: &mut Emitter<S>) -> CallId {
        if level >= self.emitted.len() {
            self.add_spare_entry(emitter.take_index());
        }
        emitter.calls += 1;
        let call = &mut self.emitted[level];
        call.id.number = emitter.calls;
        call.callees = Nanos(0);
        call.id
    }

    #[cold]
    fn add_spare_entry(&mut self, index: u32) {
        self.emitted.push(Emitted { id: CallId { number: 0, index }, callees: Nanos(0) });
    }
}

fn hit_at(payload: Option<Payload<'_>>) -> EventKind {
    match payload.map(|payload| &payload.site().role) {
        Some(Role::Hit { file, line, inlined }) => {
            EventKind::Hit { file: file.clone(), line: *line, inlined: *inlined }
        }
        _ => EventKind::Hit { file: None, line: None, inlined: false },
    }
}
