//! The first stage: which calls a record begins and ends.
//!
//! Frames are known by their stack pointer. A thread runs on a chain of stacks: its own, then any
//! that a signal or a coroutine switch took it to. [`switching`] finds the stack that a record is
//! on, and this module applies the record to it. [`kernel`], [`runtime`] and [`interpreted`] do both
//! for their own kinds of record, and [`threads`] follows what happens to a thread between records. [`usual`] is
//! a fast path through all of that. What comes of it goes to a [`Listener`].

mod interpreted;
mod kernel;
mod listener;
mod runtime;
mod stack;
mod switching;
mod threads;
mod usual;
mod withdrawal;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;

use callscope_model::{Item, Nanos, Reason, Record, Role, SiteId, Space, Thread};
use rustc_hash::FxHashSet;

pub(crate) use self::listener::{Ending, Listener, Owner, Slot};
use self::runtime::LaneKey;
pub(crate) use self::stack::{FAR, NEAR};
use self::stack::{Frame, Stack};
pub(crate) use self::threads::ThreadState;
use crate::definitions::{Definitions, KnownFunction, Payload};
use crate::{Cause, RuntimeLane};

/// Calls beyond these limits count as lost. No real program comes near them.
const MAX_FRAMES: usize = 1 << 21;
const MAX_STACKS: usize = 1 << 18;

/// Lane ids that are computed from what the lane stands for. The rest are counted from zero.
const RUNTIME_LANE: u64 = 1 << 63;
const INTERRUPT_LANE: u64 = 1 << 62;

/// The kind of interrupt that a lane is for. The id of such a lane ends in its records' context,
/// whose other bits tell the idle tasks apart.
#[inline]
pub(crate) fn interrupt_of(lane: u64) -> Option<&'static str> {
    if lane >> 62 != INTERRUPT_LANE >> 62 {
        return None;
    }
    [None, Some("softirq"), Some("hardirq"), Some("nmi")][lane as usize % 4]
}

const NOT_OBSERVED: Ending = Ending::Unobserved("return not observed");
const AFTER_LOSS: Ending = Ending::Unobserved("events were lost during this call");

/// A record whose site is known.
#[derive(Clone, Copy)]
struct Seen<'a> {
    payload: Payload<'a>,
    /// The stack pointer, or what stands for it in a runtime.
    sp: u64,
    /// Never before an earlier record of the thread, although engines read different clocks.
    time: Nanos,
}

impl<'a> Seen<'a> {
    #[inline]
    fn role(self) -> &'a Role {
        &self.payload.site().role
    }

    #[inline]
    fn function(self) -> Option<&'a Rc<KnownFunction>> {
        self.payload.function()
    }

    /// At a landing: why the frames below it are gone.
    fn jump(self) -> Cause {
        self.payload.site().layout.jump.unwrap_or(Cause::Jump)
    }

    /// Whether this return, tail jump or loop can belong to a frame that is at its address.
    #[inline]
    fn fits(self, frame: &Frame) -> bool {
        frame.is_waiting() || self.function().is_some()
    }

    #[inline]
    fn frame(self) -> Frame {
        Frame {
            sp: self.sp,
            time: self.payload.record.time(),
            return_address: self.payload.return_address(),
            function: self.payload.site().function,
            library: !matches!(self.role(), Role::Entry),
            ..Frame::default()
        }
    }
}

pub(crate) struct Nesting<L> {
    pub listener: L,
    pub lost: u64,
    /// The latest time in the stream.
    pub latest: Nanos,
    /// What ends the calls that are open when the stream does.
    pub last_cause: Cause,
    /// The thread that ended last, whose exec or exit may be the next item.
    last_ended: Option<Rc<Owner>>,
    stacks: Vec<Stack>,
    free_slots: Vec<Slot>,
    lanes_made: u64,
    open_frames: usize,
    /// A thread is taken out of here while its records are read.
    threads: BTreeMap<Thread, Box<ThreadState>>,
    /// Stacks that have frames but no thread, by process and innermost stack pointer.
    suspended: BTreeMap<(u32, u64), Slot>,
    /// Stacks that have frames and a thread: the process, the outermost stack pointer and the thread.
    running: BTreeSet<(u32, u64, u32)>,
    /// The runtimes' lanes that have frames.
    runtime_lanes: BTreeMap<LaneKey, Slot>,
    /// The sites whose records such a lane will write a second time.
    runtime_repeats: BTreeMap<LaneKey, Vec<SiteId>>,
    /// Processes whose first thread has ended before the others.
    leaderless: FxHashSet<u32>,
}

