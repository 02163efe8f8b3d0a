//! The middle stage: which calls are shown, and at what depth.
//!
//! Most calls are decided on entry. Those that depend on a duration or a result wait in their
//! lane's queue, with everything that follows them: see [`queue`].

mod queue;
mod steady;

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;

use crate::Sink;
use callscope_model::{Selection, Thread};
use rustc_hash::FxHashSet;

use self::queue::{Held, Waiting};
use crate::definitions::{KnownFunction, Payload};
use crate::emitter::{Emitter, Ending, Owner, Position, Step, StepKind};
use crate::filter::Filter;

/// Bits that say which kinds of trigger a call is inside: the trace's own, and the filter's.
const TRACE_TRIGGER: u8 = 1;
const FILTER_TRIGGER: u8 = 2;

/// The index of a lane in the tables of this stage and the one before. Slots are reused.
pub(crate) type Slot = usize;

enum Fate {
    Hidden,
    /// Its call has been emitted, or is in the queue and certain to be.
    Shown,
    /// Its call is at this position in the queue.
    Undecided(usize),
    /// Still undecided, but taken out of the queue so that what follows need not wait.
    Postponed(Box<Held>),
}

struct OpenCall {
    /// `None` for a trigger that a forked child was already inside.
    function: Option<Rc<KnownFunction>>,
    start_ns: u64,
    triggers: u8,
    fate: Fate,
}

struct Lane {
    id: u64,
    owner: Rc<Owner>,
    goroutine: Option<u64>,
    /// The lane that this one interrupted or was resumed by. The id tells if the slot was reused.
    parent: Option<(Slot, u64)>,
    /// The triggers that the parent was inside.
    inherited: u8,
    /// The depth of its outermost shown call.
    base: u32,
    /// How many of its open calls have left the queue to be shown, or cut by the depth limit.
    shown: u32,
    open: Vec<OpenCall>,
    queue: VecDeque<Waiting>,
    /// The position of the queue's front, among all that was ever in it.
    dequeued: usize,
}

impl Lane {
    #[inline]
    fn own_triggers(&self) -> u8 {
        self.open.last().map_or(0, |call| call.triggers)
    }

    #[inline(always)]
    fn emit<S: Sink>(
        &mut self,
        step: Step<'_>,
        owner: Option<&Owner>,
        depth_limit: u32,
        emitter: &mut Emitter<S>,
    ) -> io::Result<()> {
        self.shown -= u32::from(matches!(step.kind, StepKind::End { .. }));
        let depth = self.base.saturating_add(self.shown);
        self.shown += u32::from(matches!(step.kind, StepKind::Call));
        if depth >= depth_limit {
            return Ok(());
        }
        let owner = owner.unwrap_or(&self.owner);
        emitter.emit(step, Position { owner, lane: self.id, goroutine: self.goroutine, depth })
    }
}

pub(crate) struct Selector<S> {
    pub emitter: Emitter<S>,
    pub filter: Filter,
    /// Functions with a way out that has no probe.
    pub partly_observed: FxHashSet<Box<str>>,
    lanes: Vec<Lane>,
    required_triggers: u8,
    depth_limit: u32,
    min_time_ns: u64,
    from_ns: u64,
    to_ns: u64,
}

impl<S: Sink> Selector<S> {
    pub fn new(sink: S, filter: Filter) -> Self {
        Selector {
            emitter: Emitter::new(sink),
            filter,
            partly_observed: FxHashSet::default(),
            lanes: Vec::new(),
            required_triggers: 0,
            depth_limit: u32::MAX,
            min_time_ns: 0,
            from_ns: 0,
            to_ns: u64::MAX,
        }
    }

    /// Joins the trace's own selection to the filter.
    pub fn start(&mut self, start_ns: u64, selection: Selection) {
        let filter = &self.filter;
        self.emitter.start_ns = start_ns;
        self.required_triggers = triggers(selection.triggered, !filter.triggers.is_empty());
        self.depth_limit =
            selection.depth.into_iter().chain(filter.depth).min().unwrap_or(u32::MAX);
        self.min_time_ns =
            selection.min_time.map(|time| time.0).max(filter.min_time_ns).unwrap_or(0);
        self.from_ns = filter.from_ns.map_or(0, |from| start_ns.saturating_add(from));
        self.to_ns = filter.to_ns.map_or(u64::MAX, |to| start_ns.saturating_add(to));
    }

