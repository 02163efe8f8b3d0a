//! What differs between processors, behind the same names for each.

#[cfg(target_arch = "x86_64")]
mod x86_64;
#[cfg(target_arch = "x86_64")]
pub use x86_64::{
    CALL_CODE, CallFrame, MAX_INSTRUCTION, Owner, SPARE_POINTER, Step, Stepped, SteppedMemory,
    Stepper, clone_flags, interrupted_addresses, new_stepper,
};
