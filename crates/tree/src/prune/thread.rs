//! The records of one thread that may yet be taken out.
//!
//! Apart from hidden exits that end nothing, only a *span* is ever taken out: an entry, the return
//! at the same place, and what lies between them, if all of that ran inside the call. Then no other
//! frame begins or ends differently. A record that does not plainly fit *pins* every span that is
//! open around it.

use std::io;
use std::rc::Rc;

use callscope_model::{Consumer, Item, Nanos, Record, Role, Selection, SiteId, Space, Thread};
use rustc_hash::FxHashSet;

use crate::definitions::{Definitions, KnownFunction, Payload};
use crate::emitter::{Emitter, Step, StepKind};
use crate::nesting::{Ending, FAR, NEAR, Owner};
use crate::{Cause, Event, Sink, Spent};

/// Across a larger gap than this a call may be a coroutine's, whose depth is not known here.
const LARGEST_COUNTED_FRAME: u64 = 4 << 10;
/// Each nested signal can announce a few repeats. Older ones than this will never come.
const MAX_REPEATS: usize = 64;
/// Beyond this many, the open calls are forgotten. No real stack is as deep.
const MAX_OPEN: usize = 1 << 21;

/// For an emitter that only decodes.
pub(super) struct NoSink;

impl Sink for NoSink {
    fn event(&mut self, _: &Event<'_>) -> io::Result<()> {
        Ok(())
    }
}

/// What says whether a call is shown.
pub(super) struct Rules {
    pub selection: Selection,
    pub has_deferred_triggers: bool,
    pub decoder: Emitter<NoSink>,
}

struct OpenCall {
    function: Rc<KnownFunction>,
    /// Where its entry is, among all the words that were ever kept.
    position: usize,
    sp: u64,
    start: Nanos,
    /// At least this many calls are shown around it, and around its callees.
    depth: u32,
    inner_depth: u32,
    is_kernel: bool,
    is_library: bool,
    /// It has jumped, so that whatever returns at its place returns for it.
    has_jumped: bool,
    /// It is a trigger, or inside one.
    is_triggered: bool,
    /// It is a trigger with a deferred condition, and inside no other.
    may_fail: bool,
}

pub(super) struct HeldRecords {
    owner: Owner,
    words: Vec<u64>,
    /// How many words have been passed on.
    passed_on: usize,
    /// No span that starts before this position can be taken out.
    pinned: usize,
    /// Outermost first: the user's, and then the kernel's.
    open: Vec<OpenCall>,
    /// The stack pointers of calls that may be open, and are not among `open`.
    forgotten: FxHashSet<u64>,
    now: Nanos,
    /// It may be inside a trigger that is not among `open`.
    has_unseen_trigger: bool,
    /// The site and stack pointer of each record that will come a second time.
    repeats: Vec<(SiteId, u64)>,
}

