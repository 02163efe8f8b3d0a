//! Says how targets would be placed, without a process.

use std::fmt;
use std::sync::Arc;

use callscope_code::module::Tactic;
use callscope_elf::Elf;
use callscope_model::{FileAddress, Refusal, Role, Target};

use crate::Mode;
use crate::analysis::Analysis;
use crate::awaited::Returns;
use crate::calls::Claimant;
use crate::claim::Claim;
use crate::reach::{Granted, Reach};

/// Whether and how one target can be probed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assessment {
    /// Why it cannot be, if it cannot.
    pub refusal: Option<Refusal>,
    /// What would be missed.
    pub warnings: Vec<Refusal>,
    /// Empty for a library call, whose sites depend on the process.
    pub steps: Vec<Step>,
}

/// One instruction that would be probed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// What it stands for.
    pub role: Role,
    /// A file address.
    pub address: FileAddress,
    /// `None` for a uprobe.
    pub tactic: Option<Tactic>,
}

impl fmt::Display for Step {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let what = match self.role {
            Role::Entry => "entry",
            Role::Return => "return",
            Role::Tail => "tail call",
            Role::Loop => "jump within the call",
            _ => "point",
        };
        write!(formatter, "{what} at {:#x}: ", self.address)?;
        match self.tactic {
            Some(tactic) => tactic.fmt(formatter),
            None => formatter.write_str("a uprobe"),
        }
    }
}

/// One assessment for each target, supposing that they are all placed together.
pub fn assess(elf: &Arc<Elf>, targets: &[Target], mode: Mode) -> Vec<Assessment> {
    let analysis = Analysis::new(elf);
    let awaited = Returns::new();
    analysis.prepare(targets);
    let claimant = Claimant::new(&analysis, mode, targets, &awaited);
    let claim = |target| claimant.claim(target).unwrap_or_else(|| Claim::hidden(Vec::new()));
    let claims: Vec<Claim> = targets.iter().map(claim).collect();
    let reach = Reach::new(&analysis, mode, &claims);
    let step =
        |Granted { draft, address, tactic }| Step { role: draft.role.clone(), address, tactic };
    let assess = |claim| match reach.judge(claim) {
        Ok(grant) => {
            let steps = grant.points.into_iter().map(step).collect();
            Assessment { refusal: None, warnings: grant.warnings, steps }
        }
        Err(refusal) => Assessment { refusal: Some(refusal), ..Assessment::default() },
    };
    claims.iter().map(assess).collect()
}
