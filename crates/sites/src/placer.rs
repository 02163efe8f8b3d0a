//! Places the sites of a whole process, doing again only what has changed.

use std::collections::VecDeque;
use std::sync::Arc;

use callscope_elf::Elf;
use callscope_model::{Function, FunctionId, Ids, Place, Refusal, Role, Target};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::analysis::Analysis;
use crate::awaited::{self, Returns};
use crate::calls::Claimant;
use crate::claim::Claim;
use crate::guards::{self, Needs};
use crate::imports::{self, Duty};
use crate::process::Process;
use crate::proposal::Proposal;
use crate::registry::{Captures, Registry};
use crate::{Loaded, Mode, ObjectSites, Placement, SavedSites, hooks, syscalls};

/// How many placements of one file are kept. Processes that share a library differ in what they
/// need of it.
const REMEMBERED: usize = 8;

/// Everything that decides the sites of one object.
#[derive(PartialEq, Eq)]
struct Demand {
    only_counts: bool,
    follows_calls: bool,
    guards: Needs,
    awaited: Returns,
    duties: Vec<Duty>,
    targets: Arc<[Target]>,
}

struct File {
    analysis: Arc<Analysis>,
    /// Newest first. Those that an earlier trace saved have no demand.
    placed: VecDeque<(Option<Demand>, Arc<ObjectSites>)>,
    /// Newest first.
    reduced: VecDeque<Reduced>,
}

/// A placement, less some of its functions.
struct Reduced {
    whole: Arc<ObjectSites>,
    gone: FxHashSet<FunctionId>,
    rest: Arc<ObjectSites>,
}

/// One for each trace. It keeps its analysis of each file, for all the processes that load it.
pub struct Placer {
    mode: Mode,
    only_counts: bool,
    /// By a number that is never used again.
    files: FxHashMap<usize, File>,
    /// Each file's number, by the address of its `Elf`.
    numbers: FxHashMap<usize, usize>,
    next_number: usize,
    registry: Registry,
}

impl Placer {
    /// One that has placed nothing yet.
    pub fn new(mode: Mode) -> Placer {
        Placer {
            mode,
            only_counts: false,
            files: FxHashMap::default(),
            numbers: FxHashMap::default(),
            next_number: 0,
            registry: Registry::default(),
        }
    }

    /// Makes it place only the sites by which calls are counted, and none that says how they end.
    #[must_use]
    pub fn counting(self, only_counts: bool) -> Placer {
        Placer { only_counts, ..self }
    }

    /// Begins the analysis that a new file is sure to need, on another thread.
    pub fn foresee(&mut self, elf: &Arc<Elf>, is_all_probed: bool) {
        let known = self.next_number;
        let file = self.file_of(elf);
        if file < known {
            return;
        }
        let analysis = self.files[&file].analysis.clone();
        rayon::spawn(move || {
            if is_all_probed {
                analysis.prepare_all();
            } else if guards::is_always_guarded(&analysis) {
                analysis.module().prepare();
            }
        });
    }

    /// Frees what it holds on another thread, which takes long enough to delay the end of a trace.
    pub fn discard(self) {
        rayon::spawn(move || drop(self));
    }

    /// Places all the objects of a process. Call it again when they or their targets change.
    pub fn place(&mut self, process: &[Loaded], ids: &mut Ids) -> Placement {
        let files: Vec<usize> = process.iter().map(|loaded| self.file_of(&loaded.elf)).collect();
        let demands = self.demands(process, &files);
        let recall = |(file, demand): (&usize, _)| self.files[file].recall(demand);
        let known: Vec<_> = files.iter().zip(&demands).map(recall).collect();
        let new = (0..files.len()).filter(|object| known[*object].is_none());
        let new: Vec<_> = new.map(|object| (files[object], &demands[object])).collect();
        let mut built = self.build(&new, ids).into_iter();
        let mut objects = Vec::new();
        for ((file, demand), known) in files.into_iter().zip(demands).zip(known) {
            objects.extend(known.or_else(|| {
                Some(self.files.get_mut(&file)?.remember(Some(demand), built.next()?))
            }));
        }
        self.placement_of(objects)
    }

