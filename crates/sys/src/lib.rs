//! Typed wrappers over the Linux calls that a tracer needs. Nothing here knows about probes.
//!
//! Signals are plain integers throughout, because real-time signals must be forwarded too.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

pub mod arch;
pub mod channel;
pub mod clock;
pub mod heap;
pub mod launch;
pub mod memory;
pub mod perf;
pub mod privilege;
pub mod procfs;
pub mod ptrace;
pub mod shared;
pub mod signals;
pub mod wait;

use std::io;

/// The size of a page, which on arm64 depends on the kernel.
pub fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

/// Turns a libc result of -1 into the error in `errno`.
fn checked<T: Copy + PartialEq + From<i8>>(result: T) -> io::Result<T> {
    if result == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(result) }
}
