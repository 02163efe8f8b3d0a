//! A fast path for what nearly every record is: a plain call just inside the innermost frame, or
//! that frame's return. It does what the general path would, with the stack and its lane at hand.
//!
//! Most calls end before an unusual record comes. So they are only *noted* as they begin, and become
//! frames and open calls if the fast path ends first.

use std::io;

use crate::Sink;
use callscope_model::{Record, Thread};

use super::stack::{Frame, NEAR};
use super::threads::ThreadState;
use super::{MAX_FRAMES, Nesting};
use crate::definitions::{Definitions, Usual};
use crate::selection::{Noted, Selector};

impl<S: Sink> Nesting<Selector<S>> {
    /// Applies one thread's records, by the fast path wherever it serves.
    pub fn read_quickly<'a>(
        &mut self,
        thread: Thread,
        mut words: &'a [u64],
        known: &'a Definitions,
    ) -> io::Result<()> {
        let mut noted = Vec::new();
        self.with_thread(thread, |nesting, state| {
            loop {
                words = nesting.read_usual(state, words, known, &mut noted)?;
                let Some((record, rest)) = Record::split(words) else { return Ok(()) };
                words = rest;
                if let Some(payload) = known.payload(record) {
                    nesting.apply(state, payload)?;
                }
            }
        })
    }

    /// Applies records for as long as they are usual ones, and returns the rest. `noted` is empty
    /// before and after.
    #[inline(never)]
    fn read_usual<'a>(
        &mut self,
        thread: &mut ThreadState,
        mut words: &'a [u64],
        sites: &'a Definitions,
        noted: &mut Vec<Noted<'a>>,
    ) -> io::Result<&'a [u64]> {
        if thread.expects_repeats() || self.is_full() {
            return Ok(words);
        }
        let stack = &mut self.stacks[thread.current];
        if !stack.kernel.is_empty() {
            return Ok(words);
        }
        let Some(mut lane) = self.listener.steady(thread.current) else { return Ok(words) };
        let most_noted = MAX_FRAMES - self.open_frames;
        while let Some((record, rest)) = Record::split(words)
            && let Some(payload) = sites.payload(record)
        {
            let sp = record.stack_pointer();
            let time = thread.now.max(record.time());
            if let Usual::Entry(function) = &payload.known.usual {
                let caller = match (noted.last(), stack.frames.last()) {
                    (Some(call), _) => call.sp,
                    (None, Some(top)) if !top.withdrawn && lane.shows_calls() => top.sp,
                    _ => break,
                };
                if sp >= caller || caller - sp > NEAR || noted.len() >= most_noted {
                    break;
                }
                let spent_before = lane.spent();
                noted.push(Noted { sp, start: time, spent_before, function, entry: payload });
                lane.show_entry(time, function, payload)?;
            } else if !matches!(payload.known.usual, Usual::Return) {
                break;
            } else {
                let older;
                let (function, start, spent_before) = match (noted.last(), &stack.frames[..]) {
                    (Some(&Noted { sp: its_sp, function, start, spent_before, .. }), _) => {
                        if its_sp != sp {
                            break;
                        }
                        noted.pop();
                        (function, start, spent_before)
                    }
                    (None, [.., outer, top])
                        if top.sp == sp
                            && outer.sp != sp
                            && !(top.tailed | top.unsure | top.withdrawn) =>
                    {
                        let Some(call) = lane.take_shown_call() else { break };
                        stack.frames.pop();
                        self.open_frames -= 1;
                        older = call;
                        (&older.0, older.1, older.2)
                    }
                    _ => break,
                };
                stack.home = sp;
                lane.show_return(time, function, (start, spent_before), payload)?;
            }
            thread.now = time;
            words = rest;
        }

        self.open_frames += noted.len();
        for call in noted.drain(..) {
            stack.frames.push(Frame {
                sp: call.sp,
                time: call.entry.record.time(),
                return_address: call.entry.return_address(),
                function: Some(call.function.id),
                ..Frame::default()
            });
            lane.keep_open(call);
        }
        Ok(words)
    }
}
