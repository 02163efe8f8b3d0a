//! Windows without a door, which are reached only from other thunks.

use callscope_model::FileAddress;

use super::{Door, JUMP, Planner, Tactic, Window};
use crate::body::{Arrival, Run};
use crate::module::Part;

impl<'a> Planner<'a> {
    /// What leads to a run, and whether that is all. `None` if redirecting it is of no use.
    fn ways_into(&self, run: Run<'a>) -> Option<(Vec<FileAddress>, bool)> {
        let (body, index) = self.module.locate(run.start())?;
        let is_entry = self.starts_function(run.start());
        if !is_entry && body.arrival(index) > Arrival::Direct
            || self.loops.range(run.start()..run.end()).next().is_some()
        {
            return None;
        }
        let (sources, is_all) = body.predecessors(index);
        (is_all || is_entry && !sources.is_empty()).then_some((sources, is_all))
    }

    /// Only tiny functions crowd together enough to use up the slots around them.
    pub(super) fn is_tiny_and_redirectable(&self, address: FileAddress) -> bool {
        let is_tiny = |part: &Part| part.range.end - part.range.start < 2 * JUMP;
        let run = self
            .module
            .part_at(address)
            .filter(|it| is_tiny(it))
            .and_then(|_| self.run_at(address));
        run.and_then(|run| self.ways_into(run)).is_some_and(|(_, is_all)| is_all)
    }

    /// The window is made only once all that leads to it is covered, so these form no cycle.
    pub(super) fn redirect(&mut self, run: Run<'a>, depth: u32) -> bool {
        let Some(depth) = depth.checked_sub(1) else { return false };
        let Some((sources, mut is_complete)) = self.ways_into(run) else { return false };
        for source in sources {
            if !self.cover(source, depth) {
                return false;
            }
            is_complete &= self.tactic(source) != Ok(Tactic::DirectCallsOnly);
        }
        if self.window_holding(run.start()).is_none() {
            self.windows.insert(run.start(), Window::of(run, Door::Redirect { is_complete }));
        }
        true
    }

    /// Lets probes run just before the `syscall` at `address`, which itself stays in place: the
    /// kernel restarts a call by going back to it, and a thread may sleep there through a detach.
    ///
    /// [`Module::ways_to_syscall`](crate::Module::ways_to_system_call) must have been among the
    /// wants. This must come after all other planning, since no other window can lead out of it.
    pub fn approach_system_call(&mut self, address: FileAddress) {
        let sources = self.module.ways_to_syscall(address);
        let is_met = |source: &FileAddress| {
            self.tactic(*source).is_ok_and(|tactic| tactic != Tactic::DirectCallsOnly)
        };
        if let Some(instruction) = self.module.instruction_holding(address)
            && !sources.is_empty()
            && sources.iter().all(is_met)
        {
            let window = Window { end: instruction.end(), door: Door::SystemCall, prefix: None };
            self.windows.insert(address, window);
        }
    }

    /// Hops after taking the door from the next window, which frees the padding behind that.
    pub(super) fn hop_past_next(&mut self, run: Run<'a>) -> bool {
        let Some(next) = self.run_at(run.end()) else { return false };
        let Some(&window) = self.windows.get(&next.start()) else { return false };
        let only_way_in = (vec![run.instructions[run.instructions.len() - 1].address], true);
        if window.door != Door::Jump
            || next.end() - next.start() >= JUMP
            || self.frozen.contains(&next.start())
            || self.ways_into(next) != Some(only_way_in)
        {
            return false;
        }
        let door = Door::Redirect { is_complete: true };
        self.windows.insert(next.start(), Window { door, ..window });
        let has_hopped = self.hop(run);
        if !has_hopped {
            self.windows.insert(next.start(), window);
        }
        has_hopped
    }
}
