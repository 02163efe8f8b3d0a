//! The uprobe engine: traces user code with the kernel's uprobes, instead of patching it.
//!
//! It finds the files that a target runs, resolves the user-space probes against each, has `sites`
//! place them, and hands the instructions to the BPF engine. The records come back through that
//! engine, and only their stacks need more work here.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod error;
mod files;
mod stacks;
mod uprobes;

pub use error::Error;
pub use uprobes::{Subject, Uprobes};
