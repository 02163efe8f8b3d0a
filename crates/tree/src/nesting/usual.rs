//! A short cut for what nearly every record is: a plain call just inside the innermost frame, or
//! that frame's return. It does what the general path would, with the stack and its lane at hand.

use std::io;

use crate::Sink;
use callscope_model::Record;

use super::stack::{Frame, NEAR};
use super::threads::ThreadState;
use super::{MAX_FRAMES, Nesting};
use crate::definitions::{Definitions, Payload, Usual};

impl<S: Sink> Nesting<S> {
    /// Applies records for as long as they are usual ones, and returns the rest.
    #[inline(never)]
    pub(super) fn read_usual<'a>(
        &mut self,
        thread: &mut ThreadState,
        mut words: &'a [u64],
        sites: &Definitions,
    ) -> io::Result<&'a [u64]> {
        let is_quiet = !thread.expects_repeats() && !self.is_full();
        let stack = &mut self.stacks[thread.current];
        let lane = self.selector.steady(thread.current);
        let Some(mut lane) = lane.filter(|_| is_quiet && stack.kernel.is_empty()) else {
            return Ok(words);
        };
        while let Some((record, rest)) = Record::split(words)
            && let Some(known) = sites.site(record.site())
            && let [.., outer, top] = &stack.frames[..]
        {
            let payload = Payload { known, words: record.payload() };
            let (sp, time_ns) = (record.stack_pointer(), thread.now_ns.max(record.time().0));
            match &known.usual {
                Usual::Entry(function)
                    if (1..=NEAR).contains(&top.sp.wrapping_sub(sp))
                        && self.open_frames < MAX_FRAMES
                        && lane.shows_calls() =>
                {
                    stack.frames.push(Frame {
                        sp,
                        time_ns: record.time().0,
                        return_address: payload.return_address(),
                        function: Some(function.id),
                        ..Frame::default()
                    });
                    (self.open_frames, thread.now_ns) = (self.open_frames + 1, time_ns);
                    lane.enter(time_ns, function, payload)?;
                }
                Usual::Return
                    if top.sp == sp
                        && outer.sp != sp
                        && !(top.tailed | top.unsure)
                        && lane.has_shown_innermost() =>
                {
                    stack.frames.pop();
                    stack.home = sp;
                    (self.open_frames, thread.now_ns) = (self.open_frames - 1, time_ns);
                    lane.leave(time_ns, payload)?;
                }
                _ => break,
            }
            words = rest;
        }
        Ok(words)
    }
}
