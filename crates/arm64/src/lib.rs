//! Analyses arm64 code, plans its patches, and generates its stubs.
//!
//! One branch replaces one instruction, so a patch needs no knowledge of where else control may
//! arrive. Stubs are made of a few kinds of instruction, which [`step`] can run on any machine.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod addresses;
mod assembler;
mod decode;
mod emit;
mod module;
#[cfg(test)]
mod objdump;
mod plan;
mod processor;
pub mod step;
pub mod stub;

pub use emit::PatchPlan;
pub use module::Module;
pub use plan::Planner;
pub use processor::Arm64;

/// The size of every instruction.
pub const INSTRUCTION: u64 = 4;
