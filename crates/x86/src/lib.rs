//! Analyses x86-64 code and plans where jumps can be patched in.
//!
//! Internal to callscope: no stable API.

mod emit;
mod scan;

pub use emit::{Displaced, Emitted, Patch, PatchPlan, ProbeSlot};
pub use scan::{direct_callees, is_instruction_boundary};
