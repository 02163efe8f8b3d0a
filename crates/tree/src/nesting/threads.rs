//! What happens to a thread between its records: names, repeats, losses and its end.

use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use crate::Sink;
use callscope_model::{Record, Role, Site, SiteId, Thread};
use rustc_hash::FxHashSet;

use super::Nesting;
use super::stack::{FAR, Frame, NEAR, Stack};
use crate::definitions::Definitions;
use crate::emitter::Owner;
use crate::selection::Slot;

/// Each nested signal can announce a few repeats. Older ones than this will never come.
const MAX_REPEATS: usize = 64;

pub(super) struct ThreadState {
    pub owner: Rc<Owner>,
    /// The stacks that it is running on, outermost first. Never empty.
    pub chain: Vec<Slot>,
    /// The last of `chain`.
    pub current: Slot,
    /// Ids of lanes that have ended. Reusing them gives all of a thread's signals one lane.
    pub spare_lanes: Vec<u64>,
    pub interrupts: BTreeMap<u16, Slot>,
    /// The goroutine that it last ran.
    pub goroutine: Option<u64>,
    pub now_ns: u64,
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

impl<S: Sink> Nesting<S> {
    /// Lends a thread's state, which is made if the thread is new.
    pub(super) fn with_thread<T>(
        &mut self,
        thread: Thread,
        work: impl FnOnce(&mut Self, &mut ThreadState) -> T,
    ) -> T {
        let mut state = self.threads.remove(&thread).unwrap_or_else(|| self.new_thread(thread));
        state.maybe_gone = false;
        let result = work(self, &mut state);
        self.latest_ns = self.latest_ns.max(state.now_ns);
        self.threads.insert(thread, state);
        result
    }

    fn new_thread(&mut self, thread: Thread) -> Box<ThreadState> {
        let (owner, lane) = (self.selector.owner(thread, ""), self.new_lane_id());
        let slot = self.open_stack(lane, &owner, None);
        Box::new(ThreadState {
            owner,
            chain: vec![slot],
            current: slot,
            spare_lanes: Vec::new(),
            interrupts: BTreeMap::new(),
            goroutine: None,
            now_ns: 0,
            repeats: Vec::new(),
            maybe_gone: false,
        })
    }

    pub(super) fn threads_of(
        &self,
        pid: u32,
    ) -> impl Iterator<Item = (&Thread, &Box<ThreadState>)> {
        self.threads.range(Thread { pid, tid: 0 }..=Thread { pid, tid: u32::MAX })
    }

    pub fn rename(&mut self, thread: Thread, comm: &str) {
        self.with_thread(thread, |nesting, state| {
            state.owner = nesting.selector.owner(thread, comm);
            state.slots().for_each(|slot| nesting.selector.set_owner(slot, &state.owner));
        });
    }

    pub fn expect_repeat(&mut self, thread: Thread, site: &Site, sp: u64) {
        self.with_thread(thread, |nesting, state| {
            // A preempted goroutine may go on in another thread, with its stack moved.
            if let Some(id) = state.goroutine.filter(|_| site.layout.runtime.is_some()) {
                let repeats = nesting.goroutine_repeats.entry((thread.pid, id)).or_default();
                repeats.extend((repeats.len() < MAX_REPEATS).then_some(site.id));
                return;
            }
            if state.repeats.len() == MAX_REPEATS {
                state.repeats.remove(0);
            }
            state.repeats.push((site.id, sp));
        });
    }

    /// Whether a goroutine's record is a duplicate that was announced. Duplicates come before
    /// anything else that it does, so any other record means that a panic took their place.
    pub(super) fn is_goroutine_repeat(&mut self, key: (u32, u64), site: SiteId) -> bool {
        let Some(mut repeats) = self.goroutine_repeats.remove(&key) else { return false };
        let Some(index) = repeats.iter().position(|repeat| *repeat == site) else { return false };
        repeats.remove(index);
        self.goroutine_repeats.extend((!repeats.is_empty()).then_some((key, repeats)));
        true
    }

    /// Puts a forked child inside the trigger whose frame is at `sp`.
    pub fn inherit(&mut self, thread: Thread, sp: u64) {
        self.with_thread(thread, |nesting, state| {
            let stack = &mut nesting.stacks[state.current];
            if stack.frames.is_empty() && stack.kernel.is_empty() {
                stack.frames.push(Frame { sp, ..Frame::default() });
                nesting.open_frames += 1;
                nesting.selector.enter_inherited_trigger(state.current);
            }
        });
    }

