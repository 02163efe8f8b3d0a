//! The middle stage: which calls are shown, at what depth and inside which call.
//!
//! Most calls are decided on entry. Those that depend on a duration or a result wait in their
//! lane's queue, with everything that follows them: see [`queue`].

mod lane;
mod milestones;
mod off_cpu;
mod queue;
mod steady;
mod triggers;

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use callscope_arch::Registers;
use callscope_model::{Nanos, Provider, Start, Thread};
use rustc_hash::FxHashSet;

use self::lane::{Fate, Lane, OpenCall};
pub(crate) use self::steady::Noted;
use self::triggers::{Inside, Kinds, Stake};
use crate::definitions::{KnownFunction, Payload};
use crate::emitter::{Emitter, Step, StepKind};
use crate::filter::Filter;
use crate::nesting::{Ending, Listener, Owner, Slot};
use crate::{CallId, Loss, RuntimeLane, Sink, Spent};

const NEVER: Nanos = Nanos(u64::MAX);

pub(crate) struct Selector<S> {
    pub emitter: Emitter<S>,
    pub filter: Filter,
    /// Functions with a way out that has no probe.
    pub partly_observed: FxHashSet<Box<str>>,
    /// How many events of triggers that passed there was no room for.
    pub dropped: u64,
    lanes: Vec<Lane>,
    /// The bytes that wait in all the queues.
    held_bytes: Rc<Cell<usize>>,
    required_triggers: Kinds,
    depth_limit: u32,
    min_time: Nanos,
    since: Nanos,
    until: Nanos,
}

impl<S: Sink> Selector<S> {
    pub fn new(sink: S, filter: Filter) -> Self {
        Selector {
            emitter: Emitter::new(sink),
            filter,
            partly_observed: FxHashSet::default(),
            dropped: 0,
            lanes: Vec::new(),
            held_bytes: Rc::default(),
            required_triggers: Kinds::NONE,
            depth_limit: u32::MAX,
            min_time: Nanos(0),
            since: Nanos(0),
            until: NEVER,
        }
    }

    /// Joins the trace's own selection to the filter, and starts the sink.
    pub fn start(&mut self, start: &Start) -> io::Result<()> {
        // Only a forged stream starts twice, and the limits must not change under open calls.
        if !self.lanes.is_empty() {
            return Ok(());
        }
        let filter = &self.filter;
        let selection = start.selection;
        self.emitter.start = start.time;
        self.emitter.registers = Registers::of(start.architecture);
        self.required_triggers = Kinds::of(selection.triggered, !filter.triggers.is_empty());
        self.depth_limit =
            selection.depth.into_iter().chain(filter.depth).min().unwrap_or(u32::MAX);
        self.min_time = selection.min_time.max(filter.min_time).unwrap_or_default();
        self.since = filter.since.map_or(Nanos(0), |since| start.time + since);
        self.until = filter.until.map_or(NEVER, |until| start.time + until);
        self.emitter.sink.start(start)
    }

    /// The triggers that a call or hit is inside, and its stake unless something already hides it.
    #[inline(always)]
    fn judge(
        &mut self,
        slot: Slot,
        step: Step<'_>,
        is_trace_trigger: bool,
    ) -> (Inside, Option<Stake>) {
        let lane = &self.lanes[slot];
        let known = step.function;
        let mut own = Kinds::of(is_trace_trigger, false);
        let mut stake = Stake::default();
        let mut wanted = true;
        if !known.plain {
            let mut holds = |verdict| self.emitter.holds_on_entry(verdict, step, &lane.owner);
            let is_call = matches!(step.kind, StepKind::Call);
            stake.is_filter_trigger = holds(&known.trigger);
            if is_call {
                let of_trace = is_trace_trigger && known.deferred_trigger.needs_result();
                stake.decides =
                    Kinds::of(of_trace, !stake.is_filter_trigger && known.trigger.needs_result());
            }
            own = Kinds::of(is_trace_trigger, stake.is_filter_trigger) & !stake.decides;
            let may_pass = stake.is_filter_trigger
                || stake.decides.includes(Kinds::FILTER)
                || is_call && known.shown.needs_result();
            wanted = (may_pass || holds(&known.shown)) && !holds(&known.excluded);
            if holds(&known.hidden) {
                own = own | Kinds::HIDING;
            }
        }
        let mut inside = lane.own_triggers();
        inside.surely = inside.surely | own;
        stake.lacks = self.required_triggers & !(inside.surely | lane.inherited);
        wanted &= !(inside.surely | lane.inherited).includes(Kinds::HIDING);
        let perhaps = inside.perhaps | stake.decides;
        if !(wanted && perhaps.includes(stake.lacks) && lane.owner.shown && step.time <= self.until)
        {
            return (inside, None);
        }
        inside.perhaps = perhaps;
        (inside, Some(stake))
    }

