//! Where the call tree goes.

use std::io;

use callscope_model::{Milestone, Nanos, Span, Start, Summary, Thread};

use crate::{CallId, Event};

/// Records that are known to be missing.
#[derive(Clone, Copy, Debug)]
pub struct Loss<'a> {
    /// Whose they were, or [`Thread::UNKNOWN`].
    pub thread: Thread,
    /// That thread's name.
    pub comm: &'a str,
    /// When the loss was noticed, since the trace started.
    pub time: Nanos,
    /// How many are missing.
    pub count: u64,
}

/// A fork, an exec, a signal or an exit, at its place in the tree.
#[derive(Clone, Copy, Debug)]
pub struct Happening<'a> {
    /// What happened.
    pub milestone: &'a Milestone,
    /// The thread that it happened to.
    pub thread: Thread,
    /// That thread's name.
    pub comm: &'a str,
    /// Since the trace started.
    pub time: Nanos,
    /// The depth that a call would have here.
    pub depth: u32,
    /// The call that it is shown inside.
    pub parent: Option<CallId>,
}

/// A time for which a thread was off the CPU, inside a call.
#[derive(Clone, Copy, Debug)]
pub struct OffCpu<'a> {
    /// Its times are counted from the start of the trace.
    pub span: &'a Span,
    /// The thread.
    pub thread: Thread,
    /// That thread's name.
    pub comm: &'a str,
    /// The lane of the call, as in [`Event::lane`].
    pub lane: u64,
    /// The depth that a call would have here.
    pub depth: u32,
    /// The call that it is shown inside.
    pub parent: CallId,
}

/// Takes the call tree: a printer, a report or an export.
///
/// A [`Builder`](crate::Builder) pushes to it, in the same way for a live trace and for a replay:
/// [`start`](Sink::start), any number of the other calls, and [`finish`](Sink::finish). It promises
/// this much:
///
/// - A call's beginning comes before anything that has it as its parent.
/// - Within a lane, events are in the order of their times, and an end is that of the innermost
///   open call. Lanes are interleaved in no set order, so time may go back between them.
/// - Every call gets exactly one end, unless a damaged part of a recording held it. Such a call is
///   first [`split`](Sink::split) off its lane.
///
/// An event names its call and its parent, so a sink needs no stack: see [`crate::PerCall`].
/// Names and values come from the traced program, and must be escaped for wherever they go.
///
/// # Errors
///
/// An error means that the sink's output has failed. The builder hands it on, and calls nothing
/// more. [`io::ErrorKind::BrokenPipe`] ends the command quietly, as its reader has seen enough.
pub trait Sink {
    /// If not, `args` is empty and no end has a result, which is much faster. Asked once.
    fn wants_values(&self) -> bool {
        true
    }

    /// Comes first.
    fn start(&mut self, _start: &Start) -> io::Result<()> {
        Ok(())
    }

    /// Takes the next event. What it borrows is gone once this returns.
    fn event(&mut self, event: &Event<'_>) -> io::Result<()>;

    /// Records are missing here. The summary has the total.
    fn lost(&mut self, _loss: Loss<'_>) -> io::Result<()> {
        Ok(())
    }

    /// Something other than a call has happened to a thread.
    fn milestone(&mut self, _happening: Happening<'_>) -> io::Result<()> {
        Ok(())
    }

    /// A thread has been off the CPU. This comes in its order among the events of its lane.
    fn off_cpu(&mut self, _off: OffCpu<'_>) -> io::Result<()> {
        Ok(())
    }

    /// The innermost open calls of `lane`, given outermost first, belong to `new_lane` from here
    /// on: they have turned out to be on a stack of their own, or to have ended unseen.
    fn split(&mut self, _lane: u64, _calls: &[CallId], _new_lane: u64) -> io::Result<()> {
        Ok(())
    }

    /// Nothing more is ready just now. What is finally written must not depend on these calls.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Comes last, after the ends of the calls that were still open.
    fn finish(&mut self, _summary: &Summary) -> io::Result<()> {
        Ok(())
    }
}

/// Forwards every method, so that a sink can be boxed or lent.
macro_rules! forward_sink {
    ($pointer:ty) => {
        impl<S: Sink + ?Sized> Sink for $pointer {
            fn wants_values(&self) -> bool {
                (**self).wants_values()
            }

            fn start(&mut self, start: &Start) -> io::Result<()> {
                (**self).start(start)
            }

            #[inline(always)]
            fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
                (**self).event(event)
            }

            fn lost(&mut self, loss: Loss<'_>) -> io::Result<()> {
                (**self).lost(loss)
            }

            fn milestone(&mut self, happening: Happening<'_>) -> io::Result<()> {
                (**self).milestone(happening)
            }

            fn off_cpu(&mut self, off: OffCpu<'_>) -> io::Result<()> {
                (**self).off_cpu(off)
            }

            fn split(&mut self, lane: u64, calls: &[CallId], new_lane: u64) -> io::Result<()> {
                (**self).split(lane, calls, new_lane)
            }

            fn flush(&mut self) -> io::Result<()> {
                (**self).flush()
            }

            fn finish(&mut self, summary: &Summary) -> io::Result<()> {
                (**self).finish(summary)
            }
        }
    };
}
forward_sink!(Box<S>);
forward_sink!(&mut S);