impl<L: Listener> Nesting<L> {
    pub fn new(listener: L) -> Self {
        Nesting {
            listener,
            lost: 0,
            latest: Nanos(0),
            last_cause: Cause::Unknown,
            last_ended: None,
            stacks: Vec::new(),
            free_slots: Vec::new(),
            lanes_made: 0,
            open_frames: 0,
            threads: BTreeMap::new(),
            suspended: BTreeMap::new(),
            running: BTreeSet::new(),
            runtime_lanes: BTreeMap::new(),
            runtime_repeats: BTreeMap::new(),
            leaderless: FxHashSet::default(),
        }
    }

    /// Applies an item that is about one thread. Others mean nothing here.
    pub fn accept(&mut self, item: Item<'_>, known: &Definitions) -> io::Result<()> {
        match item {
            Item::Named { thread, comm } => self.rename(thread, comm),
            Item::Records { thread, words } => self.read(thread, words, known)?,
            Item::Repeat { thread, site, stack_pointer } => {
                if let Some(known) = known.site(site) {
                    self.expect_repeat(thread, &known.site, stack_pointer);
                }
            }
            Item::Inherited { thread, stack_pointer } => self.inherit(thread, stack_pointer),
            Item::Lost { thread, time, count } => self.lose(thread, time, count)?,
            Item::Skipped(refusal) if refusal.reason == Reason::OverBudget => {
                self.withdraw(&refusal, known);
            }
            Item::Open { thread, words } => self.reopen(thread, words, known)?,
            Item::Ended { thread, time, cause } => self.end_thread(thread, time, cause)?,
            _ => {}
        }
        Ok(())
    }

    /// Applies one thread's records. Those of unknown sites are ignored.
    fn read(&mut self, thread: Thread, words: &[u64], known: &Definitions) -> io::Result<()> {
        self.with_thread(thread, |nesting, state| {
            for payload in Record::all(words).filter_map(|record| known.payload(record)) {
                nesting.apply(state, payload)?;
            }
            Ok(())
        })
    }

    /// Applies a record of any kind.
    #[inline]
    pub fn apply(&mut self, thread: &mut ThreadState, payload: Payload<'_>) -> io::Result<()> {
        let site = payload.site();
        let record = payload.record;
        self.end_withdrawn_frames(thread)?;
        thread.now = thread.now.max(record.time());
        let seen = Seen { payload, sp: record.stack_pointer(), time: thread.now };
        if site.space == Space::Kernel {
            if site.role == Role::OffCpu {
                return self.listener.off_cpu(&self.slots_that_wait_for(thread), payload);
            }
            return self.apply_in_kernel(thread, record.context(), seen);
        }
        if thread.is_repeat(site, seen.sp) {
            return Ok(());
        }
        if !self.stacks[thread.current].kernel.is_empty() {
            self.end_kernel_frames(thread.current, 0, seen.time, NOT_OBSERVED)?;
        }
        if let Some(frame) = site.layout.runtime {
            if frame.runtime.is_interpreter() {
                return self.apply_interpreted(thread, seen);
            }
            return self.apply_in_runtime(thread, seen);
        }
        if self.find_stack(thread, seen)? {
            self.apply_on(thread.current, seen, &thread.owner)?;
        }
        Ok(())
    }

    /// Whether code that runs at `sp` must be on the stack that the thread is on.
    pub fn is_on_current_stack(&self, thread: &ThreadState, sp: u64) -> bool {
        self.stacks[thread.current].holds(sp)
    }

    /// Ends the frames below `sp` on the stack that the thread is on, as code has run there.
    pub fn end_frames_below(&mut self, thread: &ThreadState, sp: u64) -> io::Result<()> {
        let kept = self.stacks[thread.current].count_from(sp);
        self.end_dead_frames(thread.current, kept, thread.now)?;
        self.stacks[thread.current].home = sp;
        Ok(())
    }

