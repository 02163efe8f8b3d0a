//! Places the sites of a whole process, doing again only what has changed.

use std::collections::VecDeque;
use std::sync::Arc;

use callscope_model::{Ids, Place, Role, Target};
use callscope_x86::Probe;

use crate::analysis::Analysis;
use crate::awaited::{self, Returns};
use crate::calls::Claimant;
use crate::claim::Claim;
use crate::imports::{self, Duty};
use crate::process::Process;
use crate::reach::{Granted, Reach};
use crate::registry::Registry;
use crate::{Loaded, Mode, ObjectSites, Placement, Point, hooks};

/// How many placements of one file are kept. Processes that share a library differ in what they
/// need of it.
const REMEMBERED: usize = 8;

/// Everything that decides the sites of one object.
#[derive(PartialEq, Eq)]
struct Demand {
    follows_calls: bool,
    has_targets: bool,
    awaited: Returns,
    duties: Vec<Duty>,
    targets: Arc<[Target]>,
}

struct File {
    analysis: Analysis,
    /// Newest first.
    placed: VecDeque<(Demand, Arc<ObjectSites>)>,
}

/// One for each trace. It keeps its analysis of each file, for all the processes that load it.
pub struct Placer {
    mode: Mode,
    files: Vec<File>,
    registry: Registry,
}

impl Placer {
    pub fn new(mode: Mode) -> Placer {
        Placer { mode, files: Vec::new(), registry: Registry::default() }
    }

    /// Places all the objects of a process. Call it again when they or their targets change.
    pub fn place(&mut self, process: &[Loaded], ids: &mut Ids) -> Placement {
        let files: Vec<usize> = process.iter().map(|loaded| self.file_of(loaded)).collect();
        let demands = self.demands(process, &files);
        let place = |(file, demand)| self.place_object(file, demand, ids);
        let objects = files.into_iter().zip(demands).map(place).collect();
        Placement { objects, ..self.registry.take_news() }
    }

    /// How many source functions have ever been probed.
    pub fn probed(&self) -> u64 {
        self.registry.source_functions() as u64
    }

    fn file_of(&mut self, loaded: &Loaded) -> usize {
        let known = self.files.iter().position(|file| Arc::ptr_eq(&file.analysis.elf, &loaded.elf));
        known.unwrap_or_else(|| {
            self.files.push(File { analysis: Analysis::new(&loaded.elf), placed: VecDeque::new() });
            self.files.len() - 1
        })
    }

    fn demands(&self, loaded: &[Loaded], files: &[usize]) -> Vec<Demand> {
        let objects = files.iter().zip(loaded);
        let process = Process::new(
            objects.map(|(file, it)| (&self.files[*file].analysis, &*it.targets)).collect(),
        );
        process.objects.iter().for_each(|(analysis, targets)| analysis.prepare(targets));

        let places = || loaded.iter().flat_map(|it| &*it.targets).map(|target| &target.place);
        let has_targets = places().next().is_some();
        let follows_calls = places().any(|it| matches!(it, Place::Call(_) | Place::Import { .. }));
        let library_calls = imports::library_calls(&process);
        let returns = awaited::returns(&process, self.mode, &library_calls);
        let duties = imports::duties(&process, library_calls);
        let demand = |((loaded, awaited), duties): ((&Loaded, _), _)| Demand {
            follows_calls,
            has_targets,
            awaited,
            duties,
            targets: loaded.targets.clone(),
        };
        loaded.iter().zip(returns).zip(duties).map(demand).collect()
    }

    fn place_object(&mut self, file: usize, demand: Demand, ids: &mut Ids) -> Arc<ObjectSites> {
        let placed = &self.files[file].placed;
        if let Some((_, sites)) = placed.iter().find(|(known, _)| *known == demand) {
            return sites.clone();
        }
        let sites = self.build(file, &demand, ids);
        let placed = &mut self.files[file].placed;
        let same = placed.iter().map(|(_, known)| known).find(|known| ***known == sites).cloned();
        let sites = same.unwrap_or_else(|| Arc::new(sites));
        placed.push_front((demand, sites.clone()));
        placed.truncate(REMEMBERED);
        sites
    }

    fn build(&mut self, file: usize, demand: &Demand, ids: &mut Ids) -> ObjectSites {
        let analysis = &self.files[file].analysis;
        let claims = claims(analysis, self.mode, demand);
        let reach = Reach::new(analysis, self.mode, &claims);

        let mut granted = Vec::new();
        for claim in &claims {
            match reach.judge(claim) {
                Ok(grant) => {
                    grant.warnings.into_iter().for_each(|warning| self.registry.refuse(warning));
                    let function = claim.function.filter(|_| !grant.points.is_empty());
                    let function = function.map(|function| self.registry.function(function, ids));
                    granted.extend(grant.points.into_iter().map(|point| (point, function)));
                }
                Err(refusal) => self.registry.refuse(refusal),
            }
        }
        // Stable, so that hidden exits stay behind the returns of probed functions.
        granted.sort_by_key(|(point, _)| (point.address, point.draft.rank()));

        let (mut points, mut probes): (Vec<Point>, Vec<Probe>) = Default::default();
        for (Granted { draft, address, .. }, function) in granted {
            let here = || points.iter().rev().take_while(|point| point.address == address);
            let only_if_awaited = draft.role == Role::Return && function.is_none();
            if only_if_awaited && here().any(|point| point.site.role == Role::Return) {
                continue;
            }
            let site = self.registry.site(file, function, draft, ids);
            if here().all(|point| point.site.id != site.id) {
                let (at_boundary, as_callee) = (draft.at_boundary, draft.as_callee);
                points.push(Point { address, site, at_boundary, as_callee, only_if_awaited });
                probes.push(Probe { address, is_entry: draft.is_entry() });
            }
        }
        ObjectSites { points, plan: reach.plan(&probes) }
    }
}

fn claims<'a>(analysis: &'a Analysis, mode: Mode, demand: &'a Demand) -> Vec<Claim<'a>> {
    let claimant = Claimant::new(analysis, mode, &demand.targets, &demand.awaited);
    let mut claims: Vec<Claim> =
        demand.targets.iter().filter_map(|it| claimant.claim(it)).collect();
    claims.extend(demand.duties.iter().map(|duty| duty.claim(analysis)));
    claims.push(claimant.hidden_exits());
    claims.push(Claim::hidden(hooks::loader(analysis)));
    if demand.follows_calls {
        claims.push(Claim::hidden(hooks::landings(analysis)));
    }
    if demand.has_targets && mode == Mode::Patch {
        claims.push(Claim::hidden(hooks::guards(analysis)));
    }
    claims
}
