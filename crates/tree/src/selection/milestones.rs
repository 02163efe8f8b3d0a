//! Forks, execs, signals and exits, each at its place among the calls of its thread.
//!
//! Probes and triggers do not choose among them. Behind a call that is undecided they wait, beside
//! the lane's queue.

use std::io;
use std::rc::Rc;

use callscope_model::{Milestone, Nanos};

use super::Selector;
use crate::nesting::{Owner, Slot};
use crate::{CallId, Happening, Sink};

/// How many may wait in a lane. Any more are shown early.
const MAX_WAITING: usize = 1 << 12;

pub(super) struct HeldMilestone {
    milestone: Milestone,
    owner: Rc<Owner>,
    time: Nanos,
}

impl<S: Sink> Selector<S> {
    /// `slot` is the lane that the thread is on, unless it has ended.
    pub fn add_milestone(
        &mut self,
        owner: Rc<Owner>,
        slot: Option<Slot>,
        time: Nanos,
        milestone: Milestone,
    ) -> io::Result<()> {
        if !owner.shown || time < self.since || time > self.until {
            return Ok(());
        }
        let held = HeldMilestone { milestone, owner, time };
        let Some(slot) = slot else { return self.emit_milestone(&held, 0, None) };
        self.lanes[slot].milestones.push_back(held);
        self.release(slot, time)?;
        if self.lanes[slot].milestones.len() > MAX_WAITING {
            self.release_milestones(slot, time)?;
        }
        Ok(())
    }

    /// Emits the lane's milestones from before `time`.
    pub(super) fn release_milestones(&mut self, slot: Slot, time: Nanos) -> io::Result<()> {
        while let Some(held) = self.lanes[slot].milestones.pop_front_if(|held| held.time < time) {
            let lane = &self.lanes[slot];
            let (depth, parent) = match lane.shown {
                0 => self.place_in_parent(slot, held.time)?,
                shown => (lane.base.saturating_add(shown), lane.innermost()),
            };
            self.emit_milestone(&held, depth.min(self.depth_limit), parent)?;
        }
        Ok(())
    }

    fn emit_milestone(
        &mut self,
        HeldMilestone { milestone, owner, time }: &HeldMilestone,
        depth: u32,
        parent: Option<CallId>,
    ) -> io::Result<()> {
        let time = time.since(self.emitter.start);
        let Owner { thread, ref comm, .. } = **owner;
        self.emitter.sink.milestone(Happening { milestone, thread, comm, time, depth, parent })
    }
}
