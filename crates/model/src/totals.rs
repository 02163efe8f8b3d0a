//! Calls that an engine adds up itself, in place of writing a record for each.

use crate::{FunctionId, Nanos, Thread};

/// What a live table needs of a trace, if it needs no single event. An engine that can may then
/// give [`CallTotals`] in place of records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Aggregation {
    /// Calls are told apart by their thread's name.
    pub by_comm: bool,
    /// By their process.
    pub by_pid: bool,
    /// By their thread.
    pub by_tid: bool,
    /// Their durations are wanted, and not only their number.
    pub timed: bool,
}

/// What is to be added to the figures of one function. A recording does not store it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallTotals {
    /// The function.
    pub function: FunctionId,
    /// Whose calls they were. An id that the [`Aggregation`] does not ask for may be zero.
    pub thread: Thread,
    /// That thread's name. It may be empty if it is not asked for.
    pub comm: Box<str>,
    /// How many more calls there have been.
    pub calls: u64,
    /// How many more hits.
    pub hits: u64,
    /// How long some calls took. They need not be those that `calls` counts.
    pub durations: Option<Durations>,
}

/// The times of calls that took about as long: percentiles and histograms take each to be `min`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Durations {
    /// How many calls.
    pub count: u64,
    /// The sum of their durations.
    pub total: Nanos,
    /// The same, less those that ran inside another call of the function.
    pub outermost: Nanos,
    /// The sum, less the time in traced callees.
    pub own: Nanos,
    /// The shortest.
    pub min: Nanos,
    /// The longest.
    pub max: Nanos,
}
