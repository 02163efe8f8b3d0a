//! What a resolver is asked for, and what it gives back.

use callscope_model::{Refusal, Target};

use crate::Spec;

/// The probes of one trace. Each resolver takes the specs of its own providers.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// What to show.
    pub probes: Vec<Spec>,
    /// If there are any, only what runs inside their calls is shown.
    pub triggers: Vec<Spec>,
    /// Functions to leave out.
    pub excludes: Vec<Spec>,
    /// Add every function of the program and of its libraries outside the system directories.
    pub default_set: bool,
    /// The probes include those of switchable sets, so having none does not ask for any default.
    pub has_sets: bool,
    /// Add to the default set the library calls that it makes.
    pub libcalls: bool,
    /// Also show, as hits, the calls that were inlined into the probed functions.
    pub inlined: bool,
    /// The engine can read vector and x87 registers.
    pub vector_registers: bool,
}

/// What can be probed, and what was asked for but cannot.
#[derive(Clone, Debug, Default)]
pub struct Resolution {
    /// The places, each with what to read there.
    pub targets: Vec<Target>,
    /// What was left out, or is probed only in part.
    pub refusals: Vec<Refusal>,
}
