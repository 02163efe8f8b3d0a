//! Decides which drafts an engine can reach, and says what is lost with the others.

use std::collections::BTreeSet;

use callscope_code::module::{Obstacle, Probe, Tactic, Want};
use callscope_model::{FileAddress, Reason, Refusal, Role};

use crate::Mode;
use crate::analysis::Analysis;
use crate::claim::{Claim, Denial, Draft, Side};
use crate::machine::{PatchPlan, Planner};

/// A draft that can be had.
pub(crate) struct Granted<'a> {
    pub draft: &'a Draft,
    /// A uprobe may stand a little after the instruction that was asked for.
    pub address: FileAddress,
    /// `None` for a uprobe.
    pub tactic: Option<Tactic>,
}

/// What became of a claim that was not refused.
#[derive(Default)]
pub(crate) struct Grant<'a> {
    pub points: Vec<Granted<'a>>,
    pub warnings: Vec<Refusal>,
}

pub(crate) struct Reach<'a> {
    analysis: &'a Analysis,
    /// `None` for uprobes, which need no room.
    planner: Option<Planner<'a>>,
}

impl<'a> Reach<'a> {
    pub fn new(analysis: &'a Analysis, mode: Mode, claims: &[Claim]) -> Reach<'a> {
        let drafts = claims.iter().flat_map(|claim| claim.drafts.iter().flatten());
        let mut wants: Vec<Want> = Vec::new();
        let mut system_calls = BTreeSet::new();
        for draft in drafts {
            if draft.side != Some(Side::Before) {
                wants.push(draft.want.clone());
            } else if system_calls.insert(draft.want.address) {
                let ways = analysis.module().ways_to_system_call(draft.want.address);
                wants.extend(ways.into_iter().map(|address| Want { address, loops: Vec::new() }));
            }
        }
        if mode != Mode::Patch || wants.is_empty() && system_calls.is_empty() {
            return Reach { analysis, planner: None };
        }
        let planner = analysis.machine().plan(&wants, &Vec::from_iter(system_calls));
        Reach { analysis, planner: Some(planner) }
    }

    pub fn judge<'c>(&self, claim: &'c Claim) -> Result<Grant<'c>, Refusal> {
        let drafts = claim.drafts.as_ref().map_err(|denial| self.refusal(claim, *denial))?;
        let mut grant = Grant::default();
        for draft in drafts {
            match self.grant(draft) {
                Ok(granted) => {
                    if draft.role == Role::Entry && granted.tactic == Some(Tactic::DirectCallsOnly)
                    {
                        let message = "it is too small to patch, so only its direct calls are seen";
                        let remedy = self.remedy(Obstacle::NoRoom);
                        grant.warnings.push(self.say(
                            claim,
                            Reason::CallsMayBeMissed,
                            message,
                            remedy,
                        ));
                    }
                    grant.points.push(granted);
                }
                Err(obstacle) => self.go_without(claim, draft, obstacle, &mut grant.warnings)?,
            }
        }
        grant.warnings.dedup_by_key(|warning| warning.reason);
        Ok(grant)
    }

    /// `probes` are all the points that were kept, in order.
    pub fn plan(&self, probes: &[Probe]) -> PatchPlan {
        self.planner.as_ref().map(|planner| planner.finish(probes)).unwrap_or_default()
    }

    fn grant<'c>(&self, draft: &'c Draft) -> Result<Granted<'c>, Obstacle> {
        let (address, tactic) = match &self.planner {
            Some(planner) => (draft.want.address, Some(planner.outcome(&draft.want)?)),
            None => (self.analysis.module().uprobe_address(draft.want.address)?, None),
        };
        Ok(Granted { draft, address, tactic })
    }

    /// Warns of a draft that cannot be had, or fails if the claim is worthless without it.
    fn go_without(
        &self,
        claim: &Claim,
        draft: &Draft,
        obstacle: Obstacle,
        warnings: &mut Vec<Refusal>,
    ) -> Result<(), Refusal> {
        let address = draft.want.address;
        if let Some(side) = draft.side
            && claim.function.is_some()
        {
            warnings.push(self.unseen_syscall(claim, draft, side));
            return Ok(());
        }
        let (reason, loss) = match draft.role {
            Role::Entry | Role::Hit { .. } => {
                return Err(self.refusal(claim, Denial::Obstacle(obstacle, address)));
            }
            Role::Loader => (Reason::CallsMayBeMissed, "libraries are not seen as they load"),
            _ if claim.function.is_none() => return Ok(()),
            Role::LibraryCall | Role::LibraryEntry => {
                (Reason::CallsMayBeMissed, "some calls are not seen")
            }
            _ => (Reason::ExitNotObserved, "one exit is not seen"),
        };
        let message = format!("{loss}: {}", describe(obstacle, address));
        warnings.push(self.say(claim, reason, &message, self.remedy(obstacle)));
        Ok(())
    }

    /// The cases of one instruction all give the same warning, so that it is reported once.
    fn unseen_syscall(&self, claim: &Claim, draft: &Draft, side: Side) -> Refusal {
        let (reason, what) = match side {
            Side::Before => (Reason::CallsMayBeMissed, "calls"),
            Side::After => (Reason::ExitNotObserved, "results"),
        };
        let object = self.analysis.elf.name();
        let address = draft.want.address;
        let message = format!("its {what} at {address:#x} in {object} are not seen: no jump fits");
        let mut refusal =
            self.say(claim, reason, &message, "trace it as root, without --engine patch");
        if draft.case.is_some() {
            refusal.function = "syscall:*".to_owned();
        }
        refusal
    }

    fn refusal(&self, claim: &Claim, denial: Denial) -> Refusal {
        let Denial::Obstacle(obstacle, address) = denial else {
            let message = "it is not entered by a call, so it has no frame to follow";
            return self.say(
                claim,
                Reason::UnsafeToProbe,
                message,
                "probe the code that it leads to",
            );
        };
        let reason = match obstacle {
            Obstacle::NotAnInstruction => Reason::NotInstructionBoundary,
            Obstacle::Undecodable
            | Obstacle::Immovable
            | Obstacle::Restartable
            | Obstacle::Exclusive
            | Obstacle::Sealed => Reason::UnsafeToProbe,
            Obstacle::NoRoom => Reason::NoRoom,
            Obstacle::NoUprobe => Reason::Unsupported,
        };
        self.say(claim, reason, &describe(obstacle, address), self.remedy(obstacle))
    }

    fn remedy(&self, obstacle: Obstacle) -> &'static str {
        match obstacle {
            Obstacle::NotAnInstruction => "give an address at which an instruction starts",
            Obstacle::Undecodable => "probe its callers instead",
            Obstacle::Immovable => "probe another instruction, or use --engine uprobe",
            Obstacle::Restartable | Obstacle::Exclusive => {
                "probe an instruction before or after the sequence"
            }
            Obstacle::Sealed => "probe its callers instead",
            Obstacle::NoRoom => "use --engine uprobe, or build with -falign-functions=16",
            Obstacle::NoUprobe => "use --engine patch",
        }
    }

    fn say(&self, claim: &Claim, reason: Reason, message: &str, remedy: &str) -> Refusal {
        let (function, object) = match claim.function {
            Some(function) => (&*function.name, &function.object),
            None => ("dlopen", self.analysis.elf.name()),
        };
        Refusal {
            function: function.to_owned(),
            object: object.to_string(),
            reason,
            message: message.to_owned(),
            remedy: remedy.to_owned(),
        }
    }
}

fn describe(obstacle: Obstacle, address: FileAddress) -> String {
    match obstacle {
        Obstacle::NotAnInstruction => format!("no instruction starts at {address:#x}"),
        Obstacle::Undecodable => format!(
            "the function at {address:#x} holds unknown instructions, or data among its code"
        ),
        Obstacle::Immovable => format!("the instruction at {address:#x} cannot be moved"),
        Obstacle::Restartable => {
            format!("the instruction at {address:#x} is part of a restartable sequence (rseq)")
        }
        Obstacle::Exclusive => {
            format!("the instruction at {address:#x} is part of an exclusive load and store")
        }
        Obstacle::Sealed => {
            format!("the program hashes or copies its code at {address:#x}, which must not change")
        }
        Obstacle::NoRoom => format!("there is no room for a jump at {address:#x}"),
        Obstacle::NoUprobe => format!("a uprobe cannot run the instruction at {address:#x}"),
    }
}
