//! The points that one object is to have, decided before any has an id.

use std::sync::Arc;

use callscope_code::module::Probe;
use callscope_model::{FileAddress, Function, Ids, Refusal, Role};
use rayon::prelude::*;

use crate::analysis::Analysis;
use crate::claim::{Claim, Draft};
use crate::reach::Reach;
use crate::registry::{Registry, SiteParts};
use crate::{Mode, ObjectSites, PatchPlan, Point};

#[derive(Clone, Copy)]
struct Proposed<'a> {
    address: FileAddress,
    draft: &'a Draft,
    /// An index into [`Proposal::functions`].
    function: Option<usize>,
    covers_hidden_exit: bool,
}

impl Proposed<'_> {
    fn is_hidden_exit(&self) -> bool {
        self.draft.role == Role::Return && self.function.is_none()
    }
}

pub(crate) struct Proposal<'a> {
    reach: Reach<'a>,
    functions: Vec<&'a Function>,
    /// In the order in which they fire.
    points: Vec<Proposed<'a>>,
    refusals: Vec<Refusal>,
}

impl<'a> Proposal<'a> {
    pub fn new(analysis: &'a Analysis, mode: Mode, claims: &'a [Claim<'a>]) -> Proposal<'a> {
        let reach = Reach::new(analysis, mode, claims);
        let verdicts: Vec<_> = claims.par_iter().map(|claim| reach.judge(claim)).collect();
        let mut functions = Vec::new();
        let mut granted = Vec::new();
        let mut refusals = Vec::new();
        for (claim, verdict) in claims.iter().zip(verdicts) {
            match verdict {
                Ok(grant) => {
                    refusals.extend(grant.warnings);
                    let own = if grant.points.is_empty() { None } else { claim.function };
                    let function = own.map(|_| functions.len());
                    functions.extend(own);
                    granted.extend(grant.points.into_iter().map(|point| Proposed {
                        address: point.address,
                        draft: point.draft,
                        function,
                        covers_hidden_exit: false,
                    }));
                }
                Err(refusal) => refusals.push(refusal),
            }
        }
        // Stable, so that hidden exits stay behind the returns of probed functions.
        granted.sort_by_key(|point| (point.address, point.draft.rank()));

        let mut proposal = Proposal { reach, functions, points: Vec::new(), refusals };
        granted.into_iter().for_each(|point| proposal.add(point));
        proposal
    }

    /// Adds word of what no claim could be made for.
    pub fn refuse(&mut self, refusals: &[Refusal]) {
        self.refusals.extend_from_slice(refusals);
    }

    /// Adds a point, unless one at the same address does its work.
    fn add(&mut self, new: Proposed<'a>) {
        let function = |point: &Proposed| point.function.map(|index| self.functions[index]);
        let covers = |old: &Proposed| {
            new.is_hidden_exit() && old.draft.role == Role::Return && old.draft.side.is_none()
                || old.draft.has_site_of(new.draft) && function(old) == function(&new)
        };
        let mut is_covered = false;
        for old in self.points.iter_mut().rev().take_while(|old| old.address == new.address) {
            if covers(old) {
                is_covered = true;
                old.covers_hidden_exit |= new.is_hidden_exit() && !old.is_hidden_exit();
            }
        }
        if !is_covered {
            self.points.push(new);
        }
    }

    pub fn plan(&self) -> PatchPlan {
        let probe = |it: &Proposed| Probe { address: it.address, is_entry: it.draft.is_entry() };
        self.reach.plan(&Vec::from_iter(self.points.iter().map(probe)))
    }

    /// Gives the points their sites, and reports the refusals. The plan is left empty.
    pub fn register(&self, file: usize, registry: &mut Registry, ids: &mut Ids) -> ObjectSites {
        self.refusals.iter().for_each(|refusal| registry.refuse(refusal.clone()));
        registry.reserve(self.functions.len(), self.points.len());
        let register = |function: &&Function| registry.function(Arc::new((*function).clone()), ids);
        let functions: Vec<_> = self.functions.iter().map(register).collect();
        let mut site_of = |it: &Proposed| {
            let Draft { ref role, trigger, ref capture, layout, .. } = *it.draft;
            let function = it.function.map(|index| functions[index].0);
            let parts = SiteParts { role: role.clone(), function, trigger, capture, layout };
            registry.site(file, parts, ids)
        };
        let point = |it: &Proposed| Point {
            address: it.address,
            site: site_of(it),
            at_boundary: it.draft.at_boundary,
            as_callee: it.draft.as_callee,
            only_if_awaited: it.is_hidden_exit(),
            covers_hidden_exit: it.covers_hidden_exit,
            case: it.draft.case,
            semaphore: it.draft.semaphore,
        };
        let points = self.points.iter().map(point).collect();
        let refusals = self.refusals.clone();
        ObjectSites { points, plan: PatchPlan::default(), functions, refusals }
    }
}
