//! Decoded events: the call tree, as outputs see it.

use std::sync::Arc;

use callscope_model::{Cause, Function, FunctionId, Nanos, Runtime, Thread, Value};

/// Names one call that is shown. [`crate::PerCall`] keeps something under it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId {
    /// Calls are numbered from 1, in the order in which they are given to the sink.
    pub number: u64,
    /// A small number that no other open call has.
    pub(crate) index: u32,
}

/// A stack that a language's runtime manages, such as a goroutine's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RuntimeLane {
    /// Whose it is.
    pub runtime: Runtime,
    /// The runtime's own id for it.
    pub id: u64,
}

/// How a call ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// With its result, unless it is void, has no type information or is not wanted.
    Returned(Option<Value>),
    /// Without returning.
    Unwound(Cause),
}

/// What a call's time went on, besides the program's own work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spent {
    /// How many user probes ran. Of the call's own two, one counts.
    pub probes: u64,
    /// How many of them read the program's memory.
    pub reading_probes: u64,
    /// The time for which its thread was blocked, in a trace that records that.
    pub blocked: Nanos,
    /// The time for which it was preempted.
    pub preempted: Nanos,
}

impl Spent {
    /// What has been added since the figures were `earlier`.
    #[inline(always)]
    pub(crate) fn since(self, earlier: Spent) -> Spent {
        Spent {
            probes: self.probes.wrapping_sub(earlier.probes),
            reading_probes: self.reading_probes.wrapping_sub(earlier.reading_probes),
            blocked: Nanos(self.blocked.0.wrapping_sub(earlier.blocked.0)),
            preempted: Nanos(self.preempted.0.wrapping_sub(earlier.preempted.0)),
        }
    }
}

impl std::ops::AddAssign for Spent {
    #[inline(always)]
    fn add_assign(&mut self, more: Spent) {
        self.probes = self.probes.wrapping_add(more.probes);
        self.reading_probes = self.reading_probes.wrapping_add(more.reading_probes);
        self.blocked.0 = self.blocked.0.wrapping_add(more.blocked.0);
        self.preempted.0 = self.preempted.0.wrapping_add(more.preempted.0);
    }
}

/// The end of a call.
#[derive(Clone, Debug, PartialEq)]
pub struct End {
    /// The call.
    pub call: CallId,
    /// The time since it began.
    pub duration: Nanos,
    /// That time, less the durations of the callees that are shown on the same lane.
    pub own: Nanos,
    /// What went on in that time, whether or not it is shown.
    pub spent: Spent,
    /// How it ended.
    pub outcome: Outcome,
    /// Its outcome reports a failure. Always false for a sink that wants no values.
    pub failed: bool,
    /// The number of the error that it failed with, where that is known. It is positive.
    pub errno: Option<i32>,
}

impl End {
    /// What the call returned, if it did and that is known.
    #[inline]
    pub fn result(&self) -> Option<&Value> {
        match &self.outcome {
            Outcome::Returned(value) => value.as_ref(),
            Outcome::Unwound(_) => None,
        }
    }
}

/// What an event is.
#[derive(Clone, Debug, PartialEq)]
pub enum EventKind {
    /// A call begins.
    Call(CallId),
    /// A call ends.
    End(End),
    /// A line, an offset, an inlined call or a tracepoint is reached.
    Hit {
        /// The source file.
        file: Option<Arc<str>>,
        /// The line.
        line: Option<u32>,
        /// It is where an inlined call starts.
        inlined: bool,
    },
}

/// One thing in the call tree.
#[derive(Clone, Debug, PartialEq)]
pub struct Event<'a> {
    /// What it is.
    pub kind: EventKind,
    /// Since the trace started.
    pub time: Nanos,
    /// The thread that it happened on. A call may end on another thread than it began on.
    pub thread: Thread,
    /// That thread's name.
    pub comm: &'a str,
    /// The CPU that it happened on, if it is the kernel's.
    pub cpu: Option<u16>,
    /// Unique within the trace. Calls nest properly within a lane: one stack of one thread, a
    /// runtime's lane or an interrupt context.
    pub lane: u64,
    /// Set if the lane is a runtime's.
    pub runtime_lane: Option<RuntimeLane>,
    /// Each compiled copy of a function has its own.
    pub function_id: FunctionId,
    /// The function that is called, or that the hit is in.
    pub function: &'a Function,
    /// 0 is the outermost call shown.
    pub depth: u32,
    /// The call that it is shown inside. For the outermost call of a signal handler or a coroutine,
    /// that is on another lane, and may end first.
    pub parent: Option<CallId>,
    /// Parameters and captures. At an end, only those that are read at the return, or what an
    /// interpreter says of the exception that ended the call.
    pub args: &'a [(&'a str, Value)],
}

impl Event<'_> {
    /// `softirq`, `hardirq` or `nmi`, if it ran in such a context and not for its thread.
    #[inline]
    pub fn interrupt(&self) -> Option<&'static str> {
        crate::nesting::interrupt_of(self.lane)
    }

    /// The id of its goroutine, in Go code.
    #[inline]
    pub fn goroutine(&self) -> Option<u64> {
        self.runtime_lane.filter(|lane| lane.runtime == Runtime::Go).map(|lane| lane.id)
    }
}