    pub fn owner(&self, thread: Thread, comm: &str) -> Rc<Owner> {
        Rc::new(Owner { thread, comm: comm.into(), shown: self.filter.shows_thread(thread, comm) })
    }

    /// Starts a lane in a slot that is the next new one, or whose calls have all ended.
    pub fn open_lane(&mut self, slot: Slot, id: u64, owner: &Rc<Owner>, goroutine: Option<u64>) {
        let lane = Lane {
            id,
            owner: owner.clone(),
            goroutine,
            parent: None,
            inherited: 0,
            base: 0,
            shown: 0,
            open: Vec::new(),
            queue: VecDeque::new(),
            dequeued: 0,
        };
        match self.lanes.get_mut(slot) {
            Some(old) => *old = lane,
            None => self.lanes.push(lane),
        }
    }

    pub fn lane_id(&self, slot: Slot) -> u64 {
        self.lanes[slot].id
    }

    pub fn set_owner(&mut self, slot: Slot, owner: &Rc<Owner>) {
        self.lanes[slot].owner = owner.clone();
    }

    /// From now on the lane runs inside the innermost call of `parent`.
    pub fn set_parent(&mut self, slot: Slot, parent: Option<Slot>) {
        let above = parent.map(|parent| &self.lanes[parent]);
        let inherited = above.map_or(0, |lane| lane.inherited | lane.own_triggers());
        let parent = parent.zip(above.map(|lane| lane.id));
        let lane = &mut self.lanes[slot];
        (lane.parent, lane.inherited) = (parent, inherited);
    }

    #[inline(always)]
    pub fn enter(
        &mut self,
        slot: Slot,
        time_ns: u64,
        function: &Rc<KnownFunction>,
        payload: Payload<'_>,
    ) -> io::Result<()> {
        let step = Step { kind: StepKind::Call, time_ns, function, payload: Some(payload) };
        let (triggers, wanted) = self.judge(slot, step, payload.site().trigger);
        let undecided = function.needs_result || time_ns < self.long_enough_at(time_ns);
        let fate = match wanted {
            false => Fate::Hidden,
            true if undecided => Fate::Undecided(self.enqueue_undecided(slot, step)),
            true => {
                self.show(slot, step)?;
                Fate::Shown
            }
        };
        let function = Some(function.clone());
        self.lanes[slot].open.push(OpenCall { function, start_ns: time_ns, triggers, fate });
        Ok(())
    }

    pub fn enter_inherited_trigger(&mut self, slot: Slot) {
        let call =
            OpenCall { function: None, start_ns: 0, triggers: TRACE_TRIGGER, fate: Fate::Hidden };
        self.lanes[slot].open.push(call);
    }

    pub fn hit(
        &mut self,
        slot: Slot,
        time_ns: u64,
        function: &Rc<KnownFunction>,
        payload: Payload<'_>,
    ) -> io::Result<()> {
        let step = Step { kind: StepKind::Hit, time_ns, function, payload: Some(payload) };
        let (_, wanted) = self.judge(slot, step, payload.site().trigger);
        if wanted && time_ns >= self.from_ns && !self.filter.errors {
            self.show(slot, step)?;
        }
        Ok(())
    }

    /// Ends the lane's innermost call.
    #[inline(always)]
    pub fn leave(
        &mut self,
        slot: Slot,
        time_ns: u64,
        ending: Ending,
        payload: Option<Payload<'_>>,
    ) -> io::Result<()> {
        let Some(OpenCall { function: Some(function), start_ns, fate, .. }) =
            self.lanes[slot].open.pop()
        else {
            return Ok(());
        };
        let kind = StepKind::End { ending, duration_ns: time_ns.saturating_sub(start_ns) };
        let end = Step { kind, time_ns, function: &function, payload };
        match fate {
            Fate::Hidden => Ok(()),
            Fate::Shown => self.show(slot, end),
            Fate::Undecided(position) => self.decide_queued(slot, position, end),
            Fate::Postponed(held) => self.decide_postponed(slot, &held, end),
        }
    }