    pub fn lose(&mut self, thread: Thread, time_ns: u64, count: u64) -> io::Result<()> {
        if thread == Thread::UNKNOWN {
            self.stacks.iter_mut().for_each(Stack::doubt);
            self.threads.values_mut().for_each(|state| state.maybe_gone = true);
            return self.report_lost(&self.selector.owner(thread, ""), time_ns, count);
        }
        self.with_thread(thread, |nesting, state| {
            let of_process = (thread.pid, 0)..=(thread.pid, u64::MAX);
            let movable = [&nesting.suspended, &nesting.goroutines]
                .into_iter()
                .flat_map(|stacks| stacks.range(of_process.clone()).map(|(_, slot)| *slot));
            state.slots().chain(movable).for_each(|slot| nesting.stacks[slot].doubt());
            state.repeats.clear();
            nesting.report_lost(&state.owner, time_ns.max(state.now_ns), count)
        })
    }

    /// Resumes a thread after a gap in a recording, from the entries of the frames open there.
    pub fn reopen(&mut self, thread: Thread, words: &[u64], known: &Definitions) -> io::Result<()> {
        let open: FxHashSet<_> =
            Record::all(words).map(|entry| (entry.stack_pointer(), entry.time().0)).collect();
        let read_until_ns = self.with_thread(thread, |nesting, state| {
            state.slots().try_for_each(|slot| nesting.forget_frames(slot, &open))?;
            io::Result::Ok(state.now_ns)
        })?;
        Record::all(words)
            .filter(|record| record.time().0 > read_until_ns)
            .try_for_each(|record| self.read(thread, record.words(), known))
    }

    /// Drops frames without an event, as how they ended is not known. Those in `open`, by stack
    /// pointer and time, stay.
    fn forget_frames(&mut self, slot: Slot, open: &FxHashSet<(u64, u64)>) -> io::Result<()> {
        let Stack { frames, kernel, .. } = &mut self.stacks[slot];
        let before = frames.len() + kernel.len();
        let all = frames.iter_mut().chain(kernel.iter_mut());
        let kept = all
            .take_while(|frame| open.contains(&(frame.sp, frame.time_ns)))
            .map(|frame| frame.unsure = false)
            .count();
        frames.truncate(kept);
        kernel.truncate(kept - frames.len());
        self.open_frames -= before - kept;
        let (nowhere, lane) = (self.store(Stack::default()), self.new_lane_id());
        self.free_slots.push(nowhere);
        self.selector.split(slot, kept, nowhere, lane)
    }

    pub fn end_thread(&mut self, thread: Thread, time_ns: u64) -> io::Result<()> {
        self.latest_ns = self.latest_ns.max(time_ns);
        let mut time_ns = time_ns;
        if let Some(state) = self.threads.remove(&thread) {
            time_ns = time_ns.max(state.now_ns);
            state.slots().try_for_each(|slot| self.close_stack(slot, time_ns))?;
        }
        if thread.pid == thread.tid {
            self.leaderless.insert(thread.pid);
        }
        if self.threads_of(thread.pid).next().is_none() && self.leaderless.remove(&thread.pid) {
            self.selector.emitter.symbols.end_process(thread.pid);
            self.end_movable_stacks(thread.pid..=thread.pid, time_ns)?;
        }
        Ok(())
    }

    /// Ends the suspended coroutines and the goroutines of some processes.
    fn end_movable_stacks(
        &mut self,
        pids: std::ops::RangeInclusive<u32>,
        time_ns: u64,
    ) -> io::Result<()> {
        let keys = (*pids.start(), 0)..=(*pids.end(), u64::MAX);
        self.goroutine_repeats.retain(|key, _| !keys.contains(key));
        let slots: Vec<Slot> = [&mut self.suspended, &mut self.goroutines]
            .into_iter()
            .flat_map(|stacks| stacks.extract_if(keys.clone(), |_, _| true).map(|(_, slot)| slot))
            .collect();
        slots.into_iter().try_for_each(|slot| self.close_stack(slot, time_ns))
    }

    /// Ends every call that is still open.
    pub fn end_all(&mut self) -> io::Result<()> {
        for state in std::mem::take(&mut self.threads).into_values() {
            for slot in state.slots() {
                if state.maybe_gone {
                    self.forget_frames(slot, &FxHashSet::default())?;
                }
                self.close_stack(slot, self.latest_ns)?;
            }
        }
        self.end_movable_stacks(0..=u32::MAX, self.latest_ns)
    }
}
