//! Resolves probes against the kernel, its modules, syscalls and tracepoints.
//!
//! Functions come from kallsyms, and their types from BTF or, where that cannot say, from DWARF.
//! Nothing here loads or attaches anything: the kernel gives no reason when it refuses a probe, so
//! its rules are applied beforehand.
//!
//! Internal to callscope: no stable API.

#![allow(dead_code)]

mod btf;
mod call;
mod closure;
mod declared;
mod deny;
mod error;
mod event;
mod fields;
mod image;
mod installed;
mod kernel;
mod missing;
mod resolve;
mod select;
mod symbols;
mod syscall;
mod system;
#[cfg(test)]
mod testing;
mod tracepoint;

pub use error::Error;
pub use kernel::Kernel;
pub use resolve::{Limits, Resolution};
