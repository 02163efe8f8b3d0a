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
mod linux;
mod listing;
mod module;
mod operand;
mod outline;
mod part_index;
mod plan;
mod processor;
mod references;
mod relocate;
mod retpoline;
mod scan;
#[cfg(target_arch = "x86_64")]
pub mod step;
pub mod stub;
mod system_calls;
mod uprobe;

pub use emit::{Emitted, PatchPlan, ProbeSlot};
pub use module::{Bounds, Description, Memory, Module};
pub use outline::{Destination, Exit, Loop, Outline};
pub use plan::{Planner, Probe, Tactic, Want};
pub use processor::X86_64;
pub use references::Candidate;
pub use scan::{Access, Use, called_or_taken, instruction_starts, uses_in};
pub use system_calls::SystemCall;

/// Why an instruction cannot be probed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Obstacle {
    /// No instruction starts there.
    NotAnInstruction,
    /// Its function holds unknown instructions, or data that cannot be told from code.
    Undecodable,
    /// It works only where it is: a system call, say, or one that the loader rewrites.
    Immovable,
    /// It is in a restartable sequence, which the kernel knows by its addresses.
    Restartable,
    /// The program hashes or copies it, so its bytes must stay as they are.
    Sealed,
    /// No jump fits.
    NoRoom,
    /// The kernel refuses a uprobe there, or would run the instruction wrongly.
    NoUprobe,
}
