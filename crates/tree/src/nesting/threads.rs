//! What happens to a thread between its records: names, repeats, losses and its end.

use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use callscope_model::{Nanos, Record, Role, Site, SiteId, Thread};
use rustc_hash::FxHashSet;

use super::runtime::first_key;
use super::stack::{FAR, Frame, NEAR, Stack};
use super::{Listener, Nesting, Owner, Slot};
use crate::definitions::Definitions;
use crate::{Cause, RuntimeLane};

/// Each nested signal can announce a few repeats. Older ones than this will never come.
pub(super) const MAX_REPEATS: usize = 64;

pub(crate) struct ThreadState {
    pub owner: Rc<Owner>,
    /// The stacks that it is running on, outermost first. Never empty.
    pub chain: Vec<Slot>,
    /// The last of `chain`.
    pub current: Slot,
    /// Ids of lanes that have ended. Reusing them gives all of a thread's signals one lane.
    pub spare_lanes: Vec<u64>,
    pub interrupts: BTreeMap<u16, Slot>,
    /// The runtime's lane that it last ran.
    pub runtime_lane: Option<RuntimeLane>,
    /// The latest time among its records.
    pub now: Nanos,
    /// The stack pointers under which it is in [`Nesting::running`].
    listed_at: Vec<u64>,
    /// The site and stack pointer of each record that will come a second time.
    repeats: Vec<(SiteId, u64)>,
    /// Nothing has been heard from it since a loss that may have included its end.
    maybe_gone: bool,
}

impl ThreadState {
    /// Whether a user record is a duplicate that was announced.
    #[inline]
    pub fn is_repeat(&mut self, site: &Site, sp: u64) -> bool {
        self.expects_repeats() && self.take_repeat(site, sp)
    }

    #[inline]
    pub fn expects_repeats(&self) -> bool {
        !self.repeats.is_empty()
    }

    fn take_repeat(&mut self, site: &Site, sp: u64) -> bool {
        if let Some(index) = self.repeats.iter().rposition(|repeat| *repeat == (site.id, sp)) {
            self.repeats.remove(index);
            return true;
        }
        // A handler that jumps out never goes back to the site, and a later call there is real.
        let abandons = if site.role == Role::Landing { 0..FAR } else { 1..NEAR };
        self.repeats.retain(|(_, at)| !abandons.contains(&sp.wrapping_sub(*at)));
        false
    }

    /// Innermost first.
    fn slots(&self) -> impl Iterator<Item = Slot> {
        self.interrupts.values().chain(self.chain.iter().rev()).copied()
    }
}

impl<L: Listener> Nesting<L> {
    /// Lends a thread's state, which is made if the thread is new.
    pub fn with_thread<T>(
        &mut self,
        thread: Thread,
        work: impl FnOnce(&mut Self, &mut ThreadState) -> T,
    ) -> T {
        let mut state = self.threads.remove(&thread).unwrap_or_else(|| self.new_thread(thread));
        state.maybe_gone = false;
        let result = work(self, &mut state);
        self.latest = self.latest.max(state.now);
        self.list_stacks(&mut state);
        self.threads.insert(thread, state);
        result
    }

    /// Brings the thread's part of [`Nesting::running`] up to date.
    fn list_stacks(&mut self, state: &mut ThreadState) {
        let Thread { pid, tid } = state.owner.thread;
        let outermost = state.chain.iter().filter_map(|slot| self.stacks[*slot].frames.first());
        let outermost = outermost.map(|frame| frame.sp);
        if outermost.clone().eq(state.listed_at.iter().copied()) {
            return;
        }
        for sp in state.listed_at.drain(..) {
            self.running.remove(&(pid, sp, tid));
        }
        for sp in outermost {
            self.running.insert((pid, sp, tid));
            state.listed_at.push(sp);
        }
    }

    fn owner(&self, thread: Thread, comm: &str) -> Rc<Owner> {
        Rc::new(Owner {
            thread,
            comm: comm.into(),
            shown: self.listener.shows_thread(thread, comm),
        })
    }

