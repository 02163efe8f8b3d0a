//! The open calls of one lane, and the place in the tree of each event on it.

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;

use callscope_model::{Nanos, Role, Space};

use super::milestones::HeldMilestone;
use super::queue::{Held, Waiting};
use super::triggers::{Inside, Kinds};
use crate::definitions::{KnownFunction, Payload};
use crate::emitter::{Emitter, Position, Step, StepKind};
use crate::nesting::{Ending, Owner, Slot};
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
    /// What [`Lane::spent`] was when it began.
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
        let spent_before = self.count_probe(function);
        self.count_reads(entry);
        // Made in its place. `push` would make it on the stack, and stall as it copied it from there.
        self.open.extend(std::iter::once_with(|| OpenCall {
            function: Some(function.clone()),
            start,
            spent_before,
            triggers,
            fate,
        }));
    }

    /// Counts a probe of this function, and gives the totals with it.
    #[inline(always)]
    fn count_probe(&mut self, function: &KnownFunction) -> Spent {
        // Field by field: a wide load of what narrow stores have just written stalls the processor.
        let Spent { probes, reading_probes, blocked, preempted } = self.spent;
        let probes = probes + probes_of(function);
        self.spent.probes = probes;
        Spent { probes, reading_probes, blocked, preempted }
    }

    /// A probe reads memory after it has read the clock, so that cost falls after its record.
    #[inline(always)]
    pub fn count_reads(&mut self, payload: Payload<'_>) {
        self.spent.reading_probes += u64::from(payload.known.reads_memory);
    }

    /// Takes the innermost open call, and says how it ended.
    #[inline(always)]
    pub fn pop(
        &mut self,
        time: Nanos,
        ending: Ending,
        exit: Option<Payload<'_>>,
    ) -> Option<(Rc<KnownFunction>, StepKind, Fate)> {
        let call = self.open.last_mut()?;
        let function = call.function.take();
        let fate = std::mem::replace(&mut call.fate, Fate::Hidden);
        let start = call.start;
        let Spent { probes, reading_probes, blocked, preempted } = call.spent_before;
        self.open.truncate(self.open.len() - 1);
        let function = function?;
        let spent =
            self.count_probe(&function).since(Spent { probes, reading_probes, blocked, preempted });
        if let Some(exit) = exit {
            self.count_reads(exit);
        }
        Some((function, StepKind::End { ending, duration: time.since(start), spent }, fate))
    }

    /// `owner` is the thread that made a step which has been held, as lanes move between threads.
    #[inline(always)]
    pub fn emit<S: Sink>(
        &mut self,
        step: Step<'_>,
        owner: Option<&Owner>,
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
        let kind = match step.kind {
            StepKind::Call => EventKind::Call(self.begin_call(level, emitter)),
            StepKind::End { ending, duration, spent } => {
                let Emitted { id, callees } = self.emitted[level];
                if let Some(caller) = self.emitted.get_mut(level.wrapping_sub(1)) {
                    caller.callees += duration;
                }
                let outcome = match ending {
                    Ending::Unwound(cause) => Outcome::Unwound(cause),
                    _ => Outcome::Returned(None),
                };
                let own = duration.since(callees);
                EventKind::End(End {
                    call: id,
                    duration,
                    own,
                    spent,
                    outcome,
                    failed: false,
                    errno: None,
                })
            }
            StepKind::Hit => hit_at(step.payload),
            StepKind::OffCpu => {
                return emitter.emit_off_cpu(step, self.position(owner, depth, parent));
            }
        };
        emitter.emit(kind, step, self.position(owner, depth, parent))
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

/// How many user probes a record of this function stands for.
#[inline(always)]
pub(super) fn probes_of(function: &KnownFunction) -> u64 {
    u64::from(function.function.space == Space::User)
}

fn hit_at(payload: Option<Payload<'_>>) -> EventKind {
    match payload.map(|payload| &payload.site().role) {
        Some(Role::Hit { file, line, inlined }) => {
            EventKind::Hit { file: file.clone(), line: *line, inlined: *inlined }
        }
        _ => EventKind::Hit { file: None, line: None, inlined: false },
    }
}
