//! Turns a plan into thunks and the patches that lead to them.

/// Where jumps go in one module, and what they displace. Addresses are file addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PatchPlan {}

/// A place in a thunk for one point's probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProbeSlot {
    /// The point's index among those that were planned.
    pub point: usize,
    /// Where the probe's code goes.
    pub address: u64,
    /// A retargeted call has already pushed its return address.
    pub pushed: bool,
}

/// Bytes to replace in the module, at a run-time address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Patch {
    pub address: u64,
    pub original: Vec<u8>,
    pub replacement: Vec<u8>,
    /// Patches with the same number make sense only together.
    pub window: usize,
}

/// An instruction that runs in a thunk. Addresses are run-time addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Displaced {
    pub original: u64,
    /// Where its probes start, or its copy if it has none.
    pub probes: u64,
    /// Where its copy starts.
    pub instruction: u64,
    /// It is the first of its window, so `original` is still a place to resume at.
    pub first: bool,
}

/// A plan, laid out for one process.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Emitted {
    /// The thunks.
    pub code: Vec<u8>,
    /// In an order that is safe to apply: hops come before the sites that use them.
    pub patches: Vec<Patch>,
    /// In the order of their copies.
    pub displaced: Vec<Displaced>,
}

impl PatchPlan {
    /// The most bytes that the thunks take, without their probes.
    pub fn code_size_bound(&self) -> usize {
        0
    }

    /// Lays the thunks out at `base`, for the module loaded with `bias`.
    pub fn emit(
        &self,
        _bias: u64,
        _base: u64,
        _probe: &mut dyn FnMut(ProbeSlot, &mut Vec<u8>),
    ) -> Emitted {
        Emitted::default()
    }
}