    fn new_thread(&mut self, thread: Thread) -> Box<ThreadState> {
        let owner = self.owner(thread, "");
        let lane = self.new_lane_id();
        let slot = self.open_stack(lane, &owner, None);
        Box::new(ThreadState {
            owner,
            chain: vec![slot],
            current: slot,
            spare_lanes: Vec::new(),
            interrupts: BTreeMap::new(),
            runtime_lane: None,
            now: Nanos(0),
            listed_at: Vec::new(),
            repeats: Vec::new(),
            maybe_gone: false,
        })
    }

    /// A thread under its latest name, and the stack that it is on unless it has ended.
    pub fn whereabouts(&mut self, thread: Thread) -> (Rc<Owner>, Option<Slot>) {
        if self.threads.contains_key(&thread) {
            return self.with_thread(thread, |nesting, state| {
                nesting.nest_in_runtime_lane(state);
                (state.owner.clone(), Some(state.current))
            });
        }
        let ended = self.last_ended.clone().filter(|owner| owner.thread == thread);
        (ended.unwrap_or_else(|| self.owner(thread, "")), None)
    }

    /// How many threads have not ended.
    pub fn thread_count(&self) -> usize {
        self.threads.len()
    }

    /// The stacks that a thread is running on.
    pub fn slots_of(&self, thread: Thread) -> impl Iterator<Item = Slot> {
        self.threads.get(&thread).into_iter().flat_map(|state| state.slots())
    }

    /// The stacks of a process that no thread holds: suspended coroutines, and runtimes' lanes.
    pub fn movable_slots(&self, pid: u32) -> impl Iterator<Item = Slot> {
        let suspended = self.suspended.range((pid, 0)..=(pid, u64::MAX)).map(|(_, slot)| *slot);
        let lanes = self.runtime_lanes.range(first_key(pid)..);
        suspended.chain(lanes.take_while(move |(key, _)| key.0 == pid).map(|(_, slot)| *slot))
    }

    /// Where the trigger's frame is, if the thread is still inside one that it inherited.
    pub fn inherited_trigger(&self, thread: Thread) -> Option<u64> {
        let mut outermost =
            self.slots_of(thread).filter_map(|slot| self.stacks[slot].frames.first());
        outermost.find(|frame| frame.function.is_none()).map(|frame| frame.sp)
    }

    /// Whether any record of this thread may turn out to be a duplicate.
    pub fn may_repeat(&self, thread: &ThreadState) -> bool {
        let pid = thread.owner.thread.pid;
        let next = self.runtime_repeats.range(first_key(pid)..).next();
        thread.expects_repeats() || next.is_some_and(|(key, _)| key.0 == pid)
    }

    pub(super) fn rename(&mut self, thread: Thread, comm: &str) {
        self.with_thread(thread, |nesting, state| {
            state.owner = nesting.owner(thread, comm);
            for slot in state.slots() {
                nesting.listener.set_owner(slot, &state.owner);
            }
        });
    }

    pub(super) fn expect_repeat(&mut self, thread: Thread, site: &Site, sp: u64) {
        self.with_thread(thread, |nesting, state| {
            // A runtime's lane may go on in another thread, with its stack moved.
            if site.layout.runtime.is_some()
                && let Some(lane) = state.runtime_lane
            {
                return nesting.expect_runtime_repeat((thread.pid, lane), site.id);
            }
            if state.repeats.len() == MAX_REPEATS {
                state.repeats.remove(0);
            }
            state.repeats.push((site.id, sp));
        });
    }

    /// Puts a forked child inside the trigger whose frame is at `sp`.
    pub fn inherit(&mut self, thread: Thread, sp: u64) {
        self.with_thread(thread, |nesting, state| {
            let stack = &mut nesting.stacks[state.current];
            if stack.frames.is_empty() && stack.kernel.is_empty() {
                stack.frames.push(Frame { sp, ..Frame::default() });
                nesting.open_frames += 1;
                nesting.listener.enter_inherited_trigger(state.current);
            }
        });
    }

