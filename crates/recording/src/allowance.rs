//! A bound on the memory that reading a file may take.
//!
//! A few forged bytes can describe gigabytes: they are decompressed, and then each becomes a value
//! many times its size. So whatever is made from a file is paid for out of an allowance, which
//! grows only with the bytes that the file really has.

use crate::wire::{Flaw, Result};

/// What a file's definitions may take, and each of its events blocks, however small they are.
const BASE: usize = 192 << 20;
/// What they may take for each stored byte. Real ones take less than half of this.
const PER_STORED_BYTE: usize = 128;

/// How many more bytes of memory may be taken.
#[derive(Clone, Copy)]
pub struct Allowance(usize);

impl Default for Allowance {
    fn default() -> Allowance {
        Allowance(BASE)
    }
}

impl Allowance {
    /// Adds what a block's payload is entitled to.
    pub fn grant_for(&mut self, payload: &[u8]) {
        self.0 = self.0.saturating_add(payload.len().saturating_mul(PER_STORED_BYTE));
    }

    /// Takes `bytes` from it, before they are allocated.
    #[inline]
    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        self.0 = self.0.checked_sub(bytes).ok_or(Flaw::TooLarge)?;
        Ok(())
    }

    /// How many bytes are left.
    pub fn left(self) -> usize {
        self.0
    }
}
