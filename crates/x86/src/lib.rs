//! Analyses x86-64 code and plans where jumps can be patched in.
//!
//! A [`Module`] answers questions about the code of one file, such as where a function's exits are.
//! A [`Planner`] finds a way to reach each wanted instruction, and gives a [`PatchPlan`], which is
//! laid out for each process that maps the file. Nothing here does I/O.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod body;
mod crossings;
mod depth;
mod emit;
mod flags;
mod instruction;
mod jump_table;
#[cfg(target_arch = "x86_64")]
mod linux;
mod listing;
mod module;
mod operand;
mod outline;
mod plan;
mod processor;
mod questions;
mod reduce;
mod references;
mod relocate;
mod retpoline;
mod scan;
#[cfg(target_arch = "x86_64")]
pub mod step;
#[cfg(target_arch = "x86_64")]
pub mod stub;
mod system_calls;
mod uprobe;

pub use emit::PatchPlan;
pub use module::Module;
pub use plan::Planner;
pub use processor::X86_64;

/// Builds the tables for decoding and encoding, which takes some milliseconds. Their first use would
/// do it otherwise, while the target waits.
pub fn prepare() {
    let _ = iced_x86::Decoder::new(64, &[], iced_x86::DecoderOptions::NONE);
    let _ = iced_x86::Encoder::new(64);
}
