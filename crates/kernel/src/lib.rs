//! Resolves probes against the kernel, its modules, syscalls and tracepoints.
//!
//! Functions come from kallsyms, and their types from BTF or, where that cannot say, from DWARF.
//! Nothing here loads or attaches anything: the kernel gives no reason when it refuses a probe, so
//! its rules are applied beforehand.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod awaited;
mod btf;
mod call;
mod captures;
mod closure;
mod debug;
mod declared;
mod deny;
mod error;
mod event;
mod image;
mod inspect;
mod installed;
mod kcore;
mod kernel;
mod missing;
mod notation;
mod places;
mod probed;
mod reserved;
mod resolve;
mod scope;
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
pub use system::running_tracepoint_format;
