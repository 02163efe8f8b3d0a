//! Chooses, by a file's architecture, what analyses its code and what plans its patches.

use callscope_code::Processor;
use callscope_code::module::{Description, Memory, Module, Obstacle, Probe, Tactic, Want};
use callscope_contract::{Emitted, ProbeSlot};
use callscope_model::{Architecture, Bias, FileAddress};
use serde::{Deserialize, Serialize};

/// What decodes the code of an architecture.
pub fn processor(architecture: Architecture) -> &'static dyn Processor {
    match architecture {
        Architecture::Arm64 => &callscope_arm64::Arm64,
        Architecture::X86_64 => &callscope_x86::X86_64,
    }
}

/// Whether [`crate::Placer::reduce`] can take probes out of an architecture's plans.
pub fn can_reduce(architecture: Architecture) -> bool {
    architecture == Architecture::X86_64
}

pub(crate) enum AnyModule {
    Arm64(callscope_arm64::Module),
    X86_64(callscope_x86::Module),
}

impl AnyModule {
    pub fn new(architecture: Architecture, memory: Box<dyn Memory>, tables: Description) -> Self {
        match architecture {
            Architecture::Arm64 => AnyModule::Arm64(callscope_arm64::Module::new(memory, tables)),
            Architecture::X86_64 => AnyModule::X86_64(callscope_x86::Module::new(memory, tables)),
        }
    }

    pub fn module(&self) -> &dyn Module {
        match self {
            AnyModule::Arm64(module) => module,
            AnyModule::X86_64(module) => module,
        }
    }

    /// Finds a way to as many of `wants` as it can. The system calls are reached only from the ways
    /// to them, which must be among the wants.
    pub fn plan(&self, wants: &[Want], system_calls: &[FileAddress]) -> Planner<'_> {
        match self {
            AnyModule::Arm64(module) => {
                Planner::Arm64(callscope_arm64::Planner::new(module, wants, system_calls))
            }
            AnyModule::X86_64(module) => {
                let mut planner = callscope_x86::Planner::new(module, wants);
                for address in system_calls {
                    planner.approach_system_call(*address);
                }
                Planner::X86_64(planner)
            }
        }
    }
}

pub(crate) enum Planner<'a> {
    Arm64(callscope_arm64::Planner<'a>),
    X86_64(callscope_x86::Planner<'a>),
}

impl Planner<'_> {
    /// How a want was met, or why it was not.
    pub fn outcome(&self, want: &Want) -> Result<Tactic, Obstacle> {
        match self {
            Planner::Arm64(planner) => planner.outcome(want),
            Planner::X86_64(planner) => planner.outcome(want),
        }
    }

    /// `probes` are sorted by address, and each is at a want that was met.
    pub fn finish(&self, probes: &[Probe]) -> PatchPlan {
        match self {
            Planner::Arm64(planner) => PatchPlan::Arm64(planner.finish(probes)),
            Planner::X86_64(planner) => PatchPlan::X86_64(planner.finish(probes)),
        }
    }
}

/// Where jumps go in one object, and what they displace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PatchPlan {
    /// Nothing is patched.
    #[default]
    Empty,
    /// For an arm64 file.
    Arm64(callscope_arm64::PatchPlan),
    /// For an x86-64 file.
    X86_64(callscope_x86::PatchPlan),
}

impl PatchPlan {
    /// The most bytes that the thunks take, without their probes.
    pub fn code_size_bound(&self) -> usize {
        match self {
            PatchPlan::Empty => 0,
            PatchPlan::Arm64(plan) => plan.code_size_bound(),
            PatchPlan::X86_64(plan) => plan.code_size_bound(),
        }
    }

    /// The plan for only those points that are `kept`, unless that needs planning afresh.
    pub(crate) fn reduced(&self, kept: &[bool]) -> Option<PatchPlan> {
        match self {
            PatchPlan::Empty | PatchPlan::Arm64(_) => None,
            PatchPlan::X86_64(plan) => Some(PatchPlan::X86_64(plan.reduced(kept))),
        }
    }

    /// Lays the thunks out at `base`, which must be within a jump's reach of the object. `probe`
    /// appends code that changes nothing that the program can see, and falls through.
    pub fn emit(
        &self,
        bias: Bias,
        base: u64,
        probe: &mut dyn FnMut(ProbeSlot, &mut Vec<u8>),
    ) -> Emitted {
        match self {
            PatchPlan::Empty => Emitted::default(),
            PatchPlan::Arm64(plan) => plan.emit(bias, base, probe),
            PatchPlan::X86_64(plan) => plan.emit(bias, base, probe),
        }
    }
}
