//! Changes to a program's code, as the planner hands them to the keeper.

use std::ops::Range;

use callscope_model::Address;
use serde::{Deserialize, Serialize};

/// Bytes to replace. No thread may be stopped within them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Patch {
    /// Where they start.
    pub address: Address,
    /// What the file has there.
    #[serde(with = "serde_bytes")]
    pub original: Vec<u8>,
    /// What goes there. It has the same length.
    #[serde(with = "serde_bytes")]
    pub replacement: Vec<u8>,
    /// Patches with the same number work only together.
    pub window: usize,
}

impl Patch {
    /// The bytes that it changes.
    pub fn range(&self) -> Range<Address> {
        self.address..self.address + self.replacement.len() as u64
    }
}

/// An instruction that runs in a thunk. At both of its addresses in the
/// thunk, a thread is in exactly the state that it would have at the original one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Displaced {
    /// Where it came from.
    pub original: Address,
    /// Where its probes start, or its copy if it has none.
    pub probes: Address,
    /// Where its copy starts.
    pub instruction: Address,
    /// It is the first of its window, so `original` is still a place to resume at.
    pub first: bool,
    /// A thread that resumes at `original` comes back to `probes`. Not so where the window is
    /// reached only by redirected branches: the program then runs correctly, but past the probes.
    pub reenters: bool,
    /// The points that fire before it, as indexes among those that were planned.
    pub points: Range<usize>,
}
