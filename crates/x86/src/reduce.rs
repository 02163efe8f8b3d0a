//! Takes probes out of a plan, without planning its windows again.

use rustc_hash::FxHashSet;

use crate::emit::{Action, Edit, Goto, Link, PatchPlan, Thunk};

impl PatchPlan {
    /// The plan for only those points that are `kept`, which has an entry for each. Every thunk
    /// stays, but the code is no longer changed to lead to those from which no probe is reached.
    #[must_use]
    pub fn reduced(&self, kept: &[bool]) -> PatchPlan {
        let mut kept_before = vec![0];
        for (index, is_kept) in kept.iter().enumerate() {
            kept_before.push(kept_before[index] + usize::from(*is_kept));
        }
        let mut plan = self.clone();
        for moved in &mut plan.moved {
            let first = kept_before[moved.probes.start];
            moved.entry_probes = kept_before[moved.probes.start + moved.entry_probes] - first;
            moved.probes = first..kept_before[moved.probes.end];
        }

        let needed = plan.needed_thunks();
        let is_needed = |(_, link): &(_, Link)| match *link {
            Link::Jump { thunk, .. }
            | Link::Call { thunk }
            | Link::Slot { thunk }
            | Link::Relay { thunk, .. } => needed[thunk],
            // These lead to a slot, which is in the same group.
            Link::Short { .. } | Link::Pun { .. } => false,
        };
        let has_needed_link = |edit: &&Edit| self.links[edit.links.clone()].iter().any(is_needed);
        let groups: FxHashSet<usize> =
            self.edits.iter().filter(has_needed_link).map(|edit| edit.group).collect();
        plan.edits.retain(|edit| groups.contains(&edit.group));
        plan
    }

    /// For each thunk, whether it has a probe or leads straight to a thunk that is needed.
    fn needed_thunks(&self) -> Vec<bool> {
        let mut needed = Vec::with_capacity(self.thunks.len());
        let mut jumps = Vec::new();
        for (index, thunk) in self.thunks.iter().enumerate() {
            needed.push(self.moved[thunk.moved.clone()].iter().any(|it| !it.probes.is_empty()));
            jumps.extend(self.successors(thunk).map(|to| (index, to)));
        }
        // No chain of such jumps is longer than a few.
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for &(from, to) in &jumps {
                has_changed |= needed[to] && !needed[from];
                needed[from] |= needed[to];
            }
        }
        needed
    }

    /// The indexes of the thunks that this one jumps into.
    fn successors(&self, thunk: &Thunk) -> impl Iterator<Item = usize> {
        let gotos = self.moved[thunk.moved.clone()].iter().filter_map(|moved| match moved.action {
            Action::Jump(to)
            | Action::Branch(_, to)
            | Action::ShortBranch(_, to)
            | Action::Call(to) => Some(to),
            Action::Copy(_) | Action::CallByJump(_) | Action::CallByPush(_) => None,
        });
        gotos.chain(thunk.then).filter_map(|goto| {
            let (Goto::Thunk(address) | Goto::PastEntry(address)) = goto else { return None };
            let moved = self.moved.partition_point(|moved| moved.address < address);
            Some(self.thunks.partition_point(|thunk| thunk.moved.end <= moved))
        })
    }
}
