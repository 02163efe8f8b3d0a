//! Changes to a program's code, as the planner hands them to the keeper.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Bytes to replace, at a run-time address. No thread may be stopped within them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Patch {
    pub address: u64,
    #[serde(with = "serde_bytes")]
    pub original: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub replacement: Vec<u8>,
    /// Patches with the same number work only together.
    pub window: usize,
}

impl Patch {
    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.replacement.len() as u64
    }
}

/// An instruction that runs in a thunk. Addresses are run-time addresses. At both of those in the
/// thunk, a thread is in exactly the state that it would have at the original one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Displaced {
    pub original: u64,
    /// Where its probes start, or its copy if it has none.
    pub probes: u64,
    /// Where its copy starts.
    pub instruction: u64,
    /// It is the first of its window, so `original` is still a place to resume at.
    pub first: bool,
    /// A thread that resumes at `original` comes back to `probes`. Not so where the window is
    /// reached only by redirected branches: the program then runs correctly, but past the probes.
    pub reenters: bool,
    /// The points that fire before it, as indexes among those that were planned.
    pub points: Range<usize>,
}
