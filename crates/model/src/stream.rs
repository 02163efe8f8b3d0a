//! The stream that engines produce, recordings store and the tree builder reads.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::{
    CallTotals, Cause, Crash, Exit, Function, FunctionId, Milestone, Nanos, Object, ObjectId,
    Refusal, Site, SiteId,
};

/// A thread, by the ids that callscope itself sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Thread {
    /// The id of its process.
    pub pid: u32,
    /// Its own id, which for a process's first thread equals `pid`.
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
    /// Only this many levels are shown.
    pub depth: Option<u32>,
    /// Only calls that took this long are shown.
    pub min_time: Option<Nanos>,
}

/// A kind of processor. It gives the [`crate::Reg`]s in a trace's plans their meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Architecture {
    /// x86-64.
    #[default]
    X86_64,
    /// arm64, which is also called AArch64.
    Arm64,
}

impl Architecture {
    /// The processor that this build traces.
    pub const HOST: Architecture =
        if cfg!(target_arch = "aarch64") { Architecture::Arm64 } else { Architecture::X86_64 };
}

/// What holds for the whole of a trace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Start {
    /// When the trace started.
    pub time: Nanos,
    /// The wall-clock time at that moment, counted from 1970.
    pub unix_time: Nanos,
    /// The name of the machine.
    pub host: String,
    /// Its processor.
    pub architecture: Architecture,
    /// The command that was launched. Empty if the target was already running.
    pub command: Vec<String>,
    /// Which of the recorded calls are to be shown.
    pub selection: Selection,
    /// The text of the trace's triggers, if the condition of any has a part that waits for the end
    /// of the call. Engines leave that part out, so whoever reads the stream applies it.
    pub deferred_triggers: Vec<String>,
    /// The same for its other probes.
    pub deferred_probes: Vec<String>,
    /// The stream has the times for which threads were off the CPU.
    pub has_scheduling: bool,
}

/// What is known only once a trace is over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Finish {
    /// When the trace ended.
    pub time: Nanos,
    /// How many functions were probed.
    pub probed: u64,
    /// What tracing adds to one user call, or zero if it is not known.
    pub probe_cost: Nanos,
    /// What more a user probe takes if it reads memory.
    pub reading_cost: Nanos,
    /// How the launched command ended, if it has.
    pub exit: Option<Exit>,
    /// Only this copy of the stream ends here: it is a flight recorder's, and the trace goes on.
    pub is_dump: bool,
}

/// One thing in a stream. [`Consumer`] says in what order they come.
///
/// Times are read from `CLOCK_MONOTONIC`.
#[derive(Clone, Debug)]
pub enum Item<'a> {
    /// Always first.
    Start(Arc<Start>),
    /// Defines an object. It may be defined again, once its symbols are needed.
    Object(Arc<Object>),
    /// Defines a function.
    Function(FunctionId, Arc<Function>),
    /// Defines a site.
    Site(Arc<Site>),
    /// From here on, some run-time addresses of a process belong to an object.
    Mapped {
        /// The process, or [`KERNEL_PID`].
        pid: u32,
        /// What is mapped.
        object: ObjectId,
        /// What to add to one of its file addresses.
        bias: u64,
        /// The run-time addresses.
        range: Range<u64>,
    },
    /// A thread has a name from here on. Comes before the thread's first record.
    Named {
        /// The thread.
        thread: Thread,
        /// Its name.
        comm: &'a str,
    },
    /// Some records. Where frames move between threads, as goroutines do, the records of the
    /// process are in time order across its threads.
    Records {
        /// The thread that wrote them.
        thread: Thread,
        /// Whole [`crate::Record`]s.
        words: &'a [u64],
    },
    /// A signal sent a thread back to a site that it had just recorded: its next record with this
    /// site and stack pointer is a duplicate.
    Repeat {
        /// The thread.
        thread: Thread,
        /// The site of the duplicate.
        site: SiteId,
        /// The stack pointer of the duplicate.
        stack_pointer: u64,
    },
    /// A forked child starts inside a trigger. The trigger's frame is not shown, but the thread
    /// counts as triggered until that frame ends.
    Inherited {
        /// The child.
        thread: Thread,
        /// Where the trigger's frame is.
        stack_pointer: u64,
    },
    /// Records are missing here.
    Lost {
        /// Whose they were, or [`Thread::UNKNOWN`].
        thread: Thread,
        /// When the loss was noticed.
        time: Nanos,
        /// How many are missing.
        count: u64,
    },
    /// Only in a replay that begins in the middle or has skipped damage, before a thread's next
    /// records: the frames that it has open here. Any other frame that it had open ended unseen.
    Open {
        /// The thread.
        thread: Thread,
        /// The frames' entries, with their `Tail` and `Loop` records, oldest first.
        words: &'a [u64],
    },
    /// Only for a flight recorder: some of a thread's records were too old to be worth reading.
    /// What it has had of the thread before them is older still, and is to be given up.
    Skimmed {
        /// The thread.
        thread: Thread,
        /// The highest stack pointer among their returns. The frames up to that have ended.
        returned: u64,
        /// Those of them that no later return has made void, oldest first.
        words: &'a [u64],
    },
    /// A thread exited, called exec or was left: its open frames end without returning.
    Ended {
        /// The thread.
        thread: Thread,
        /// When.
        time: Nanos,
        /// Which of those it was.
        cause: Cause,
    },
    /// Something has happened to a thread. An exec or an exit follows the thread's `Ended`.
    Milestone {
        /// The thread, which for an exec or an exit is the first of its process.
        thread: Thread,
        /// When.
        time: Nanos,
        /// What has happened.
        milestone: Milestone,
    },
    /// Only for a live table that has asked for them: calls that have no records.
    Totals(&'a CallTotals),
    /// Something that was asked for is not probed, or not in full.
    Skipped(Arc<Refusal>),
    /// A process is about to die. Its threads' last records may still follow.
    Crashed(Arc<Crash>),
    /// Always last, if the trace ended in order.
    Finish(Finish),
}

/// Takes a stream: a recording being written, or the tree builder.
///
/// The producer, which is an engine or a recording being read, pushes each item with
/// [`accept`](Consumer::accept). It promises this much about their order:
///
/// - [`Item::Start`] is first, and [`Item::Finish`] is last unless the stream is cut off.
/// - A definition comes before the first item that uses its id.
/// - The items of one thread are in the order in which they happened. Those of different threads
///   are in no set order, so time may go back between them.
/// - Where one batch of [`Item::Records`] ends and the next begins means nothing.
///
/// Records come from memory that the traced program can write to, or from a file. So a consumer
/// must not panic on any content, and it passes over the records of sites that it does not know.
///
/// # Errors
///
/// An error means that the consumer's output has failed. The producer stops and hands the error on
/// to the user. A live trace then leaves its target running, untraced.
pub trait Consumer {
    /// Takes the next item. What it borrows is gone once this returns.
    fn accept(&mut self, item: Item<'_>) -> io::Result<()>;

    /// Nothing more is ready just now, so this is the time to show or store what is buffered.
    ///
    /// A live trace calls this every few milliseconds while it is idle, and a replay never does.
    fn flush(&mut self) -> io::Result<()>;
}
