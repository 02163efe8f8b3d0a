//! Collects the places that several specs select in one object, and makes their targets.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use callscope_elf::Marker;
use callscope_model::{FileAddress, Reason, Refusal, Target};
use callscope_values::{Options, Standing};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::exclude::Excludes;
use super::object::Object;
use super::places::Places;
use super::selector::{Callee, Selector};
use super::targets::{Builder, Placed};
use super::{markers, merged};
use crate::Spec;
use crate::capture::{self, CaptureError, MAX_PROBES_OF_A_PLACE};
use crate::source::Spot;

/// The compiler calls this for each use of a thread-local variable. No source line does.
const HIDDEN_IMPORTS: [&str; 1] = ["__tls_get_addr"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Probe,
    Trigger,
}

/// What a target was made from.
#[derive(Clone)]
pub(super) enum Origin {
    Call(Callee),
    Spot(Spot),
    Marker(Marker),
    /// A library call, or a place that only the tree builder needs.
    Other,
}

#[derive(Default)]
pub(super) struct Gathered {
    pub placed: Vec<(Target, Origin)>,
    pub refusals: Vec<Refusal>,
}

/// For the wish with this index, one target was made or one place refused.
pub(super) type Outcome = (usize, Result<(), Refusal>);

/// A spec that wants a function's calls. The default set has no index.
#[derive(Clone, Copy)]
struct Claim<'a> {
    wish: Option<usize>,
    spec: &'a Spec,
    role: Role,
}

pub(super) struct Gatherer<'a> {
    object: &'a Object,
    options: Options,
    excludes: &'a Excludes,
    /// Made only once something matches, as it needs the debug info.
    builder: OnceCell<Builder<'a>>,
    calls: BTreeMap<FileAddress, (Callee, Vec<Claim<'a>>)>,
    gathered: Gathered,
    /// For each address, the wish and the index of its hits: two specs that ask for the very same
    /// hit get it once.
    hits: FxHashMap<FileAddress, Vec<(Option<usize>, usize)>>,
    outcomes: Vec<Outcome>,
    /// The entries of the merged functions that have been warned of.
    merged: BTreeSet<FileAddress>,
}

