//! Finding the stack that a user record is on.
//!
//! Nothing records a switch of stacks, so it is inferred from addresses, by these rules:
//!
//! - A frame is dead only on evidence: a jump has landed above it, code runs where it lies, or
//!   the frame next to it has returned. Otherwise it is suspended, and can still return.
//! - A call some way below the innermost frame is its callee, as frames can be large. If it turns
//!   out to be on a neighbouring stack, the lane is split.
//! - A call anywhere else starts a stack, which nests under the one that the thread was on.

use std::io;

use callscope_model::{Nanos, Role, Thread};

use super::stack::{Frame, NEAR, Stack};
use super::threads::ThreadState;
use super::{Listener, NOT_OBSERVED, Nesting, Seen, Slot};
use crate::Cause;

/// How many stacks nest in one another. More are taken to be siblings under an untraced scheduler.
const MAX_CHAIN: usize = 4;
/// Live stacks do not overlap, but one that a thread has left may have been put to new use. So this
/// many are tried for a frame, from the nearest above it.
const NEAREST_STACKS: usize = 8;

impl<L: Listener> Nesting<L> {
    /// For an entry or a hit.
    pub(super) fn switch_for_call(
        &mut self,
        thread: &mut ThreadState,
        seen: Seen<'_>,
    ) -> io::Result<()> {
        let Seen { sp, time, .. } = seen;
        if let Some(link) = self.in_chain(thread, |stack| stack.holds(sp)) {
            return self.return_to(thread, link, time);
        }
        if let Some(slot) = self.take_suspended(thread, sp, |stack| stack.holds(sp)) {
            let begins_call = !matches!(seen.role(), Role::Hit { .. });
            let outermost = self.stacks[slot].frames.first().map_or(0, |frame| frame.sp);
            if outermost > sp || (outermost == sp && !begins_call) {
                return self.attach(thread, slot, time);
            }
            // The stack has been put to new use.
            self.listener.set_owner(slot, &thread.owner);
            self.end_dead_frames(slot, 0, time)?;
            self.close_stack(slot, time, Cause::Jump)?;
        }
        match self.nearest_in_chain(thread, |stack| stack.reach(sp)) {
            Some(link) => self.return_to(thread, link, time),
            None => self.start_stack(thread, seen),
        }
    }

    /// For a return, a tail jump or a loop. `false` if its frame is not open.
    pub(super) fn switch_to_frame(
        &mut self,
        thread: &mut ThreadState,
        seen: Seen<'_>,
    ) -> io::Result<bool> {
        let Seen { sp, time, .. } = seen;
        let has_frame = |stack: &Stack| stack.frame_at(sp).is_some_and(|frame| seen.fits(frame));
        if let Some(link) = self.in_chain(thread, has_frame) {
            self.return_to(thread, link, time)?;
        } else if let Some(slot) = self.take_suspended(thread, sp, has_frame) {
            self.attach(thread, slot, time)?;
        } else if let Some(slot) = self.take_from_other_thread(thread, seen)? {
            self.attach(thread, slot, time)?;
        } else {
            return Ok(false);
        }
        self.suspend_neighbours(thread, seen)?;
        Ok(true)
    }

    pub(super) fn switch_for_landing(
        &mut self,
        thread: &mut ThreadState,
        seen: Seen<'_>,
    ) -> io::Result<()> {
        let Seen { sp, time, .. } = seen;
        if let Some(link) = self.in_chain(thread, |stack| stack.holds(sp)) {
            self.jump_to(thread, link, seen)?;
        } else if let Some(slot) = self.take_suspended(thread, sp, |stack| stack.holds(sp)) {
            self.attach(thread, slot, time)?;
        } else if let Some(link) = self.nearest_in_chain(thread, |stack| stack.distance(sp)) {
            self.jump_to(thread, link, seen)?;
        } else {
            // The first thread's own stack is above all others. If it has not been seen yet, then
            // what has been seen is a signal handler, and this jump leaves it.
            let id = thread.owner.thread;
            if id.pid == id.tid && self.in_chain(thread, |stack| stack.top() > sp).is_none() {
                self.jump_to(thread, 0, seen)?;
                if !self.stacks[thread.current].resumable {
                    self.unwind(thread.current, 0, time, seen.jump())?;
                }
            }
            self.start_stack(thread, seen)?;
        }
        self.stacks[thread.current].resumable = true;
        Ok(())
    }

    /// The frame at the record's address is running. If the frames inside it begin a long way
    /// off, they may be on stacks next to this one, so they are suspended and not ended.
    fn suspend_neighbours(&mut self, thread: &ThreadState, seen: Seen<'_>) -> io::Result<()> {
        let slot = thread.current;
        let stack = &self.stacks[slot];
        let kept = stack.count_from(seen.sp);
        let inner = &stack.frames[kept..];
        let is_detached = inner.first().is_some_and(|first| seen.sp - first.sp > NEAR);
        if !is_detached || inner.iter().all(Frame::is_waiting) {
            return Ok(());
        }
        for start in (kept..stack.frames.len()).rev() {
            let frames = &self.stacks[slot].frames;
            if frames[start - 1].sp - frames[start].sp > NEAR {
                let neighbour = self.split(slot, start)?;
                self.suspend(thread, neighbour, seen.time)?;
            }
        }
        Ok(())
    }

