//! Frames whose probes have been taken out while they were open.
//!
//! Their returns will not be seen, so a later call cannot be known to be inside them. Each ends as
//! at a detach, once the calls that are known to be inside it have ended.

use std::io;

use callscope_model::{Cause, Function, Refusal};

use super::threads::ThreadState;
use super::{Ending, Listener, Nesting};
use crate::definitions::Definitions;

impl<L: Listener> Nesting<L> {
    /// Marks the open frames of the function that a refusal names.
    pub(super) fn withdraw(&mut self, refusal: &Refusal, known: &Definitions) {
        let is_named = |it: &Function| *it.name == refusal.function && *it.object == refusal.object;
        for frame in self.stacks.iter_mut().flat_map(|stack| &mut stack.frames) {
            frame.withdrawn |=
                frame.function.and_then(|id| known.function(id)).is_some_and(is_named);
        }
    }

    /// Call before each record. They end at the time of the thread's last.
    #[inline(always)]
    pub(super) fn end_withdrawn_frames(&mut self, thread: &ThreadState) -> io::Result<()> {
        let slot = thread.current;
        while self.stacks[slot].frames.last().is_some_and(|top| top.withdrawn)
            && self.stacks[slot].kernel.is_empty()
        {
            self.end_top_frame(slot, thread.now, Ending::Unwound(Cause::Detach))?;
        }
        Ok(())
    }
}