    /// Applies a user record to the stack that it is on.
    #[inline(always)]
    fn apply_on(&mut self, slot: Slot, seen: Seen<'_>, owner: &Owner) -> io::Result<()> {
        let stack = &self.stacks[slot];
        if stack.frames.last().is_some_and(|top| top.sp < seen.sp) {
            let kept = stack.count_from(seen.sp);
            match seen.role() {
                Role::Landing => self.unwind(slot, kept, seen.time, seen.jump())?,
                Role::Return | Role::Tail | Role::Loop if stack.frame_at(seen.sp).is_none() => {}
                _ => self.end_dead_frames(slot, kept, seen.time)?,
            }
        }
        let top = self.stacks[slot].frames.last_mut();
        let here = top.filter(|top| top.sp == seen.sp && seen.fits(top));
        match (seen.role(), here, seen.function()) {
            (Role::Return, Some(_), _) => self.return_from(slot, seen)?,
            (Role::Tail, Some(frame), _) if !frame.tailed => {
                frame.tailed = true;
                self.listener.jump(slot, seen.payload);
            }
            (Role::Loop, Some(frame), _) if !frame.looping => {
                frame.looping = true;
                self.listener.jump(slot, seen.payload);
            }
            (Role::Entry, Some(frame), _) if frame.looping => {
                frame.looping = false;
                self.listener.end_loop(slot);
            }
            (Role::Entry | Role::LibraryCall | Role::LibraryEntry, here, Some(function)) => {
                if here.is_some() {
                    self.end_replaced_frames(slot, seen)?;
                }
                self.enter(slot, seen, function, owner)?;
            }
            (Role::Hit { .. }, _, Some(function)) => {
                self.listener.hit(slot, seen.time, function, seen.payload)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// A call begins at the address of the innermost frame. Unless it is that frame's tail call,
    /// the frames at this address are over.
    fn end_replaced_frames(&mut self, slot: Slot, seen: Seen<'_>) -> io::Result<()> {
        let frames = &self.stacks[slot].frames;
        let Some(top) = frames.last() else { return Ok(()) };
        let jumped = top.tailed || (top.library && !matches!(seen.role(), Role::LibraryCall));
        let old = top.return_address;
        let new = seen.payload.return_address();
        if jumped && (old == new || old == 0 || new == 0) {
            return Ok(());
        }
        let kept = frames.partition_point(|frame| frame.sp > seen.sp);
        self.end_dead_frames(slot, kept, seen.time)
    }

    #[inline(always)]
    fn enter(
        &mut self,
        slot: Slot,
        seen: Seen<'_>,
        function: &Rc<KnownFunction>,
        owner: &Owner,
    ) -> io::Result<()> {
        let in_library = self.stacks[slot].frames.last().map(|frame| frame.library);
        match (seen.role(), in_library) {
            (Role::LibraryCall, Some(true)) | (Role::LibraryEntry, Some(true) | None) => Ok(()),
            _ if self.is_full() => self.report_lost(owner, seen.time, 1),
            _ => {
                self.stacks[slot].frames.push(seen.frame());
                self.open_frames += 1;
                self.listener.enter(slot, seen.time, function, seen.payload)
            }
        }
    }

    /// Ends the innermost frame, and those that tail-called it.
    #[inline(always)]
    fn return_from(&mut self, slot: Slot, seen: Seen<'_>) -> io::Result<()> {
        self.stacks[slot].home = seen.sp;
        while let Some(frame) = self.stacks[slot].frames.pop_if(|frame| frame.sp == seen.sp) {
            self.finish_frame(slot, &frame, seen)?;
        }
        Ok(())
    }

    /// Ends a frame that has been taken off its stack, with the record of a return.
    #[inline(always)]
    fn finish_frame(&mut self, slot: Slot, frame: &Frame, seen: Seen<'_>) -> io::Result<()> {
        let (ending, payload) = match frame {
            Frame { unsure: true, .. } => (AFTER_LOSS, None),
            Frame { tailed: true, library: false, .. } => {
                (Ending::ReturnedByCallee, Some(seen.payload))
            }
            _ => (Ending::Returned, Some(seen.payload)),
        };
        self.open_frames -= 1;
        self.listener.leave(slot, seen.time, ending, payload)
    }

    /// Ends all but `kept` frames, which are gone although no record said how.
    fn end_dead_frames(&mut self, slot: Slot, kept: usize, time: Nanos) -> io::Result<()> {
        while let Some(frame) = self.stacks[slot].frames[kept..].last() {
            let ending = match frame {
                Frame { unsure: true, .. } => AFTER_LOSS,
                _ if frame.is_waiting() || self.listener.may_return_unseen(slot) => NOT_OBSERVED,
                // Only a jump skips a frame's own exits, and it left the outer frames as well.
                _ => return self.unwind(slot, kept, time, Cause::Jump),
            };
            self.end_top_frame(slot, time, ending)?;
        }
        Ok(())
    }

    /// Ends all but `kept` frames without a return.
    fn unwind(&mut self, slot: Slot, kept: usize, time: Nanos, cause: Cause) -> io::Result<()> {
        self.end_kernel_frames(slot, 0, time, Ending::Unwound(cause))?;
        while self.stacks[slot].frames.len() > kept {
            self.end_top_frame(slot, time, Ending::Unwound(cause))?;
        }
        Ok(())
    }

    fn end_top_frame(&mut self, slot: Slot, time: Nanos, ending: Ending) -> io::Result<()> {
        let stack = &mut self.stacks[slot];
        stack.home = stack.top();
        stack.frames.pop();
        self.open_frames -= 1;
        self.listener.leave(slot, time, ending, None)
    }

    /// Makes the stack that a user record is on the thread's current one. `false` if the record
    /// belongs to a frame that is not open.
    #[inline(always)]
    fn find_stack(&mut self, thread: &mut ThreadState, seen: Seen<'_>) -> io::Result<bool> {
        let stack = &self.stacks[thread.current];
        let just_inside =
            stack.frames.last().is_some_and(|top| top.sp.wrapping_sub(seen.sp) <= NEAR);
        match seen.role() {
            Role::Landing => self.switch_for_landing(thread, seen)?,
            _ if just_inside => {}
            Role::Return | Role::Tail | Role::Loop => return self.switch_to_frame(thread, seen),
            _ => self.switch_for_call(thread, seen)?,
        }
        Ok(true)
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.open_frames >= MAX_FRAMES || self.stacks.len() - self.free_slots.len() >= MAX_STACKS
    }

    fn new_lane_id(&mut self) -> u64 {
        self.lanes_made += 1;
        self.lanes_made
    }

    fn open_stack(&mut self, lane: u64, owner: &Rc<Owner>, runtime: Option<RuntimeLane>) -> Slot {
        let slot = self.store(Stack { lane, ..Stack::default() });
        self.listener.open_lane(slot, lane, owner, runtime);
        slot
    }

    fn store(&mut self, stack: Stack) -> Slot {
        let Some(slot) = self.free_slots.pop() else {
            self.stacks.push(stack);
            return self.stacks.len() - 1;
        };
        self.stacks[slot] = stack;
        slot
    }

    /// Moves all but `kept` frames to a stack of their own. Kernel frames must have been ended.
    fn split(&mut self, slot: Slot, kept: usize) -> io::Result<Slot> {
        let frames = self.stacks[slot].frames.split_off(kept);
        let lane = self.new_lane_id();
        let new_slot = self.store(Stack { lane, frames, ..Stack::default() });
        self.listener.split(slot, kept, new_slot, lane)?;
        Ok(new_slot)
    }

    /// Unwinds every frame of a stack, and frees its slot.
    fn close_stack(&mut self, slot: Slot, time: Nanos, cause: Cause) -> io::Result<()> {
        self.free_slots.push(slot);
        self.unwind(slot, 0, time, cause)
    }

    fn report_lost(&mut self, owner: &Owner, time: Nanos, count: u64) -> io::Result<()> {
        self.lost = self.lost.saturating_add(count);
        self.listener.lost(owner, time, count)
    }
}