    /// The position of the innermost stack in the thread's chain that passes a test.
    fn in_chain(&self, thread: &ThreadState, test: impl Fn(&Stack) -> bool) -> Option<usize> {
        thread.chain.iter().rposition(|slot| test(&self.stacks[*slot]))
    }

    fn nearest_in_chain(
        &self,
        thread: &ThreadState,
        distance: impl Fn(&Stack) -> Option<u64>,
    ) -> Option<usize> {
        let measure = |(link, slot): (usize, &Slot)| Some((distance(&self.stacks[*slot])?, link));
        thread.chain.iter().enumerate().filter_map(measure).min().map(|(_, link)| link)
    }

    /// Takes the suspended stack just below or just above `sp`, if it passes a test.
    fn take_suspended(
        &mut self,
        thread: &ThreadState,
        sp: u64,
        test: impl Fn(&Stack) -> bool,
    ) -> Option<Slot> {
        let pid = thread.owner.thread.pid;
        let below = self.suspended.range((pid, 0)..=(pid, sp)).next_back();
        let above = self.suspended.range((pid, sp)..=(pid, u64::MAX)).next();
        let (&key, _) = below.into_iter().chain(above).find(|(_, at)| test(&self.stacks[**at]))?;
        self.suspended.remove(&key)
    }

    /// Takes a coroutine that another thread has left without making a record since.
    fn take_from_other_thread(
        &mut self,
        thread: &ThreadState,
        seen: Seen<'_>,
    ) -> io::Result<Option<Slot>> {
        let is_ours = |frame: &Frame| {
            let same_function = seen.payload.site().function == frame.function;
            (same_function || frame.is_waiting()) && frame.time <= seen.time
        };
        let has_frame = |stack: &Stack| stack.frame_at(seen.sp).is_some_and(is_ours);
        let pid = thread.owner.thread.pid;
        let above = self.running.range((pid, seen.sp, 0)..=(pid, u64::MAX, u32::MAX));
        let found = above.take(NEAREST_STACKS).find_map(|&(_, _, tid)| {
            let id = Thread { pid, tid };
            Some((id, self.in_chain(self.threads.get(&id)?, has_frame)?))
        });
        let Some((id, link)) = found else { return Ok(None) };
        self.with_thread(id, |nesting, other| {
            nesting.end_kernel_frames(other.current, 0, other.now, NOT_OBSERVED)?;
            let slot = other.chain.remove(link);
            if other.chain.is_empty() {
                let lane = nesting.new_lane_id();
                other.chain.push(nesting.open_stack(lane, &other.owner, None));
            }
            let mut parent = None;
            for slot in &other.chain {
                nesting.listener.set_parent(*slot, parent.replace(*slot));
                other.current = *slot;
            }
            Ok(Some(slot))
        })
    }

    /// Goes back to a stack in the chain by a jump, which ends the signal handlers that it leaves.
    fn jump_to(&mut self, thread: &mut ThreadState, link: usize, seen: Seen<'_>) -> io::Result<()> {
        for &slot in thread.chain[link + 1..].iter().rev() {
            if !self.stacks[slot].resumable {
                self.unwind(slot, 0, seen.time, seen.jump())?;
            }
        }
        self.return_to(thread, link, seen.time)
    }

    /// Goes back to a stack in the chain, and suspends those that it leaves.
    fn return_to(&mut self, thread: &mut ThreadState, link: usize, time: Nanos) -> io::Result<()> {
        while thread.chain.len() > link + 1
            && let Some(slot) = thread.chain.pop()
        {
            if self.stacks[slot].frames.is_empty() {
                thread.spare_lanes.push(self.stacks[slot].lane);
                self.close_stack(slot, time, Cause::Jump)?;
            } else {
                self.suspend(thread, slot, time)?;
            }
        }
        thread.current = thread.chain[link];
        if link == 0 {
            self.nest_in_runtime_lane(thread);
        }
        Ok(())
    }

    fn suspend(&mut self, thread: &ThreadState, slot: Slot, time: Nanos) -> io::Result<()> {
        self.listener.set_parent(slot, None);
        let stack = &mut self.stacks[slot];
        stack.resumable = true;
        match self.suspended.insert((thread.owner.thread.pid, stack.top()), slot) {
            Some(overwritten) => self.close_stack(overwritten, time, Cause::Jump),
            None => Ok(()),
        }
    }

    fn start_stack(&mut self, thread: &mut ThreadState, seen: Seen<'_>) -> io::Result<()> {
        let current = &self.stacks[thread.current];
        if current.frames.is_empty() && current.home == 0 {
            // This is the thread's first user record.
            self.return_to(thread, thread.chain.len() - 1, seen.time)?;
        } else {
            let lane = thread.spare_lanes.pop().unwrap_or_else(|| self.new_lane_id());
            let slot = self.open_stack(lane, &thread.owner, None);
            self.attach(thread, slot, seen.time)?;
        }
        self.stacks[thread.current].home = seen.sp;
        Ok(())
    }

    /// Makes a stack the thread's current one, nested in the last that has frames.
    fn attach(&mut self, thread: &mut ThreadState, slot: Slot, time: Nanos) -> io::Result<()> {
        let link = self.in_chain(thread, |stack| !stack.frames.is_empty()).unwrap_or(0);
        self.return_to(thread, link.min(MAX_CHAIN - 2), time)?;
        self.listener.set_owner(slot, &thread.owner);
        self.listener.set_parent(slot, Some(thread.current));
        thread.chain.push(slot);
        thread.current = slot;
        Ok(())
    }
}