impl<'a> Gatherer<'a> {
    pub fn new(object: &'a Object, options: Options, excludes: &'a Excludes) -> Gatherer<'a> {
        Gatherer {
            object,
            options,
            excludes,
            builder: OnceCell::new(),
            calls: BTreeMap::new(),
            gathered: Gathered::default(),
            hits: FxHashMap::default(),
            outcomes: Vec::new(),
            merged: BTreeSet::new(),
        }
    }

    fn builder(&self) -> &Builder<'a> {
        self.builder.get_or_init(|| Builder::new(self.object, self.options))
    }

    fn report(&mut self, wish: Option<usize>, outcome: Result<(), Refusal>) {
        self.outcomes.extend(wish.map(|wish| (wish, outcome)));
    }

    pub fn add(
        &mut self,
        wish: Option<usize>,
        selector: &'a Selector,
        role: Role,
        places: Result<Places, Refusal>,
    ) {
        let claim = Claim { wish, spec: &selector.spec, role };
        if let Err(refusal) = places.and_then(|places| self.add_places(claim, places)) {
            self.report(wish, Err(refusal));
        }
    }

    pub fn add_markers(&mut self, wish: usize, spec: &'a Spec, role: Role) {
        let object = self.object;
        let mut found = object.elf.markers();
        found.retain(|it| markers::selects(spec, object, it));
        let excludes = &self.excludes.0;
        found.retain(|it| !excludes.iter().any(|other| markers::selects(&other.spec, object, it)));
        if found.is_empty() {
            return;
        }
        if role == Role::Trigger {
            return self.report(Some(wish), Err(super::not_a_function(spec, "a trigger")));
        }
        let hit = |marker| markers::hit(self.builder(), marker, &self.options);
        let hits: Vec<Placed<'a>> = found.iter().map(hit).collect();
        if let Err(refusal) = self.check_captures(spec, &[], &hits) {
            return self.report(Some(wish), Err(refusal));
        }
        let claim = Claim { wish: Some(wish), spec, role };
        for (hit, marker) in hits.into_iter().zip(found) {
            let outcome = self.add_hit(claim, hit, marker.address, Origin::Marker(marker));
            self.report(claim.wish, outcome);
        }
    }

    pub fn add_default_set(
        &mut self,
        everything: &'a Selector,
        libcalls: bool,
        hides_python: bool,
    ) {
        let object = self.object;
        let dwarf = object.dwarf();
        // This thread is none of the workers, and would only wait for them.
        rayon::in_place_scope(|scope| {
            scope.spawn(|_| {
                let calls = everything.callees(object);
                self.add(None, everything, Role::Probe, Ok(Places { calls, ..Places::default() }));
            });
            dwarf.inspect(|dwarf| dwarf.prepare_largest_unit());
        });
        if !libcalls {
            return;
        }
        let imports = self.object.elf.imports().iter().filter(|it| it.is_function && !it.defined);
        let mut names: Vec<_> = imports.map(|import| &import.name).collect();
        names.sort_unstable_by_key(|name| name.as_str());
        names.dedup();
        names.retain(|name| !HIDDEN_IMPORTS.contains(&name.as_str()));
        if hides_python {
            names.retain(|name| !name.trim_start_matches('_').starts_with("Py"));
        }
        self.excludes.filter_imports(self.object, &mut names);
        let targets: Vec<_> =
            names.iter().map(|name| (self.builder().import(name), Origin::Other)).collect();
        self.gathered.placed.extend(targets);
    }

    /// Adds a hit for each call that was inlined into a function that is probed.
    pub fn add_inlined_calls(&mut self) {
        let object = self.object;
        let is_probed = |claims: &[Claim<'_>]| claims.iter().any(|it| it.role == Role::Probe);
        let probed = self.calls.values().filter(|(_, claims)| is_probed(claims));
        let hosts: Vec<FileAddress> = probed.map(|(callee, _)| callee.entry).collect();
        let Some(lines) = object.lines() else {
            if !hosts.is_empty() {
                self.gathered.refusals.push(object.no_debug_info("--inlined"));
            }
            return;
        };
        let in_host = |entry: &FileAddress| match object.subprogram(*entry) {
            Some(function) => Spot::of_calls_inlined_into(lines, function.into()),
            None => Vec::new(),
        };
        let mut spots: Vec<Spot> = hosts.par_iter().flat_map_iter(in_host).collect();
        spots.retain(|spot| !self.excludes.has_spot(object, spot));
        for spot in spots {
            let (hit, _) = self.builder().spot(&spot);
            // A probe that names the inlined function has its own hit here.
            let is_same = |(_, index): &(Option<usize>, usize)| {
                self.gathered.placed[*index].0.function == hit.function
            };
            if !self.hits.get(&spot.address()).is_some_and(|owners| owners.iter().any(is_same)) {
                self.gathered.placed.push((hit, Origin::Spot(spot)));
            }
        }
    }

    fn add_places(&mut self, claim: Claim<'a>, mut places: Places) -> Result<(), Refusal> {
        self.keep_admitted(claim, &mut places);
        if places.is_empty() {
            return Ok(());
        }
        if claim.role == Role::Probe {
            self.excludes.filter(self.object, claim.spec, &mut places)?;
        }
        if claim.spec.at_return && !places.spots.is_empty() {
            let message = "`%return` needs the address at which a function starts";
            let remedy = "give that address, or the function's name";
            let subject = claim.spec.subject();
            return Err(self.object.refuse(subject, Reason::Unsupported, message, remedy));
        }
        let hits: Vec<Placed<'a>> = places.spots.iter().map(|it| self.builder().spot(it)).collect();
        self.check_captures(claim.spec, &places.calls, &hits)?;
        self.warn_of_merged_code(&places);
        self.gathered.refusals.extend(places.warnings);
        for callee in places.calls {
            self.calls.entry(callee.entry).or_insert_with(|| (callee, Vec::new())).1.push(claim);
        }
        for (hit, spot) in hits.into_iter().zip(places.spots) {
            let outcome = self.add_hit(claim, hit, spot.address(), Origin::Spot(spot));
            self.report(claim.wish, outcome);
        }
        Ok(())
    }

    fn warn_of_merged_code(&mut self, places: &Places) {
        let object = self.object;
        let hosts = places.spots.iter().filter_map(|spot| object.entry_of(spot.address()));
        let hosts: Vec<Callee> =
            BTreeSet::from_iter(hosts).into_iter().map(|entry| Callee::at(object, entry)).collect();
        for callee in places.calls.iter().chain(&hosts) {
            if let Some(warning) = merged::warning(object, callee.entry, &callee.name)
                && self.merged.insert(callee.entry)
            {
                self.gathered.refusals.push(warning);
            }
        }
    }

    /// Refuses a capture that makes sense neither in any call nor in any hit.
    fn check_captures(
        &self,
        spec: &Spec,
        calls: &[Callee],
        hits: &[Placed<'_>],
    ) -> Result<(), Refusal> {
        if !spec.reads_values() {
            return Ok(());
        }
        let calls: Vec<Placed<'_>> =
            calls.iter().map(|callee| self.builder().call(callee)).collect();
        let in_calls =
            capture::check_call(spec, calls.iter().map(|(target, scope)| (scope as _, target)));
        let in_hits =
            capture::check(spec, hits.iter().map(|(hit, scope)| (scope as _, &hit.capture)));
        let checked = match (in_calls, in_hits) {
            (Err(error), Err(_)) => Err(error),
            (Err(error), Ok(())) if hits.is_empty() => Err(error),
            (Ok(()), Err(error)) if calls.is_empty() => Err(error),
            _ => Ok(()),
        };
        checked.map_err(|error| refusal(self.object, spec.subject(), error))
    }

    fn add_hit(
        &mut self,
        claim: Claim<'_>,
        (mut hit, scope): Placed<'_>,
        address: FileAddress,
        origin: Origin,
    ) -> Result<(), Refusal> {
        capture::compile(claim.spec, &scope, &mut hit.capture)
            .map_err(|error| refusal(self.object, &hit.function.name, error))?;
        let owners = self.hits.entry(address).or_default();
        if owners.len() == MAX_PROBES_OF_A_PLACE {
            return Err(refusal(self.object, &hit.function.name, CaptureError::too_many_probes()));
        }
        let placed = &mut self.gathered.placed;
        if !owners.iter().any(|(wish, index)| *wish != claim.wish && placed[*index].0 == hit) {
            owners.push((claim.wish, placed.len()));
            placed.push((hit, origin));
        }
        Ok(())
    }

    fn keep_admitted(&mut self, claim: Claim<'_>, places: &mut Places) {
        if places.is_empty() {
            return;
        }
        let object = self.object;
        let conventions = &self.builder().conventions;
        let standing = |it: &Callee| conventions.standing(it.entry, it.symbol_name());
        let of_host = |spot: &Spot| {
            let host = Callee::at(object, object.entry_of(spot.address())?);
            match standing(&host) {
                // A function that is asked for may well be inlined into the language's own library.
                Standing::Support if spot.is_inlined() => Some((Standing::Own, host.name)),
                standing => Some((standing, host.name)),
            }
        };
        let calls: Vec<_> = places.calls.par_iter().map(standing).collect();
        let spots: Vec<_> = places.spots.par_iter().map(of_host).collect();
        let mut calls = calls.into_iter();
        let mut spots = spots.into_iter();
        places.calls.retain(|it| calls.next().is_some_and(|own| self.admits(claim, own, &it.name)));
        places.spots.retain(|_| {
            spots.next().flatten().is_some_and(|(own, name)| self.admits(claim, own, &name))
        });
    }

    /// A glob that could match anything passes over a language's own library, and over what is
    /// unsafe. For any other spec, what is unsafe is refused.
    fn admits(&mut self, claim: Claim<'_>, standing: Standing, function: &str) -> bool {
        let is_open = claim.spec.is_glob()
            && claim.spec.source.is_none()
            && claim.spec.subject().starts_with(['*', '?']);
        match standing {
            Standing::Own => true,
            Standing::Support => !is_open,
            Standing::Unsafe(_) if is_open => false,
            Standing::Unsafe(why) => {
                let refusal =
                    self.object.refuse(function, Reason::UnsafeToProbe, why, "probe its callers");
                self.report(claim.wish, Err(refusal));
                false
            }
        }
    }

    pub fn finish(mut self) -> (Gathered, Vec<Outcome>) {
        if let Some(builder) = self.builder.get() {
            let calls: Vec<_> = self.calls.into_values().collect();
            let compiled: Vec<_> =
                calls.par_iter().map(|(callee, claims)| compile(builder, callee, claims)).collect();
            self.gathered.placed.reserve_exact(calls.len());
            for ((targets, outcomes), (callee, _)) in compiled.into_iter().zip(calls) {
                self.gathered
                    .placed
                    .extend(targets.into_iter().map(|it| (it, Origin::Call(callee.clone()))));
                self.outcomes.extend(outcomes);
            }
            if !self.gathered.placed.is_empty() {
                let landings = builder.conventions.landings();
                self.gathered.placed.extend(landings.into_iter().map(|it| (it, Origin::Other)));
            }
        }
        (self.gathered, self.outcomes)
    }
}

fn compile(
    builder: &Builder<'_>,
    callee: &Callee,
    claims: &[Claim<'_>],
) -> (Vec<Target>, Vec<Outcome>) {
    let (target, scope) = builder.call(callee);
    let specs = |role| Vec::from_iter(claims.iter().filter(|it| it.role == role).map(|it| it.spec));
    let (targets, errors) =
        capture::compile_call(target, &specs(Role::Probe), &specs(Role::Trigger), &scope);
    let outcome = |claim: &Claim<'_>| {
        let error = errors.iter().find(|(spec, _)| std::ptr::eq(*spec, claim.spec));
        let refused = error.map(|(_, error)| refusal(builder.object, &callee.name, error.clone()));
        Some((claim.wish?, refused.map_or(Ok(()), Err)))
    };
    (targets, claims.iter().filter_map(outcome).collect())
}

fn refusal(object: &Object, function: &str, error: CaptureError) -> Refusal {
    if error.reason == Reason::NoDebugInfo {
        return object.no_debug_info(function);
    }
    error.refusal(function, object.name())
}
