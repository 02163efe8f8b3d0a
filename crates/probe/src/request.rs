//! What a resolver is asked for, and what it gives back.

use callscope_model::{Refusal, Target};

use crate::Spec;

/// The probes of one trace. Each resolver takes the specs of its own providers.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub probes: Vec<Spec>,
    pub triggers: Vec<Spec>,
    pub excludes: Vec<Spec>,
    /// Add every function of the program and of its libraries outside the system directories.
    pub default_set: bool,
    /// The probes include those of switchable sets, so having none does not ask for any default.
    pub has_sets: bool,
    /// Add to the default set the library calls that it makes.
    pub libcalls: bool,
    /// The engine can read vector and x87 registers.
    pub vector_registers: bool,
}

/// What can be probed, and what was asked for but cannot.
#[derive(Clone, Debug, Default)]
pub struct Resolution {
    pub targets: Vec<Target>,
    pub refusals: Vec<Refusal>,
}