    pub fn lose(&mut self, thread: Thread, time: Nanos, count: u64) -> io::Result<()> {
        if thread == Thread::UNKNOWN {
            self.stacks.iter_mut().for_each(Stack::doubt);
            self.threads.values_mut().for_each(|state| state.maybe_gone = true);
            return self.report_lost(&self.owner(thread, ""), time, count);
        }
        self.with_thread(thread, |nesting, state| {
            let slots: Vec<Slot> = state.slots().chain(nesting.movable_slots(thread.pid)).collect();
            for slot in slots {
                nesting.stacks[slot].doubt();
            }
            state.repeats.clear();
            nesting.report_lost(&state.owner, time.max(state.now), count)
        })
    }

    /// Resumes a thread after a gap in a recording, from the entries of the frames open there.
    pub fn reopen(&mut self, thread: Thread, words: &[u64], known: &Definitions) -> io::Result<()> {
        let open: FxHashSet<_> =
            Record::all(words).map(|entry| (entry.stack_pointer(), entry.time())).collect();
        let read_until = self.with_thread(thread, |nesting, state| {
            state.slots().try_for_each(|slot| nesting.forget_frames(slot, &open))?;
            io::Result::Ok(state.now)
        })?;
        Record::all(words)
            .filter(|record| record.time() > read_until)
            .try_for_each(|record| self.read(thread, record.words(), known))
    }

    /// Drops frames without an event, as how they ended is not known. Those in `open`, by stack
    /// pointer and time, stay.
    fn forget_frames(&mut self, slot: Slot, open: &FxHashSet<(u64, Nanos)>) -> io::Result<()> {
        let Stack { frames, kernel, .. } = &mut self.stacks[slot];
        let before = frames.len() + kernel.len();
        let mut kept = 0;
        for frame in frames.iter_mut().chain(kernel.iter_mut()) {
            if !open.contains(&(frame.sp, frame.time)) {
                break;
            }
            frame.unsure = false;
            kept += 1;
        }
        frames.truncate(kept);
        kernel.truncate(kept - frames.len());
        self.open_frames -= before - kept;
        let nowhere = self.store(Stack::default());
        let lane = self.new_lane_id();
        self.free_slots.push(nowhere);
        self.listener.split(slot, kept, nowhere, lane)
    }

    pub(super) fn end_thread(
        &mut self,
        thread: Thread,
        mut time: Nanos,
        cause: Cause,
    ) -> io::Result<()> {
        self.latest = self.latest.max(time);
        if let Some(mut state) = self.threads.remove(&thread) {
            time = time.max(state.now);
            for slot in state.slots() {
                self.close_stack(slot, time, cause)?;
            }
            self.list_stacks(&mut state);
            self.last_ended = Some(state.owner);
        }
        let pid = thread.pid;
        if pid == thread.tid {
            self.leaderless.insert(pid);
        }
        let mut others = self.threads.range(Thread { pid, tid: 0 }..=Thread { pid, tid: u32::MAX });
        if others.next().is_none() && self.leaderless.remove(&pid) {
            self.listener.end_process(pid);
            let slots: Vec<Slot> = self.movable_slots(pid).collect();
            self.suspended.extract_if((pid, 0)..=(pid, u64::MAX), |_, _| true).for_each(drop);
            self.runtime_lanes.retain(|key, _| key.0 != pid);
            self.runtime_repeats.retain(|key, _| key.0 != pid);
            for slot in slots {
                self.close_stack(slot, time, cause)?;
            }
        }
        Ok(())
    }

    /// Ends every call that is still open.
    pub fn end_all(&mut self) -> io::Result<()> {
        for state in std::mem::take(&mut self.threads).into_values() {
            for slot in state.slots() {
                if state.maybe_gone {
                    self.forget_frames(slot, &FxHashSet::default())?;
                }
                self.close_stack(slot, self.latest, self.last_cause)?;
            }
        }
        let suspended = std::mem::take(&mut self.suspended).into_values();
        for slot in suspended.chain(std::mem::take(&mut self.runtime_lanes).into_values()) {
            self.close_stack(slot, self.latest, self.last_cause)?;
        }
        Ok(())
    }
}
