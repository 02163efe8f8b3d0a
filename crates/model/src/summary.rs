//! The totals of a trace.

use std::sync::Arc;

use crate::{Crash, Nanos, Refusal};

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
    /// What tracing adds to one user call, or zero if it is not known.
    pub probe_cost: Nanos,
}
