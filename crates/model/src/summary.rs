//! The totals of a trace.

use std::sync::Arc;

use crate::{Crash, Exit, Nanos, Refusal};

/// What is said about a trace once it is over.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// How many calls were shown, or stored.
    pub calls: u64,
    /// How many records are known to be missing.
    pub lost: u64,
    /// How many functions were probed.
    pub probed: u64,
    /// What was asked for and not probed, or not in full.
    pub skipped: Vec<Arc<Refusal>>,
    /// The processes that crashed.
    pub crashes: Vec<Arc<Crash>>,
    /// The id of the launched command's process, if its exit was recorded.
    pub command_pid: Option<u32>,
    /// How that command ended, if it has.
    pub exit: Option<Exit>,
    /// What tracing adds to the program's time.
    pub probe_cost: ProbeCost,
}

/// What user probes cost. It is zero where it is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProbeCost {
    /// What the two probes of one call take, if they read only registers.
    pub call: Nanos,
    /// The mean of what more a probe has taken to read the program's memory.
    pub reading: Nanos,
}

impl ProbeCost {
    /// The cost of so many probes, of which `reading` read memory.
    pub fn of(self, probes: u64, reading: u64) -> Nanos {
        Nanos(probes.saturating_mul(self.call.0) / 2)
            + Nanos(reading.saturating_mul(self.reading.0))
    }
}
