//! What differs between processors, behind the same names for each.

#[cfg(target_arch = "x86_64")]
mod x86_64;
#[cfg(target_arch = "x86_64")]
pub use x86_64::{PAGE, Registers, VECTOR_REGISTER_SET, copy_out, prefetch, ticks};
