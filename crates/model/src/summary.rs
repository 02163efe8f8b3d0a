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
    /// What tracing adds to one user call, or zero if it is not known.
    pub probe_cost: Nanos,
}