    /// The time that a call must last until, to be shown.
    #[inline]
    fn long_enough_at(&self, start: Nanos) -> Nanos {
        (start + self.min_time).max(self.since)
    }

    #[inline(always)]
    fn show(&mut self, slot: Slot, step: Step<'_>) -> io::Result<()> {
        if self.lanes[slot].queue.is_empty() {
            self.emit(slot, step, None)
        } else {
            self.enqueue(slot, step, Stake::default())
        }
    }

    /// As [`Lane::emit`], once the lane has its place in the tree.
    #[inline(always)]
    fn emit(&mut self, slot: Slot, step: Step<'_>, owner: Option<&Owner>) -> io::Result<()> {
        if self.lanes[slot].shown == 0 {
            let now = match step.kind {
                StepKind::Call => self.long_enough_at(step.time),
                _ => step.time,
            };
            let (depth, outer) = self.place_in_parent(slot, now)?;
            self.lanes[slot].base = depth;
            self.lanes[slot].outer = outer;
        }
        self.lanes[slot].emit(step, owner, None, self.depth_limit, &mut self.emitter)
    }

    /// The depth at which a lane's outermost call goes, and the call that it is inside, once the
    /// lane's parents have shown what they can.
    fn place_in_parent(&mut self, slot: Slot, now: Nanos) -> io::Result<(u32, Option<CallId>)> {
        let parent = self.lanes[slot].parent.filter(|(slot, id)| self.lanes[*slot].id == *id);
        let Some((parent, _)) = parent else { return Ok((0, None)) };
        self.release(parent, now)?;
        match &self.lanes[parent] {
            Lane { shown: 0, .. } => self.place_in_parent(parent, now),
            lane => Ok((lane.base.saturating_add(lane.shown), lane.innermost())),
        }
    }
}

impl<S: Sink> Listener for Selector<S> {
    fn open_lane(&mut self, slot: Slot, id: u64, owner: &Rc<Owner>, runtime: Option<RuntimeLane>) {
        let lane = Lane::new(id, owner.clone(), runtime);
        match self.lanes.get_mut(slot) {
            Some(old) => {
                self.emitter.free_indexes.extend(old.emitted.iter().map(|call| call.id.index));
                *old = lane;
            }
            None => self.lanes.push(lane),
        }
    }

    fn set_owner(&mut self, slot: Slot, owner: &Rc<Owner>) {
        self.lanes[slot].owner = owner.clone();
    }

    /// Engines record an interrupt for its task's trigger only if the user has asked for that.
    fn set_interrupted(&mut self, slot: Slot, task: Slot) {
        let task = &self.lanes[task];
        self.lanes[slot].inherited = (task.inherited | task.own_triggers().surely) & Kinds::TRACE;
    }

    fn set_parent(&mut self, slot: Slot, parent: Option<Slot>) {
        let above = parent.map(|parent| &self.lanes[parent]);
        let inherited =
            above.map_or(Kinds::NONE, |lane| lane.inherited | lane.own_triggers().surely);
        self.lanes[slot].parent = parent.zip(above.map(|lane| lane.id));
        self.lanes[slot].inherited = inherited;
    }

