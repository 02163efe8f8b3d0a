//! A fast path for what nearly every record is: a plain call just inside the innermost frame, or
//! that frame's return. It does what the general path would, with the stack and its lane at hand.

use std::io;

use crate::Sink;
use callscope_model::{Record, Thread};

use super::stack::{Frame, NEAR};
use super::threads::ThreadState;
use super::{MAX_FRAMES, Nesting};
use crate::definitions::{Definitions, Usual};
use crate::selection::Selector;

impl<S: Sink> Nesting<Selector<S>> {
    /// Applies one thread's records, by the fast path wherever it serves.
    pub fn read_quickly(
        &mut self,
        thread: Thread,
        mut words: &[u64],
        known: &Definitions,
    ) -> io::Result<()> {
        self.with_thread(thread, |nesting, state| {
            loop {
                words = nesting.read_usual(state, words, known)?;
                let Some((record, rest)) = Record::split(words) else { return Ok(()) };
                words = rest;
                if let Some(payload) = known.payload(record) {
                    nesting.apply(state, payload)?;
                }
            }
        })
    }

    /// Applies records for as long as they are usual ones, and returns the rest.
    #[inline(never)]
    fn read_usual<'a>(
        &mut self,
        thread: &mut ThreadState,
        mut words: &'a [u64],
        sites: &Definitions,
    ) -> io::Result<&'a [u64]> {
        if thread.expects_repeats() || self.is_full() {
            return Ok(words);
        }
        let stack = &mut self.stacks[thread.current];
        if !stack.kernel.is_empty() {
            return Ok(words);
        }
        let Some(mut lane) = self.listener.steady(thread.current) else { return Ok(words) };
        while let Some((record, rest)) = Record::split(words)
            && let Some(payload) = sites.payload(record)
            && let [.., outer, top] = &stack.frames[..]
        {
            let sp = record.stack_pointer();
            let time = thread.now.max(record.time());
            match &payload.known.usual {
                Usual::Entry(function)
                    if (1..=NEAR).contains(&top.sp.wrapping_sub(sp))
                        && !top.withdrawn
                        && self.open_frames < MAX_FRAMES
                        && lane.shows_calls() =>
                {
                    stack.frames.push(Frame {
                        sp,
                        time: record.time(),
                        return_address: payload.return_address(),
                        function: Some(function.id),
                        ..Frame::default()
                    });
                    self.open_frames += 1;
                    thread.now = time;
                    lane.enter(time, function, payload)?;
                }
                Usual::Return
                    if top.sp == sp
                        && outer.sp != sp
                        && !(top.tailed | top.unsure | top.withdrawn)
                        && lane.has_shown_innermost() =>
                {
                    stack.frames.pop();
                    stack.home = sp;
                    self.open_frames -= 1;
                    thread.now = time;
                    lane.leave(time, payload)?;
                }
                _ => break,
            }
            words = rest;
        }
        Ok(words)
    }
}
