//! The patch engine: generated stubs at every site, writing to a shared ring for each thread.
//!
//! The target holds only those stubs and rings. This crate runs in the front end: it generates the
//! code, has the keeper put it in place, and reads the rings. It never resolves probes itself, but
//! reports each process's objects and is given their targets.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod arch;
mod arena;
mod costs;
mod counts;
mod definitions;
mod engine;
mod events;
mod flight;
mod misses;
mod patching;
mod recipes;
mod ring;
mod scan;
mod space;
mod templates;
mod thread;
mod threads;

pub use callscope_keeper::protocol::Config;
pub use callscope_mapped::MappedObject;
pub use engine::{Engine, Notice};
pub use scan::Scan;