    #[inline(always)]
    fn enter(
        &mut self,
        slot: Slot,
        time: Nanos,
        function: &Rc<KnownFunction>,
        payload: Payload<'_>,
    ) -> io::Result<()> {
        let step = Step { kind: StepKind::Call, time, function, payload: Some(payload) };
        let (triggers, stake) = self.judge(slot, step, payload.site().trigger);
        let fate = match stake {
            None => Fate::Hidden,
            Some(stake) if !stake.lacks.is_empty() && self.drops(slot, 2) => Fate::Hidden,
            Some(stake)
                if function.needs_result || stake.waits() || time < self.long_enough_at(time) =>
            {
                Fate::Undecided(self.enqueue_undecided(slot, step, stake)?)
            }
            Some(_) => {
                self.show(slot, step)?;
                Fate::Shown
            }
        };
        self.lanes[slot].push(function, payload, time, triggers, fate);
        Ok(())
    }

    fn enter_inherited_trigger(&mut self, slot: Slot) {
        self.lanes[slot].open.push(OpenCall {
            function: None,
            start: Nanos(0),
            spent_before: Spent::default(),
            triggers: Inside { surely: Kinds::TRACE, perhaps: Kinds::NONE },
            fate: Fate::Hidden,
        });
    }

    fn hit(
        &mut self,
        slot: Slot,
        time: Nanos,
        function: &Rc<KnownFunction>,
        payload: Payload<'_>,
    ) -> io::Result<()> {
        self.lanes[slot].count_probe(function, Some(payload));
        let step = Step { kind: StepKind::Hit, time, function, payload: Some(payload) };
        let (_, Some(stake)) = self.judge(slot, step, payload.site().trigger) else {
            return Ok(());
        };
        if time < self.since || self.filter.errors {
            Ok(())
        } else if stake.lacks.is_empty() {
            self.show(slot, step)
        } else if self.drops(slot, 1) {
            Ok(())
        } else {
            self.enqueue(slot, step, stake)
        }
    }

    #[inline(always)]
    fn leave(
        &mut self,
        slot: Slot,
        time: Nanos,
        ending: Ending,
        payload: Option<Payload<'_>>,
    ) -> io::Result<()> {
        let Some((function, kind, fate)) = self.lanes[slot].pop(time, ending, payload) else {
            return Ok(());
        };
        let end = Step { kind, time, function: &function, payload };
        match fate {
            Fate::Hidden => Ok(()),
            Fate::Shown => self.show(slot, end),
            Fate::Undecided(position) => self.decide_queued(slot, position, end),
            Fate::Postponed(held) => self.decide_postponed(slot, &held, end),
        }
    }

    fn off_cpu(&mut self, slots: &[Slot], payload: Payload<'_>) -> io::Result<()> {
        self.add_span(slots, payload)
    }

    fn split(&mut self, from: Slot, kept: usize, to: Slot, id: u64) -> io::Result<()> {
        self.empty_queue(from)?;
        let owner = self.lanes[from].owner.clone();
        self.open_lane(to, id, &owner, None);
        let [old, new] = self.lanes.get_disjoint_mut([from, to]).expect("a new slot");
        new.open = old.open.split_off(kept);
        new.shown = new.open.iter().filter(|call| matches!(call.fate, Fate::Shown)).count() as u32;
        old.shown -= new.shown;
        new.emitted = old.emitted.split_off(old.emitted.len().min(old.shown as usize));
        new.base = old.base.saturating_add(old.shown);
        new.outer = old.innermost();
        new.spent = old.spent;
        let moved = new.shown.min(self.depth_limit.saturating_sub(new.base)) as usize;
        if moved == 0 {
            return Ok(());
        }
        let calls: Vec<CallId> = new.emitted[..moved].iter().map(|call| call.id).collect();
        self.emitter.sink.split(old.id, &calls, id)
    }

    fn lost(&mut self, owner: &Owner, time: Nanos, count: u64) -> io::Result<()> {
        let time = time.since(self.emitter.start);
        self.emitter.sink.lost(Loss { thread: owner.thread, comm: &owner.comm, time, count })
    }

    fn end_process(&mut self, pid: u32) {
        self.emitter.symbols.end_process(pid);
    }

    fn shows_thread(&self, thread: Thread, comm: &str) -> bool {
        self.filter.shows_thread(thread, comm)
    }

    fn may_return_unseen(&self, slot: Slot) -> bool {
        let innermost = self.lanes[slot].open.last().and_then(|call| call.function.as_ref());
        innermost.is_some_and(|known| {
            known.function.provider == Provider::Syscall
                || self.partly_observed.contains(&known.function.name)
        })
    }
}