    /// Whether the lane's innermost call could have returned without a record.
    pub fn may_return_unseen(&self, slot: Slot) -> bool {
        let innermost = self.lanes[slot].open.last().and_then(|call| call.function.as_ref());
        innermost.is_some_and(|known| self.partly_observed.contains(&known.function.name))
    }

    /// Moves all but the outermost `kept` calls of a lane to a new one.
    pub fn split(&mut self, from: Slot, kept: usize, to: Slot, id: u64) -> io::Result<()> {
        self.empty_queue(from)?;
        let lane = &mut self.lanes[from];
        let open = lane.open.split_off(kept);
        let shown = open.iter().filter(|call| matches!(call.fate, Fate::Shown)).count() as u32;
        lane.shown -= shown;
        let (old_id, owner, base) = (lane.id, lane.owner.clone(), lane.base + lane.shown);
        self.open_lane(to, id, &owner, None);
        let lane = &mut self.lanes[to];
        (lane.open, lane.base, lane.shown) = (open, base, shown);
        match shown.min(self.depth_limit.saturating_sub(base)) {
            0 => Ok(()),
            emitted => self.emitter.sink.split(old_id, emitted as usize, id),
        }
    }

    /// The triggers that a call or hit is inside, and whether nothing known so far hides it.
    #[inline(always)]
    fn judge(&mut self, slot: Slot, step: Step<'_>, is_trigger: bool) -> (u8, bool) {
        let lane = &self.lanes[slot];
        let known = step.function;
        let (mut is_filter_trigger, mut wanted) = (false, true);
        if !known.plain {
            let mut holds = |verdict| self.emitter.holds_on_entry(verdict, step, &lane.owner);
            let waits = matches!(step.kind, StepKind::Call) && known.shown.needs_result();
            is_filter_trigger = holds(&known.trigger);
            wanted = (is_filter_trigger || waits || holds(&known.shown)) && !holds(&known.excluded);
        }
        let own = lane.own_triggers() | triggers(is_trigger, is_filter_trigger);
        let inside = self.required_triggers & !(own | lane.inherited) == 0;
        (own, wanted && inside && lane.owner.shown && step.time_ns <= self.to_ns)
    }

    /// The time that a call must last until, to be shown.
    #[inline]
    fn long_enough_at(&self, start_ns: u64) -> u64 {
        start_ns.saturating_add(self.min_time_ns).max(self.from_ns)
    }

    #[inline(always)]
    fn show(&mut self, slot: Slot, step: Step<'_>) -> io::Result<()> {
        if self.lanes[slot].queue.is_empty() {
            self.emit(slot, step, None)
        } else {
            self.enqueue(slot, step)
        }
    }

    /// `owner` is the thread that made a step which has been held, as lanes move between threads.
    #[inline(always)]
    fn emit(&mut self, slot: Slot, step: Step<'_>, owner: Option<&Owner>) -> io::Result<()> {
        if self.lanes[slot].shown == 0 {
            let now_ns = match step.kind {
                StepKind::Call => self.long_enough_at(step.time_ns),
                _ => step.time_ns,
            };
            self.lanes[slot].base = self.depth_in_parent(slot, now_ns)?;
        }
        self.lanes[slot].emit(step, owner, self.depth_limit, &mut self.emitter)
    }

    /// The depth at which a lane's outermost call goes, once its parents have shown what they can.
    fn depth_in_parent(&mut self, slot: Slot, now_ns: u64) -> io::Result<u32> {
        let parent = self.lanes[slot].parent.filter(|(slot, id)| self.lanes[*slot].id == *id);
        let Some((parent, _)) = parent else { return Ok(0) };
        self.release(parent, now_ns)?;
        match &self.lanes[parent] {
            Lane { shown: 0, .. } => self.depth_in_parent(parent, now_ns),
            lane => Ok(lane.base.saturating_add(lane.shown)),
        }
    }
}

#[inline]
fn triggers(of_trace: bool, of_filter: bool) -> u8 {
    (u8::from(of_trace) * TRACE_TRIGGER) | (u8::from(of_filter) * FILTER_TRIGGER)
}
