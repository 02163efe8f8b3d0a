//! Collects the places that several specs select in one object, and makes their targets.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use callscope_model::{Reason, Refusal, Target};
use callscope_values::{Options, Standing};
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::exclude::Excludes;
use super::object::Object;
use super::places::{Places, Spot};
use super::selector::{Callee, Selector};
use super::targets::Builder;
use crate::Spec;
use crate::capture::{self, CaptureError, Scope};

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
    calls: BTreeMap<u64, (Callee, Vec<Claim<'a>>)>,
    gathered: Gathered,
    /// The hits so far: two specs that ask for the same one get it once.
    hits: FxHashSet<(u64, Option<u32>, Box<str>, callscope_model::Capture)>,
    outcomes: Vec<Outcome>,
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
            hits: FxHashSet::default(),
            outcomes: Vec::new(),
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

    pub fn add_default_set(&mut self, everything: &'a Selector, libcalls: bool) {
        let calls = everything.callees(self.object);
        self.add(None, everything, Role::Probe, Ok(Places { calls, ..Places::default() }));
        let imports =
            self.object.elf.imports().iter().filter(|it| libcalls && it.is_function && !it.defined);
        let mut names: Vec<_> = imports.map(|import| &import.name).collect();
        names.sort_unstable_by_key(|name| name.as_str());
        names.dedup();
        names.retain(|name| !HIDDEN_IMPORTS.contains(&name.as_str()));
        self.excludes.filter_imports(self.object, &mut names);
        let targets: Vec<_> =
            names.iter().map(|name| (self.builder().import(name), Origin::Other)).collect();
        self.gathered.placed.extend(targets);
    }

    fn add_places(&mut self, claim: Claim<'a>, places: Places) -> Result<(), Refusal> {
        let Places { mut calls, mut spots, warnings } = places;
        let (object, spec) = (self.object, claim.spec);
        calls.retain(|callee| self.admits(claim, callee));
        spots.retain(|spot| {
            let host = object.entry_of(spot.address()).map(|entry| Callee::at(object, entry));
            // A function that is asked for may well be inlined into the language's own library.
            host.is_some_and(|host| {
                self.admits(claim, &host)
                    || spot.is_inlined() && self.standing(&host) == Standing::Support
            })
        });
        if calls.is_empty() && spots.is_empty() {
            return Ok(());
        }
        if claim.role == Role::Probe {
            calls.retain(|callee| !self.excludes.has_call(object, callee));
            spots.retain(|spot| !self.excludes.has_spot(object, spot));
        }
        if calls.is_empty() && spots.is_empty() {
            let message = format!("everything that `{spec}` matches is excluded");
            return Err(object.refuse(
                spec.subject(),
                Reason::NotFound,
                message,
                "narrow --exclude",
            ));
        }
        let builder = self.builder();
        let hits: Vec<_> = spots.iter().map(|spot| builder.spot(spot)).collect();
        if spec.reads_values() {
            let called: Vec<_> = calls.iter().map(|callee| builder.call(callee)).collect();
            let in_calls = capture::check_call(
                spec,
                called.iter().map(|(target, scope)| (scope as &dyn Scope, target)),
            );
            let in_hits = capture::check(
                spec,
                hits.iter().map(|(target, scope)| (scope as &dyn Scope, &target.capture)),
            );
            // Checking no place finds no fault, so the places that there are decide.
            match (called.is_empty(), hits.is_empty()) {
                (true, _) => in_hits,
                (_, true) => in_calls,
                _ => in_calls.or_else(|error| in_hits.map_err(|_| error)),
            }
            .map_err(|error| refusal(object, spec.subject(), error))?;
        }
        self.gathered.refusals.extend(warnings);
        for callee in calls {
            self.calls.entry(callee.entry).or_insert_with(|| (callee, Vec::new())).1.push(claim);
        }
        for ((mut target, scope), spot) in hits.into_iter().zip(spots) {
            let compiled = capture::compile(spec, &scope, &mut target.capture);
            let line = spot.point().and_then(|point| point.line);
            let key = (spot.address(), line, target.function.name.clone(), target.capture.clone());
            let outcome = compiled.map_err(|error| refusal(object, &target.function.name, error));
            if outcome.is_ok() && self.hits.insert(key) {
                self.gathered.placed.push((target, Origin::Spot(spot)));
            }
            self.report(claim.wish, outcome);
        }
        Ok(())
    }

    fn standing(&self, callee: &Callee) -> Standing {
        self.builder().conventions.standing(callee.entry, callee.symbol_name())
    }

    /// A glob that could match anything passes over a language's own library, and over what is
    /// unsafe. For any other spec, what is unsafe is refused.
    fn admits(&mut self, claim: Claim<'_>, callee: &Callee) -> bool {
        let is_open = claim.spec.is_glob()
            && claim.spec.source.is_none()
            && claim.spec.subject().starts_with(['*', '?']);
        match self.standing(callee) {
            Standing::Own | Standing::Fragment => true,
            Standing::Support => !is_open,
            Standing::Unsafe(_) if is_open => false,
            Standing::Unsafe(why) => {
                let refusal = self.object.refuse(
                    &callee.name,
                    Reason::UnsafeToProbe,
                    why,
                    "probe its callers",
                );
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
        let error = errors.iter().find(|(spec, _)| *spec == claim.spec);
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
