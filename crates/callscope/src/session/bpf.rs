//! The BPF side of a session: kernel probes, syscalls, tracepoints and uprobes.

#[cfg(not(feature = "bpf"))]
mod absent;
#[cfg(feature = "bpf")]
mod kernel;
#[cfg(feature = "bpf")]
mod side;
mod tasks;

use std::path::Path;

use callscope_elf::DebugSearch;
use callscope_probe::Request;

#[cfg(not(feature = "bpf"))]
pub use absent::BpfSide;
pub use tasks::TaskFilter;
#[cfg(feature = "bpf")]
pub use {kernel::find_landmarks, side::BpfSide};

/// Whose events are wanted.
#[cfg_attr(not(feature = "bpf"), expect(dead_code))]
pub enum Scope<'a> {
    /// A child that has been forked and waits to exec `program`, and all that it starts.
    Command {
        pid: u32,
        program: &'a Path,
    },
    Process(u32),
    All,
}

#[cfg_attr(not(feature = "bpf"), expect(dead_code))]
pub struct Setup<'a> {
    pub scope: Scope<'a>,
    pub request: &'a Request,
    pub search: &'a DebugSearch,
    /// The request's user probes are this side's to place, as uprobes.
    pub uprobes: bool,
    /// The patch engine follows the same threads and reports their names and ends. Records then go
    /// to the inbox, and user triggers gate them through each thread's block.
    pub patched: bool,
    /// What narrows [`Scope::All`].
    pub tasks: &'a TaskFilter,
    /// Interrupts on the target's threads are shown.
    pub interrupts: bool,
    /// `--on-full wait` is in force.
    pub wait_when_full: bool,
    /// Totals will do in place of records.
    pub aggregation: Option<callscope_model::Aggregation>,
}
