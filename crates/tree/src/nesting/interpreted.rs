//! Records of a runtime such as Python's, whose frames lie on their thread's stack among native ones.
//!
//! The stack pointer is that of the interpreter's loop, and places a frame among the native frames.
//! All that one run of the loop interprets share it, so the key places them among each other.

use std::io;

use callscope_model::Role;

use super::stack::Frame;
use super::threads::ThreadState;
use super::{AFTER_LOSS, Ending, Listener, NOT_OBSERVED, Nesting, Seen, Slot};

/// The key of a frame, if it is an interpreter's. A trigger that a forked child was already inside
/// is its outermost frame.
fn key_of(frame: &Frame) -> Option<u32> {
    match frame {
        Frame { function: None, .. } => Some(u32::MAX),
        Frame { key: 0, .. } => None,
        Frame { key, .. } => Some(*key),
    }
}

impl<L: Listener> Nesting<L> {
    pub(super) fn apply_interpreted(
        &mut self,
        thread: &mut ThreadState,
        seen: Seen<'_>,
    ) -> io::Result<()> {
        let Some((_, key)) = seen.payload.runtime_place() else { return Ok(()) };
        let key = key as u32;
        let is_entry = *seen.role() == Role::Entry;
        let Some(function) = seen.function().filter(|_| is_entry || *seen.role() == Role::Return)
        else {
            return Ok(());
        };
        if !self.find_stack(thread, seen)? {
            return Ok(());
        }
        let slot = thread.current;
        let frames = &self.stacks[slot].frames;
        let is_inner = |frame: &Frame| {
            frame.sp < seen.sp || frame.sp == seen.sp && key_of(frame).is_some_and(|it| it < key)
        };
        let kept = frames.iter().rposition(|frame| !is_inner(frame)).map_or(0, |index| index + 1);
        let is_own = |frame: &Frame| frame.sp == seen.sp && key_of(frame) == Some(key);
        let is_open = frames[..kept].last().is_some_and(is_own);

        if is_entry {
            self.end_unseen_frames(slot, kept - usize::from(is_open), seen)?;
            if self.is_full() {
                return self.report_lost(&thread.owner, seen.time, 1);
            }
            self.stacks[slot].frames.push(Frame { key, ..seen.frame() });
            self.open_frames += 1;
            self.listener.enter(slot, seen.time, function, seen.payload)
        } else if is_open {
            self.end_unseen_frames(slot, kept, seen)?;
            self.end_interpreted_frame(slot, seen)
        } else {
            Ok(())
        }
    }

    /// Ends all but `kept` frames, whose own ends were not recorded.
    fn end_unseen_frames(&mut self, slot: Slot, kept: usize, seen: Seen<'_>) -> io::Result<()> {
        if self.stacks[slot].frames.len() == kept {
            return Ok(());
        }
        self.end_dead_frames(slot, self.stacks[slot].count_from(seen.sp).max(kept), seen.time)?;
        while let Some(frame) = self.stacks[slot].frames[kept..].last() {
            let ending = if frame.unsure { AFTER_LOSS } else { NOT_OBSERVED };
            self.end_top_frame(slot, seen.time, ending)?;
        }
        Ok(())
    }

    fn end_interpreted_frame(&mut self, slot: Slot, seen: Seen<'_>) -> io::Result<()> {
        self.stacks[slot].home = seen.sp;
        let Some(frame) = self.stacks[slot].frames.pop() else { return Ok(()) };
        match seen.payload.site().layout.jump.filter(|_| !frame.unsure) {
            Some(cause) => {
                self.open_frames -= 1;
                self.listener.leave(slot, seen.time, Ending::Unwound(cause), Some(seen.payload))
            }
            None => self.finish_frame(slot, &frame, seen),
        }
    }
}
