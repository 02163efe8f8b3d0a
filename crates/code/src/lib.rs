//! Analyses machine code without knowing the processor.
//!
//! A [`Processor`] decodes bytes into [`Instruction`]s, which say only what the analyses need. On
//! those this crate builds a function's control-flow [`Graph`], its [`Loops`], and the evidence of
//! which registers carry its values ([`RegisterUse`]).
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod callers;
mod effects;
pub mod epilogue;
mod graph;
mod instruction;
mod loops;
pub mod module;
mod processor;
pub mod prologue;
mod usage;

pub use callers::Callers;
pub use effects::Effects;
pub use graph::{Arrival, Graph, Node, Step};
pub use instruction::{Carrier, CarrierSet, Class, Control, Instruction, MemoryOperand, Uses};
pub use loops::{Loop, Loops};
pub use processor::{Caller, Code, Processor, Store};
pub use prologue::Prologue;
pub use usage::RegisterUse;
