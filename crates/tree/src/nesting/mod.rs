//! The first stage: which calls a record begins and ends.
//!
//! Frames are known by their stack pointer. A thread runs on a chain of stacks: its own, then any
//! that a signal or a coroutine switch took it to. [`switching`] finds the stack that a record is
//! on, this module applies the record to it, [`kernel`] does both for kernel records, and
//! [`threads`] follows what happens to a thread between records. [`usual`] is a short cut through
//! all of that.

mod kernel;
mod stack;
mod switching;
mod threads;
mod usual;

use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use crate::Sink;
use callscope_model::{Record, Role, SiteId, Space, Thread};
use rustc_hash::FxHashSet;

use self::stack::{Frame, NEAR, Stack};
use self::threads::ThreadState;
use crate::definitions::{Definitions, KnownFunction, Payload};
use crate::emitter::{Ending, Owner};
use crate::selection::{Selector, Slot};

/// Calls beyond these limits count as lost. No real program comes near them.
const MAX_FRAMES: usize = 1 << 21;
const MAX_STACKS: usize = 1 << 18;

/// Lane ids that are computed from what the lane stands for. The rest are counted from zero.
const GOROUTINE_LANE: u64 = 1 << 63;
const INTERRUPT_LANE: u64 = 1 << 62;

const NOT_OBSERVED: Ending = Ending::Unobserved("return not observed");
const AFTER_LOSS: Ending = Ending::Unobserved("events were lost during this call");

/// A record whose site is known.
#[derive(Clone, Copy)]
struct Seen<'a> {
    payload: Payload<'a>,
    sp: u64,
    recorded_ns: u64,
    /// Never before an earlier record of the thread, although engines read different clocks.
    time_ns: u64,
}

impl<'a> Seen<'a> {
    #[inline]
    fn role(self) -> &'a Role {
        &self.payload.site().role
    }

    #[inline]
    fn function(self) -> Option<&'a Rc<KnownFunction>> {
        self.payload.known.function.as_ref()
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
            time_ns: self.recorded_ns,
            return_address: self.payload.return_address(),
            function: self.payload.site().function,
            library: !matches!(self.role(), Role::Entry),
            ..Frame::default()
        }
    }
}

pub(crate) struct Nesting<S> {
    pub selector: Selector<S>,
    pub lost: u64,
    /// The latest time in the stream.
    pub latest_ns: u64,
    stacks: Vec<Stack>,
    free_slots: Vec<Slot>,
    lanes_made: u64,
    open_frames: usize,
    /// A thread is taken out of here while its records are read.
    threads: BTreeMap<Thread, Box<ThreadState>>,
    /// Stacks that have frames but no thread, by process and innermost stack pointer.
    suspended: BTreeMap<(u32, u64), Slot>,
    /// Goroutines that have frames, by process and goroutine id.
    goroutines: BTreeMap<(u32, u64), Slot>,
    /// The sites whose records a goroutine will write a second time.
    goroutine_repeats: BTreeMap<(u32, u64), Vec<SiteId>>,
    /// Processes whose first thread has ended before the others.
    leaderless: FxHashSet<u32>,
}

impl<S: Sink> Nesting<S> {
    pub fn new(selector: Selector<S>) -> Self {
        Nesting {
            selector,
            lost: 0,
            latest_ns: 0,
            stacks: Vec::new(),
            free_slots: Vec::new(),
            lanes_made: 0,
            open_frames: 0,
            threads: BTreeMap::new(),
            suspended: BTreeMap::new(),
            goroutines: BTreeMap::new(),
            goroutine_repeats: BTreeMap::new(),
            leaderless: FxHashSet::default(),
        }
    }

    /// Applies one thread's records. Those of unknown sites are ignored.
    pub fn read(&mut self, thread: Thread, words: &[u64], known: &Definitions) -> io::Result<()> {
        self.with_thread(thread, |nesting, state| {
            let mut words = words;
            while let Some((record, rest)) = Record::split(nesting.read_usual(state, words, known)?)
            {
                words = rest;
                if let Some(known) = known.site(record.site()) {
                    nesting.apply(state, record, Payload { known, words: record.payload() })?;
                }
            }
            Ok(())
        })
    }

    #[inline(always)]
    fn apply(
        &mut self,
        thread: &mut ThreadState,
        record: Record<'_>,
        payload: Payload<'_>,
    ) -> io::Result<()> {
        let (site, recorded_ns) = (payload.site(), record.time().0);
        thread.now_ns = thread.now_ns.max(recorded_ns);
        let seen =
            Seen { payload, sp: record.stack_pointer(), recorded_ns, time_ns: thread.now_ns };
        if site.space == Space::Kernel {
            return self.apply_in_kernel(thread, record.context(), seen);
        }
        if thread.is_repeat(site, seen.sp) {
            return Ok(());
        }
        if !self.stacks[thread.current].kernel.is_empty() {
            self.end_kernel_frames(thread.current, 0, seen.time_ns, NOT_OBSERVED)?;
        }
        if site.layout.runtime.is_some() {
            return self.apply_in_goroutine(thread, seen);
        }
        if self.find_stack(thread, seen)? {
            self.apply_on(thread.current, seen, &thread.owner)?;
        }
        Ok(())
    }

