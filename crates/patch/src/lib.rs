//! The patch engine: generated stubs at every site, writing to a shared ring for each thread.
//!
//! The target holds only those stubs and rings. This crate runs in the front end: it generates the
//! code, has the keeper put it in place, and reads the rings. It never resolves probes itself, but
//! reports each process's objects and is given their targets.
//!
//! Internal to callscope: no stable API.

mod arena;
mod bench;
mod definitions;
mod engine;
mod events;
mod objects;
mod patching;
mod ring;
mod stub;
mod threads;

pub use bench::call_cost_ns;
pub use callscope_keeper::protocol::Config;
pub use definitions::code_symbols;
pub use engine::{Engine, Notice};
pub use objects::{Files, MappedObject};
pub use patching::Scan;
