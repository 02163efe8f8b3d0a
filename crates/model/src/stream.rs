//! The stream that engines produce, recordings store and the tree builder reads.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::{Function, FunctionId, Object, ObjectId, Refusal, Site, SiteId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Thread {
    pub pid: u32,
    pub tid: u32,
}

impl Thread {
    /// The thread of a loss that could have been anyone's.
    pub const UNKNOWN: Thread = Thread { pid: 0, tid: 0 };
}

/// The process in which the kernel's objects are mapped.
pub const KERNEL_PID: u32 = 0;

/// The options of a trace that apply after the records are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    /// Only calls of trigger sites, and what runs inside them, are shown. Engines may record more.
    pub triggered: bool,
    pub depth: Option<u32>,
    pub min_time_ns: Option<u64>,
}

/// A definition comes before its first use. The items of one thread are in order.
/// Times are `CLOCK_MONOTONIC` nanoseconds.
#[derive(Clone, Debug)]
pub enum Item<'a> {
    /// Always first. `unix_ns` is the wall-clock time at `time_ns`.
    Start {
        time_ns: u64,
        unix_ns: u64,
        host: &'a str,
        command: &'a [String],
        selection: Selection,
    },
    Object(Arc<Object>),
    Function(FunctionId, Arc<Function>),
    Site(Arc<Site>),
    /// From here on, these run-time addresses of the process belong to the object.
    Mapped {
        pid: u32,
        object: ObjectId,
        bias: u64,
        range: Range<u64>,
    },
    /// The thread has this name from here on. Comes before the thread's first record.
    Named {
        thread: Thread,
        comm: &'a str,
    },
    /// Whole [`crate::Record`]s. Those of a Go process are in time order across its threads.
    Records {
        thread: Thread,
        words: &'a [u64],
    },
    /// A signal sent the thread back to a site that it had just recorded: its next record with
    /// this site and stack pointer is a duplicate.
    Repeat {
        thread: Thread,
        site: SiteId,
        stack_pointer: u64,
    },
    /// A forked child starts inside a trigger, whose frame is at this stack pointer. The frame is
    /// not shown, but the thread counts as triggered until it ends.
    Inherited {
        thread: Thread,
        stack_pointer: u64,
    },
    /// Records are missing here. [`Thread::UNKNOWN`] if it is not known whose.
    Lost {
        thread: Thread,
        time_ns: u64,
        count: u64,
    },
    /// Only in a replay that begins in the middle or has skipped damage, before the thread's next
    /// records: the entries, with their `Tail` and `Loop` records, of every frame that it has open
    /// here, oldest first. Any other frame that it had open ended unseen.
    Open {
        thread: Thread,
        words: &'a [u64],
    },
    /// The thread exited, called exec or was left: its open frames end without returning.
    Ended {
        thread: Thread,
        time_ns: u64,
    },
    Skipped(Arc<Refusal>),
    /// Always last, if the trace ended in order. `probed` counts functions. `probe_cost_ns` is
    /// what tracing adds to one user call, or 0 if it is not known.
    Finish {
        time_ns: u64,
        probed: u64,
        probe_cost_ns: u32,
    },
}

/// Takes a stream: a recording being written, or the tree builder.
pub trait Consumer {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()>;

    /// Nothing more is ready just now, so this is the time to show or store what is buffered.
    fn flush(&mut self) -> io::Result<()>;
}
