//! Records of a runtime such as Go's, which name their lane and their frame.
//!
//! Nothing has to be inferred from addresses here. But a lane belongs to its process, and may move
//! from thread to thread between any two records.

use std::io;

use callscope_model::{Runtime, SiteId};

use super::threads::{MAX_REPEATS, ThreadState};
use super::{Listener, Nesting, RUNTIME_LANE, Seen, Slot};
use crate::RuntimeLane;

/// A runtime's lane, and the process that it is in.
pub(super) type LaneKey = (u32, RuntimeLane);

/// A key that is no greater than any of the process's.
pub(super) fn first_key(pid: u32) -> LaneKey {
    (pid, RuntimeLane { runtime: Runtime::Go, id: 0 })
}

impl<L: Listener> Nesting<L> {
    pub(super) fn apply_in_runtime(
        &mut self,
        thread: &mut ThreadState,
        seen: Seen<'_>,
    ) -> io::Result<()> {
        let Some((lane, frame_key)) = seen.payload.runtime_place() else { return Ok(()) };
        let pid = thread.owner.thread.pid;
        let key = (pid, lane);
        thread.runtime_lane = Some(lane);
        if self.is_runtime_repeat(key, seen.payload.site().id) {
            return Ok(());
        }
        let slot = match self.runtime_lanes.get(&key) {
            Some(slot) => *slot,
            None => {
                // The same lane gets the same id each time that it has frames.
                let id = RUNTIME_LANE | u64::from(pid) << 40 | lane.id & ((1 << 40) - 1);
                let slot = self.open_stack(id, &thread.owner, Some(lane));
                self.runtime_lanes.insert(key, slot);
                slot
            }
        };
        self.listener.set_owner(slot, &thread.owner);
        self.apply_on(slot, Seen { sp: frame_key, ..seen }, &thread.owner)?;
        if self.stacks[slot].frames.is_empty() {
            self.runtime_lanes.remove(&key);
            self.free_slots.push(slot);
        }
        Ok(())
    }

    /// Native code and kernel code that a runtime's lane calls run on the thread's own stack.
    pub(super) fn nest_in_runtime_lane(&mut self, thread: &ThreadState) {
        let Some(lane) = thread.runtime_lane else { return };
        let root = thread.chain[0];
        let stack = &self.stacks[root];
        if stack.frames.is_empty() && stack.kernel.is_empty() {
            let parent = self.runtime_lanes.get(&(thread.owner.thread.pid, lane));
            self.listener.set_parent(root, parent.copied());
        }
    }

    /// The stacks whose calls make no progress while the thread is off the CPU.
    pub(super) fn slots_that_wait_for(&self, thread: &ThreadState) -> Vec<Slot> {
        // The goroutine that it last ran may be running on another thread.
        let lane = thread.runtime_lane.filter(|lane| lane.runtime != Runtime::Go);
        let lane = lane.and_then(|lane| self.runtime_lanes.get(&(thread.owner.thread.pid, lane)));
        thread.chain.iter().chain(lane).copied().collect()
    }

    pub(super) fn expect_runtime_repeat(&mut self, key: LaneKey, site: SiteId) {
        let repeats = self.runtime_repeats.entry(key).or_default();
        if repeats.len() < MAX_REPEATS {
            repeats.push(site);
        }
    }

    /// Whether a lane's record is a duplicate that was announced. Duplicates come before anything
    /// else that it does, so any other record means that a panic took their place.
    fn is_runtime_repeat(&mut self, key: LaneKey, site: SiteId) -> bool {
        let Some(mut repeats) = self.runtime_repeats.remove(&key) else { return false };
        let Some(index) = repeats.iter().position(|repeat| *repeat == site) else { return false };
        repeats.remove(index);
        if !repeats.is_empty() {
            self.runtime_repeats.insert(key, repeats);
        }
        true
    }
}