impl HeldRecords {
    pub fn new(thread: Thread) -> HeldRecords {
        HeldRecords {
            owner: Owner { thread, comm: "".into(), shown: true },
            words: Vec::new(),
            passed_on: 0,
            pinned: 0,
            open: Vec::new(),
            forgotten: FxHashSet::default(),
            now: Nanos(0),
            has_unseen_trigger: false,
            repeats: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.words.len()
    }

    pub fn rename(&mut self, comm: &str) {
        self.owner.comm = comm.into();
    }

    pub fn expect_repeat(&mut self, site: SiteId, sp: u64) {
        if self.repeats.len() == MAX_REPEATS {
            self.repeats.remove(0);
        }
        self.repeats.push((site, sp));
    }

    pub fn inherit_trigger(&mut self) {
        self.has_unseen_trigger = true;
    }

    /// After a loss, any open call may have ended.
    pub fn forget_depth(&mut self) {
        for call in &mut self.open {
            call.inner_depth = 0;
        }
    }

    /// Passes on every record. Returns how many words that was.
    pub fn pass_on_all(&mut self, out: &mut dyn Consumer) -> io::Result<usize> {
        self.pass_on_until(self.end(), out)
    }

    /// Passes on the records before the first span that may still be taken out at `now`.
    pub fn pass_on_kept(
        &mut self,
        now: Nanos,
        rules: &Rules,
        out: &mut dyn Consumer,
    ) -> io::Result<usize> {
        let now = now.max(self.now);
        let unpinned = &self.open[self.open.partition_point(|call| call.position < self.pinned)..];
        let first =
            unpinned.iter().find(|call| call.may_fail || call.is_hidden_if_it_ends(now, rules));
        self.pass_on_until(first.map_or(self.end(), |call| call.position), out)
    }

    fn pass_on_until(&mut self, position: usize, out: &mut dyn Consumer) -> io::Result<usize> {
        let count = position - self.passed_on;
        if count > 0 {
            out.accept(Item::Records { thread: self.owner.thread, words: &self.words[..count] })?;
            self.words.drain(..count);
            self.passed_on = position;
            self.pinned = self.pinned.max(position);
        }
        Ok(count)
    }

    #[inline]
    fn end(&self) -> usize {
        self.passed_on + self.words.len()
    }

    /// Pins every span that is open, and that of the record which is about to be added.
    fn pin(&mut self, record: Record<'_>) {
        self.pinned = self.end() + record.words().len();
    }

    pub fn add(&mut self, words: &[u64], known: &Definitions, rules: &mut Rules) {
        for payload in Record::all(words).filter_map(|record| known.payload(record)) {
            self.now = self.now.max(payload.record.time());
            if self.is_kept(payload, known, rules) {
                self.words.extend_from_slice(payload.record.words());
            }
        }
    }

    /// Follows a record, and says whether it is to be added.
    #[inline]
    fn is_kept(&mut self, payload: Payload<'_>, known: &Definitions, rules: &mut Rules) -> bool {
        let Payload { record, .. } = payload;
        let site = payload.site();
        let sp = record.stack_pointer();
        if site.role == Role::OffCpu {
            return self.keeps_span(record, rules);
        }
        if let Some(index) = self.repeats.iter().position(|repeat| *repeat == (site.id, sp)) {
            self.repeats.remove(index);
            self.pin(record);
            return true;
        }
        // A runtime's records must keep their order across threads, and an interrupt has a tree
        // of its own.
        if site.layout.runtime.is_some() || record.context() != 0 {
            self.has_unseen_trigger |= site.trigger && record.context() == 0;
            self.pin(record);
            return true;
        }
        let is_kernel = site.space == Space::Kernel;
        if !is_kernel {
            if self.is_idle_exit(payload) {
                return false;
            }
            while self.open.pop_if(|call| call.is_kernel).is_some() {}
        }
        match site.role {
            Role::Return => return self.leave(payload, known, rules),
            Role::Entry | Role::LibraryCall | Role::LibraryEntry => self.enter(payload, rules),
            Role::Tail | Role::Loop => match self.open.last_mut() {
                Some(top) if top.sp == sp => {
                    top.has_jumped |= top.is_library || site.function.is_some()
                }
                _ => {
                    self.forgotten.insert(sp);
                    if !self.is_just_inside(record, is_kernel) {
                        self.pin(record);
                    }
                }
            },
            Role::Landing => self.land(payload, known, rules),
            _ => {
                self.drop_dead_calls(record, is_kernel);
                if site.trigger {
                    self.pin(record);
                }
            }
        }
        true
    }

    /// Whether it is a hidden exit that plainly ends nothing. Stubs may write these in great numbers.
    #[inline]
    fn is_idle_exit(&self, payload: Payload<'_>) -> bool {
        let site = payload.site();
        let sp = payload.record.stack_pointer();
        let is_just_inside = |top: &OpenCall| !top.is_kernel && sp < top.sp && top.sp - sp <= NEAR;
        site.function.is_none()
            && site.role == Role::Return
            && self.open.last().is_some_and(is_just_inside)
            && !self.forgotten.contains(&sp)
    }

    /// A span off the CPU counts for every call around it, so it stays even if the innermost is
    /// hidden. It goes with a trigger that fails, and outside all triggers it counts for nothing.
    fn keeps_span(&mut self, record: Record<'_>, rules: &Rules) -> bool {
        let is_triggered =
            self.has_unseen_trigger || self.open.last().is_some_and(|it| it.is_triggered);
        if rules.selection.triggered && !is_triggered {
            return false;
        }
        match self.open.iter().find(|call| call.may_fail) {
            Some(trigger) => self.pinned = self.pinned.max(trigger.position),
            None => self.pin(record),
        }
        true
    }

    #[inline]
    fn enter(&mut self, payload: Payload<'_>, rules: &Rules) {
        let Payload { record, .. } = payload;
        let site = payload.site();
        let Some(function) = payload.function() else { return self.pin(record) };
        let sp = record.stack_pointer();
        let is_kernel = site.space == Space::Kernel;
        self.drop_dead_calls(record, is_kernel);
        let is_here = |top: &OpenCall| top.sp == sp && top.is_kernel == is_kernel;
        let shares_place = self.open.last().is_some_and(is_here);
        // A library call goes on at its callee's entry, at the same place.
        let leads_here =
            |top: &OpenCall| top.has_jumped || top.is_library && site.role != Role::LibraryCall;
        let is_tail_call = !is_kernel && self.open.last().is_some_and(leads_here);
        if self.forgotten.remove(&sp) || shares_place && !is_tail_call {
            // The other call may end here, or with this one.
            self.pin(record);
        }
        let caller = self.open.last();
        let is_counted = |caller: &&OpenCall| {
            !shares_place && (is_kernel || caller.sp - sp <= LARGEST_COUNTED_FRAME)
        };
        let depth = caller.filter(is_counted).map_or(0, |caller| caller.inner_depth);
        let was_triggered = caller.is_some_and(|caller| caller.is_triggered);
        let is_triggered = was_triggered || site.trigger;
        let is_library = site.role != Role::Entry;
        let is_deferred = function.deferred_trigger.needs_result();
        let is_surely_shown = !function.needs_result
            && site.role != Role::LibraryEntry
            && !(is_library && caller.is_some_and(|caller| caller.is_library))
            && (is_triggered && !rules.has_deferred_triggers || !rules.selection.triggered);
        let call = OpenCall {
            function: function.clone(),
            position: self.end(),
            sp,
            start: self.now,
            depth,
            inner_depth: depth + u32::from(is_surely_shown),
            is_kernel,
            is_library,
            has_jumped: false,
            is_triggered,
            may_fail: site.trigger && is_deferred && !was_triggered && !self.has_unseen_trigger,
        };
        if site.trigger && !is_deferred && rules.has_deferred_triggers {
            // It is shown even if a trigger around it fails.
            self.pinned = self.end();
        }
        if self.open.len() + self.forgotten.len() >= MAX_OPEN {
            self.open.clear();
            self.forgotten.clear();
            self.has_unseen_trigger = true;
        }
        self.open.push(call);
    }

    /// Returns whether the return is to be added.
    #[inline]
    fn leave(&mut self, payload: Payload<'_>, known: &Definitions, rules: &mut Rules) -> bool {
        let Payload { record, .. } = payload;
        let site = payload.site();
        let sp = record.stack_pointer();
        let is_kernel = site.space == Space::Kernel;
        let is_inner = |call: &OpenCall| call.is_kernel == is_kernel && call.sp < sp;
        let outer_count = self.open.iter().rposition(|call| !is_inner(call)).map_or(0, |at| at + 1);
        let is_here = |call: &OpenCall| call.is_kernel == is_kernel && call.sp == sp;
        let is_ended = |call: &OpenCall| {
            let is_own = site.function == Some(call.function.id);
            is_here(call)
                && if is_kernel { is_own } else { site.function.is_some() || call.is_waiting() }
        };
        if !self.open[..outer_count].last().is_some_and(is_ended) {
            self.forgotten.remove(&sp);
            if !self.is_just_inside(record, is_kernel) {
                self.pin(record);
                // A coroutine may have come from another thread, with a trigger open.
                let is_trigger =
                    payload.function().is_some_and(|it| it.deferred_trigger.needs_result());
                self.has_unseen_trigger |= !is_kernel && !is_trigger;
            }
            if outer_count < self.open.len() {
                self.forget_depth_from(outer_count);
            }
            return true;
        }
        if outer_count < self.open.len() {
            self.drop_dead_calls(record, is_kernel);
        }
        // In user space, the calls that tail-called it end too.
        let mut first = outer_count - 1;
        while !is_kernel && self.open[..first].last().is_some_and(is_here) {
            first -= 1;
        }
        !self.end_calls(first, Some(payload), known, rules)
    }

    /// An exception or a `longjmp` ends the calls below it.
    fn land(&mut self, payload: Payload<'_>, known: &Definitions, rules: &mut Rules) {
        let sp = payload.record.stack_pointer();
        let is_kernel = payload.site().space == Space::Kernel;
        let first = self.open.partition_point(|call| call.is_kernel != is_kernel || call.sp >= sp);
        // The jump may be a switch to another stack, unless it lands just by a frame.
        let is_plain = match self.open.get(first) {
            Some(outermost) => sp - outermost.sp <= NEAR && self.are_close_from(first),
            None => self.open.last().is_some_and(|top| top.sp.wrapping_sub(sp) <= NEAR),
        };
        if !is_plain || is_kernel {
            self.pin(payload.record);
            self.forget_calls(first);
        } else if first < self.open.len() {
            self.end_calls(first, None, known, rules);
            if first == 0 || self.open[first - 1].sp.wrapping_sub(sp) > NEAR {
                self.pin(payload.record);
            }
        }
    }

    /// Ends the calls from index `first` on, by a return or else by a jump. Returns whether their
    /// span has been taken out.
    #[inline]
    fn end_calls(
        &mut self,
        first: usize,
        exit: Option<Payload<'_>>,
        known: &Definitions,
        rules: &mut Rules,
    ) -> bool {
        let call = &self.open[first];
        let mut is_hidden =
            call.position >= self.pinned && call.is_hidden_if_it_ends(self.now, rules);
        if !is_hidden && rules.has_deferred_triggers {
            let is_trigger = |call: &&OpenCall| call.function.deferred_trigger.needs_result();
            let mut triggers = self.open[first..].iter().filter(is_trigger);
            if triggers.any(|call| self.may_pass(call, exit, known, rules)) {
                self.pinned = self.pinned.max(self.end());
            } else {
                is_hidden = call.may_fail && call.position >= self.pinned;
            }
        }
        if is_hidden {
            self.words.truncate(call.position - self.passed_on);
        }
        self.open.truncate(first);
        is_hidden
    }

    /// Tests a trigger's deferred condition, unless its entry has been passed on.
    fn may_pass(
        &self,
        call: &OpenCall,
        exit: Option<Payload<'_>>,
        known: &Definitions,
        rules: &mut Rules,
    ) -> bool {
        let held = call.position.checked_sub(self.passed_on).map(|at| &self.words[at..]);
        let Some((entry, _)) = held.and_then(Record::split) else { return true };
        let ending = match exit {
            None => Ending::Unwound(Cause::Jump),
            Some(_) if call.has_jumped && !call.is_library => Ending::ReturnedByCallee,
            Some(_) => Ending::Returned,
        };
        let function = &call.function;
        let kind =
            StepKind::End { ending, duration: self.now.since(call.start), spent: Spent::default() };
        let steps = [
            Step {
                kind: StepKind::Call,
                time: call.start,
                function,
                payload: known.payload(entry),
            },
            Step { kind, time: self.now, function, payload: exit },
        ];
        rules.decoder.holds_at_end(&function.deferred_trigger, steps, &self.owner)
    }

    /// Code runs at a record's place, so the calls below that are over, or on another stack.
    #[inline]
    fn drop_dead_calls(&mut self, record: Record<'_>, is_kernel: bool) {
        let sp = record.stack_pointer();
        let Some(top) = self.open.last().filter(|top| top.is_kernel == is_kernel) else { return };
        if top.sp >= sp {
            if !is_kernel && top.sp - sp >= FAR {
                self.pin(record);
            }
            return;
        }
        let first = self.open.partition_point(|call| call.is_kernel != is_kernel || call.sp >= sp);
        // This record may be what ends them.
        self.pin(record);
        self.forget_calls(first);
    }

    /// Whether the open calls from index `first` on are each just inside the one before.
    fn are_close_from(&self, first: usize) -> bool {
        self.open[first..]
            .array_windows()
            .all(|[outer, inner]| outer.sp.wrapping_sub(inner.sp) <= NEAR)
    }

    /// Stops following the calls from index `first` on, which may be suspended and not over.
    fn forget_calls(&mut self, first: usize) {
        let was_triggered = self.open[..first].last().is_some_and(|caller| caller.is_triggered);
        self.has_unseen_trigger |=
            !was_triggered && self.open[first..].iter().any(|call| call.is_triggered);
        self.forgotten.extend(self.open.drain(first..).map(|call| call.sp));
    }

    fn forget_depth_from(&mut self, first: usize) {
        for call in &mut self.open[first..] {
            call.inner_depth = 0;
        }
    }

    /// For the exit of a call that is not open here. It may be a coroutine's, unless it is just
    /// inside the innermost call.
    #[inline]
    fn is_just_inside(&self, record: Record<'_>, is_kernel: bool) -> bool {
        let is_just_inside = |top: &OpenCall| {
            let gap = top.sp.wrapping_sub(record.stack_pointer());
            if is_kernel { !top.is_kernel || top.sp > record.stack_pointer() } else { gap <= NEAR }
        };
        self.open.last().is_some_and(is_just_inside)
    }
}

impl OpenCall {
    fn is_waiting(&self) -> bool {
        self.is_library || self.has_jumped
    }

    /// Whether it would be too deep or too short to be shown.
    #[inline]
    fn is_hidden_if_it_ends(&self, time: Nanos, rules: &Rules) -> bool {
        let Selection { depth, min_time, .. } = rules.selection;
        depth.is_some_and(|limit| self.depth >= limit) || Some(time.since(self.start)) < min_time
    }
}
