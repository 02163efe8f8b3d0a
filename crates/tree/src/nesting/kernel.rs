//! Kernel records: inside the user frame that is open, or in an interrupt context.
//!
//! The kernel never jumps out of frames, but probes miss returns, so a frame can be left open.

use std::io;

use callscope_model::{Nanos, Role};

use super::stack::Frame;
use super::threads::ThreadState;
use super::{Ending, INTERRUPT_LANE, Listener, NOT_OBSERVED, Nesting, Seen, Slot};

/// The largest kernel stack. An entry further than this above a frame is on an interrupt stack.
const STACK_SIZE: u64 = 32 << 10;
/// No kernel stack has room for more frames, so the oldest must have missed their returns.
const MAX_FRAMES: usize = 1024;
/// The stack pointer of a syscall's records.
const SYSCALL: u64 = u64::MAX;

impl<L: Listener> Nesting<L> {
    pub(super) fn apply_in_kernel(
        &mut self,
        thread: &mut ThreadState,
        context: u16,
        seen: Seen<'_>,
    ) -> io::Result<()> {
        if context == 0 {
            self.nest_in_runtime_lane(thread);
            return self.apply_kernel_record(thread, thread.current, seen);
        }
        let slot = thread.interrupts.remove(&context).unwrap_or_else(|| {
            let lane =
                INTERRUPT_LANE | u64::from(thread.owner.thread.tid) << 16 | u64::from(context);
            let slot = self.open_stack(lane, &thread.owner, None);
            self.listener.set_interrupted(slot, thread.current);
            slot
        });
        self.apply_kernel_record(thread, slot, seen)?;
        if self.stacks[slot].kernel.is_empty() {
            self.free_slots.push(slot);
        } else {
            thread.interrupts.insert(context, slot);
        }
        Ok(())
    }

    fn apply_kernel_record(
        &mut self,
        thread: &ThreadState,
        slot: Slot,
        seen: Seen<'_>,
    ) -> io::Result<()> {
        let Seen { sp, time, payload, .. } = seen;
        let frames = &self.stacks[slot].kernel;
        let is_same_call =
            |frame: &Frame| frame.sp == sp && frame.function == payload.site().function;
        let count_live = |is_dead: &dyn Fn(&Frame) -> bool| {
            frames.iter().rposition(|frame| !is_dead(frame)).map_or(0, |index| index + 1)
        };
        match (seen.role(), seen.function()) {
            (Role::Entry, Some(function)) => {
                let kept = count_live(&|frame| {
                    let overwritten = (1..STACK_SIZE).contains(&sp.wrapping_sub(frame.sp));
                    overwritten
                        || is_same_call(frame)
                        || sp == SYSCALL
                        || frames.len() >= MAX_FRAMES
                });
                self.end_kernel_frames(slot, kept, time, NOT_OBSERVED)?;
                if self.is_full() {
                    return self.report_lost(&thread.owner, time, 1);
                }
                self.stacks[slot].kernel.push(seen.frame());
                self.open_frames += 1;
                self.listener.enter(slot, time, function, payload)
            }
            (Role::Return, _) => {
                let Some(index) = frames.iter().rposition(is_same_call) else { return Ok(()) };
                let tail_called = frames[index..].iter().take_while(|frame| frame.sp == sp);
                self.end_kernel_frames(slot, index + tail_called.count(), time, NOT_OBSERVED)?;
                while self.stacks[slot].kernel.len() > index
                    && let Some(frame) = self.stacks[slot].kernel.pop()
                {
                    self.finish_frame(
                        slot,
                        &Frame { tailed: !is_same_call(&frame), ..frame },
                        seen,
                    )?;
                }
                Ok(())
            }
            (Role::Landing, _) => {
                let kept = count_live(&|frame| frame.sp < sp);
                self.end_kernel_frames(slot, kept, time, NOT_OBSERVED)
            }
            (Role::Hit { .. }, Some(function)) => self.listener.hit(slot, time, function, payload),
            _ => Ok(()),
        }
    }

    /// Ends all but `kept` kernel frames, whose returns have no record.
    pub(super) fn end_kernel_frames(
        &mut self,
        slot: Slot,
        kept: usize,
        time: Nanos,
        ending: Ending,
    ) -> io::Result<()> {
        while self.stacks[slot].kernel.len() > kept {
            self.stacks[slot].kernel.pop();
            self.open_frames -= 1;
            self.listener.leave(slot, time, ending, None)?;
        }
        Ok(())
    }
}