    /// Takes up the sites that an earlier trace found for this very file.
    pub fn restore(
        &mut self,
        elf: &Arc<Elf>,
        saved: SavedSites<'_>,
        ids: &mut Ids,
    ) -> Arc<ObjectSites> {
        let file = self.file_of(elf);
        let sites = saved.register(file, &mut self.registry, ids);
        self.files.get_mut(&file).expect("it was just looked up").remember(None, sites)
    }

    /// The placement of a process whose objects have been placed or restored before.
    pub fn placement_of(&mut self, objects: Vec<Arc<ObjectSites>>) -> Placement {
        Placement { objects, ..self.registry.take_news() }
    }

    /// Takes some functions out of the placement of these files, much sooner than it could be made
    /// afresh. It does nothing unless [`crate::can_reduce`] says so.
    pub fn reduce<'a>(
        &mut self,
        placement: &mut Placement,
        files: impl Iterator<Item = &'a Arc<Elf>>,
        goes: impl Fn(&Function) -> bool,
        ids: &mut Ids,
    ) {
        for (elf, sites) in files.zip(&mut placement.objects) {
            let gone = sites.functions.iter().filter(|(_, function)| goes(function));
            let gone: FxHashSet<FunctionId> = gone.map(|(id, _)| *id).collect();
            if gone.is_empty() {
                continue;
            }
            let file = self.file_of(elf);
            let known = &mut self.files.get_mut(&file).expect("it was just looked up").reduced;
            // An object is patched again only if its sites are not the very same.
            known.retain(|it| !Arc::ptr_eq(&it.whole, sites) || it.gone == gone);
            if let Some(known) = known.iter().find(|it| Arc::ptr_eq(&it.whole, sites)) {
                *sites = known.rest.clone();
            } else if let Some(rest) = sites.without(&gone, file, &mut self.registry, ids) {
                let whole = std::mem::replace(sites, Arc::new(rest));
                known.push_front(Reduced { whole, gone, rest: sites.clone() });
                known.truncate(REMEMBERED);
            }
        }
        placement.sites.extend(self.registry.take_news().sites);
    }

    /// How many source functions have ever been probed.
    pub fn probed(&self) -> u64 {
        self.registry.source_functions() as u64
    }

    /// Lets go of a file that no process has any more.
    pub fn forget(&mut self, elf: &Arc<Elf>) {
        if let Some(number) = self.numbers.remove(&Arc::as_ptr(elf).addr()) {
            self.files.remove(&number);
        }
    }

    fn file_of(&mut self, elf: &Arc<Elf>) -> usize {
        *self.numbers.entry(Arc::as_ptr(elf).addr()).or_insert_with(|| {
            let analysis = Arc::new(Analysis::new(elf));
            let file = File { analysis, placed: VecDeque::new(), reduced: VecDeque::new() };
            self.files.insert(self.next_number, file);
            self.next_number += 1;
            self.next_number - 1
        })
    }

    fn demands(&self, loaded: &[Loaded], files: &[usize]) -> Vec<Demand> {
        let objects = files.iter().zip(loaded);
        let process = Process::new(
            objects.map(|(file, it)| (&*self.files[file].analysis, &*it.targets)).collect(),
        );
        process.objects.iter().for_each(|(analysis, targets)| analysis.prepare(targets));

        let places = || loaded.iter().flat_map(|it| &*it.targets).map(|target| &target.place);
        let guards = Needs::of(loaded.iter().map(|it| &*it.elf), places().next().is_some());
        let follows_calls = places()
            .any(|it| matches!(it, Place::Call(_) | Place::Import { .. } | Place::Syscall { .. }));
        let library_calls = imports::library_calls(&process);
        let returns = if self.only_counts {
            vec![Returns::new(); loaded.len()]
        } else {
            awaited::returns(&process, self.mode, &library_calls)
        };
        let duties = imports::duties(&process, library_calls);
        let demand = |((loaded, awaited), duties): ((&Loaded, _), _)| Demand {
            only_counts: self.only_counts,
            follows_calls,
            guards,
            awaited,
            duties,
            targets: loaded.targets.clone(),
        };
        loaded.iter().zip(returns).zip(duties).map(demand).collect()
    }

    /// The sites of some objects, each given by its file and what is demanded of it.
    fn build(&mut self, objects: &[(usize, &Demand)], ids: &mut Ids) -> Vec<ObjectSites> {
        let mode = self.mode;
        let registry = &mut self.registry;
        let analysis = |file: usize| &*self.files[&file].analysis;
        let claims: Vec<_> = objects
            .par_iter()
            .map(|(file, demand)| claims(analysis(*file), mode, demand, registry.captures()))
            .collect();
        let proposals: Vec<_> = (objects.par_iter().zip(&claims))
            .map(|((file, _), (claims, refusals))| {
                let mut proposal = Proposal::new(analysis(*file), mode, claims);
                proposal.refuse(refusals);
                proposal
            })
            .collect();
        // Ids are given on one thread, so that they are the same in every run.
        let register = || {
            let each = objects.iter().zip(&proposals);
            Vec::from_iter(each.map(|((file, _), it)| it.register(*file, registry, ids)))
        };
        let plan = || proposals.par_iter().map(Proposal::plan).collect::<Vec<_>>();
        let (objects, plans) = rayon::join(register, plan);
        objects.into_iter().zip(plans).map(|(sites, plan)| ObjectSites { plan, ..sites }).collect()
    }
}

