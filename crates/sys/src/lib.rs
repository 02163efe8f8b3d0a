//! Typed wrappers over the Linux calls that a tracer needs. Nothing here knows about probes.
//!
//! Signals are plain integers throughout, because real-time signals must be forwarded too.
//!
//! Internal to callscope: no stable API.

pub mod channel;
pub mod clock;
pub mod heap;
pub mod launch;
pub mod memory;
pub mod native;
pub mod procfs;
pub mod ptrace;
pub mod shared;
pub mod signals;
pub mod wait;

use std::io;

pub const PAGE: u64 = 4096;

/// Turns a libc result of -1 into the error in `errno`.
fn checked<T: Copy + PartialEq + From<i8>>(result: T) -> io::Result<T> {
    if result == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(result) }
}