    /// Go names its stacks, so there is nothing to infer.
    fn apply_in_goroutine(&mut self, thread: &mut ThreadState, seen: Seen<'_>) -> io::Result<()> {
        let layout = seen.payload.site().layout.runtime;
        let (Some(id), Some(sp)) = (
            seen.payload.word(layout.map(|it| it.lane)),
            seen.payload.word(layout.map(|it| it.key)),
        ) else {
            return Ok(());
        };
        let key = (thread.owner.thread.pid, id);
        thread.goroutine = Some(id);
        if self.is_goroutine_repeat(key, seen.payload.site().id) {
            return Ok(());
        }
        let slot = match self.goroutines.get(&key) {
            Some(slot) => *slot,
            None => {
                let lane = GOROUTINE_LANE | u64::from(key.0) << 40 | id & ((1 << 40) - 1);
                let slot = self.open_stack(lane, &thread.owner, Some(id));
                self.goroutines.insert(key, slot);
                slot
            }
        };
        self.selector.set_owner(slot, &thread.owner);
        self.apply_on(slot, Seen { sp, ..seen }, &thread.owner)?;
        if self.stacks[slot].frames.is_empty() {
            self.goroutines.remove(&key);
            self.free_slots.push(slot);
        }
        Ok(())
    }

    /// Applies a user record to the stack that it is on.
    #[inline(always)]
    fn apply_on(&mut self, slot: Slot, seen: Seen<'_>, owner: &Owner) -> io::Result<()> {
        let stack = &self.stacks[slot];
        if stack.frames.last().is_some_and(|top| top.sp < seen.sp) {
            let (kept, at) = (stack.count_from(seen.sp), stack.frame_at(seen.sp));
            match seen.role() {
                Role::Landing => self.unwind(slot, kept, seen.time_ns)?,
                Role::Return | Role::Tail | Role::Loop if at.is_none() => {}
                _ => self.end_dead_frames(slot, kept, seen.time_ns)?,
            }
        }
        let top = self.stacks[slot].frames.last_mut();
        let here = top.filter(|top| top.sp == seen.sp && seen.fits(top));
        match (seen.role(), here, seen.function()) {
            (Role::Return, Some(_), _) => self.return_from(slot, seen)?,
            (Role::Tail, Some(frame), _) => frame.tailed = true,
            (Role::Loop, Some(frame), _) => frame.looping = true,
            (Role::Entry, Some(frame), _) if frame.looping => frame.looping = false,
            (Role::Entry | Role::LibraryCall | Role::LibraryEntry, here, Some(function)) => {
                if here.is_some() {
                    self.end_replaced_frames(slot, seen)?;
                }
                self.enter(slot, seen, function, owner)?;
            }
            (Role::Hit { .. }, _, Some(function)) => {
                self.selector.hit(slot, seen.time_ns, function, seen.payload)?;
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
        let (old, new) = (top.return_address, seen.payload.return_address());
        if jumped && (old == new || old == 0 || new == 0) {
            return Ok(());
        }
        let kept = frames.partition_point(|frame| frame.sp > seen.sp);
        self.end_dead_frames(slot, kept, seen.time_ns)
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
            _ if self.is_full() => self.report_lost(owner, seen.time_ns, 1),
            _ => {
                self.stacks[slot].frames.push(seen.frame());
                self.open_frames += 1;
                self.selector.enter(slot, seen.time_ns, function, seen.payload)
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
        self.selector.leave(slot, seen.time_ns, ending, payload)
    }

    /// Ends all but `kept` frames, which are gone although no record said how.
    fn end_dead_frames(&mut self, slot: Slot, kept: usize, time_ns: u64) -> io::Result<()> {
        while let Some(frame) = self.stacks[slot].frames[kept..].last() {
            let ending = match frame {
                Frame { unsure: true, .. } => AFTER_LOSS,
                _ if frame.is_waiting() || self.selector.may_return_unseen(slot) => NOT_OBSERVED,
                // Only a jump skips a frame's own exits, and it left the outer frames as well.
                _ => return self.unwind(slot, kept, time_ns),
            };
            self.end_top_frame(slot, time_ns, ending)?;
        }
        Ok(())
    }

    /// Ends all but `kept` frames without a return.
    fn unwind(&mut self, slot: Slot, kept: usize, time_ns: u64) -> io::Result<()> {
        self.end_kernel_frames(slot, 0, time_ns, Ending::Unwound)?;
        while self.stacks[slot].frames.len() > kept {
            self.end_top_frame(slot, time_ns, Ending::Unwound)?;
        }
        Ok(())
    }

    fn end_top_frame(&mut self, slot: Slot, time_ns: u64, ending: Ending) -> io::Result<()> {
        let stack = &mut self.stacks[slot];
        stack.home = stack.top();
        stack.frames.pop();
        self.open_frames -= 1;
        self.selector.leave(slot, time_ns, ending, None)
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

    fn open_stack(&mut self, lane: u64, owner: &Rc<Owner>, goroutine: Option<u64>) -> Slot {
        let slot = self.store(Stack::default());
        self.selector.open_lane(slot, lane, owner, goroutine);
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
        let (new_slot, lane) =
            (self.store(Stack { frames, ..Stack::default() }), self.new_lane_id());
        self.selector.split(slot, kept, new_slot, lane)?;
        Ok(new_slot)
    }

    /// Unwinds every frame of a stack, and frees its slot.
    fn close_stack(&mut self, slot: Slot, time_ns: u64) -> io::Result<()> {
        self.free_slots.push(slot);
        self.unwind(slot, 0, time_ns)
    }

    fn report_lost(&mut self, owner: &Owner, time_ns: u64, count: u64) -> io::Result<()> {
        self.lost = self.lost.saturating_add(count);
        let emitter = &mut self.selector.emitter;
        emitter.sink.lost(
            owner.thread,
            &owner.comm,
            time_ns.saturating_sub(emitter.start_ns),
            count,
        )
    }
}
