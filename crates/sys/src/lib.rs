//! Typed wrappers over the Linux calls that a tracer needs. Nothing here knows about probes.
//!
//! Signals are plain integers throughout, because real-time signals must be forwarded too.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod arch;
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

pub use arch::PAGE;

/// Turns a libc result of -1 into the error in `errno`.
fn checked<T: Copy + PartialEq + From<i8>>(result: T) -> io::Result<T> {
    if result == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(result) }
}
