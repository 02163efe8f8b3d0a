//! What differs between processors, behind the same names for each.

#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

#[cfg(target_arch = "x86_64")]
mod x86_64 {
    pub use callscope_x86::stub::{Stubs, call_cost};

    /// How far the jump in a patch can go.
    pub const JUMP_REACH: u64 = 1 << 31;
    /// Where the addresses that a program is given end.
    pub const USER_END: u64 = 1 << 47;
    /// Fills the gap between the stubs and the thunks: `int3`.
    pub const FILLER: u8 = 0xcc;
}