impl File {
    fn recall(&self, demand: &Demand) -> Option<Arc<ObjectSites>> {
        let found = self.placed.iter().find(|(known, _)| known.as_ref() == Some(demand));
        found.map(|(_, sites)| sites.clone())
    }

    /// Gives an earlier placement if that is equal, so that the object is not patched again.
    fn remember(&mut self, demand: Option<Demand>, sites: ObjectSites) -> Arc<ObjectSites> {
        let same = self.placed.iter().map(|(_, known)| known).find(|known| ***known == sites);
        let sites = same.cloned().unwrap_or_else(|| Arc::new(sites));
        self.placed.push_front((demand, sites.clone()));
        self.placed.truncate(REMEMBERED);
        sites
    }
}

fn claims<'a>(
    analysis: &'a Analysis,
    mode: Mode,
    demand: &'a Demand,
    captures: &Captures,
) -> (Vec<Claim<'a>>, Vec<Refusal>) {
    let claimant = Claimant::new(analysis, mode, &demand.targets, &demand.awaited);
    let share = |claim: &mut Claim| {
        for draft in claim.drafts.iter_mut().flatten() {
            draft.capture = captures.share(&draft.capture);
        }
    };
    // These are the many, so their captures are shared as soon as they are made.
    let claim_of = |target| {
        let mut claim = claimant.claim(target)?;
        share(&mut claim);
        Some(claim)
    };
    let mut claims: Vec<Claim> = demand.targets.par_iter().filter_map(claim_of).collect();
    let of_targets = claims.len();
    claims.extend(demand.duties.iter().map(|duty| duty.claim(analysis)));
    claims.push(claimant.hidden_exits());
    if demand.only_counts {
        for drafts in claims.iter_mut().filter_map(|claim| claim.drafts.as_mut().ok()) {
            drafts.retain(|draft| !matches!(draft.role, Role::Return | Role::Tail | Role::Landing));
        }
    }
    claims.push(Claim::hidden(hooks::loader(analysis)));
    if demand.follows_calls && !demand.only_counts {
        claims.push(Claim::hidden(hooks::landings(analysis)));
    }
    if mode == Mode::Patch {
        claims.push(Claim::hidden(guards::guards(analysis, demand.guards)));
    }
    let (of_syscalls, refusals) = syscalls::claims(analysis, &demand.targets);
    claims.extend(of_syscalls);
    claims[of_targets..].iter_mut().for_each(share);
    (claims, refusals)
}
