//! Resolves user-space probes, one object at a time.

mod exclude;
mod gather;
mod inspect;
mod markers;
mod merged;
mod missing;
mod object;
mod package;
mod places;
mod selector;
mod targets;
mod thunk;

use std::sync::Arc;

use callscope_elf::Elf;
use callscope_model::{Reason, Refusal};
use callscope_values::Options;
use rustc_hash::FxHashSet;

use self::exclude::Excludes;
use self::gather::{Gathered, Gatherer, Role};
pub use self::inspect::{Inspected, Inspection};
use self::object::Object;
use self::places::Finder;
use self::selector::Selector;
use crate::libraries::is_in_shared_folder;
use crate::{Position, Provider, Request, Resolution, Spec};

/// Only so many probes that match nothing get a search for what was meant, which reads all names.
const MOST_SEARCHES: usize = 3;

/// Turns the user-space specs of a request into targets, and remembers which have given none.
pub struct Resolver {
    /// Triggers come first.
    wishes: Vec<(Selector, Role)>,
    /// One for each wish.
    progress: Vec<Progress>,
    default_set: Option<Selector>,
    libcalls: bool,
    inlined: bool,
    /// Python's functions are traced, so the interpreter's own stay out unless they are asked for.
    traces_python: bool,
    excludes: Excludes,
    options: Options,
    /// The objects met while some wish had no target, each with whether it is a program.
    searched: Vec<(Arc<Elf>, bool)>,
}

#[derive(Clone)]
enum Progress {
    NotFound,
    Refused(Refusal),
    Placed,
}

impl Resolver {
    /// Keeps the request's user-space specs, and ignores the others.
    pub fn new(request: Request) -> Resolver {
        let is_python = |spec: &Spec| spec.provider == Provider::Python;
        let traces_python = request.probes.iter().chain(&request.triggers).any(is_python);
        let own = |specs: Vec<Spec>| {
            specs
                .into_iter()
                .filter(|spec| spec.provider.is_user() && !is_python(spec))
                .map(Selector::new)
        };
        let triggers = own(request.triggers).map(|selector| (selector, Role::Trigger));
        let wishes: Vec<_> =
            triggers.chain(own(request.probes).map(|it| (it, Role::Probe))).collect();
        Resolver {
            progress: vec![Progress::NotFound; wishes.len()],
            wishes,
            default_set: request.default_set.then(|| Selector::new(Spec::everything())),
            libcalls: request.libcalls,
            inlined: request.inlined,
            traces_python,
            excludes: Excludes(own(request.excludes).collect()),
            options: Options { vector_registers: request.vector_registers, ..Options::default() },
            searched: Vec::new(),
        }
    }

    /// Call it once for each object, and for a program before the libraries that it needs.
    pub fn resolve(&mut self, elf: &Arc<Elf>, is_program: bool) -> Resolution {
        let Gathered { placed, refusals } = self.gather(&Object::new(elf, is_program));
        Resolution { targets: placed.into_iter().map(|(target, _)| target).collect(), refusals }
    }

    /// Lets go of an object that no process has any more. The first few are kept, to explain a
    /// probe that matches nothing.
    pub fn forget(&mut self, elf: &Arc<Elf>) {
        const KEPT: usize = 8;
        let position = self.searched.iter().rposition(|(known, _)| Arc::ptr_eq(known, elf));
        if let Some(index) = position.filter(|index| *index >= KEPT) {
            self.searched.remove(index);
        }
    }

    /// Whether the default set takes in this object's functions, whatever else is asked for.
    pub fn takes_all_of(&self, elf: &Arc<Elf>, is_program: bool) -> bool {
        self.default_set.is_some() && Object::new(elf, is_program).is_own() && !self.hides(elf)
    }

    fn hides(&self, elf: &Elf) -> bool {
        self.traces_python && elf.is_cpython()
    }

    /// Whether [`Resolver::unmatched`] would give nothing. This is far cheaper.
    pub fn has_placed_all(&self) -> bool {
        self.progress.iter().all(|progress| matches!(progress, Progress::Placed))
            && self.misused_excludes().next().is_none()
    }

    fn misused_excludes(&self) -> impl Iterator<Item = &Spec> {
        let excludes = self.excludes.0.iter().map(|exclude| &exclude.spec);
        excludes.filter(|spec| spec.position != Position::Call || spec.reads_values())
    }

    /// Why each probe or trigger that has given no target so far has not.
    pub fn unmatched(&self) -> Vec<Refusal> {
        let intact = self.searched.iter().filter(|(elf, _)| !elf.has_changed());
        let mut searched: Vec<Object> =
            intact.map(|(elf, is_program)| Object::new(elf, *is_program)).collect();
        searched.sort_by_key(|object| !object.is_program);
        let mut refusals = Vec::new();
        let mut seen = FxHashSet::default();
        for ((selector, _), progress) in self.wishes.iter().zip(&self.progress) {
            let refusal = match progress {
                Progress::NotFound => {
                    missing::diagnose(selector, &searched, refusals.len() < MOST_SEARCHES)
                }
                Progress::Refused(refusal) => refusal.clone(),
                Progress::Placed => continue,
            };
            if seen.insert(refusal.clone()) {
                refusals.push(refusal);
            }
        }
        refusals.extend(self.misused_excludes().map(|spec| not_a_function(spec, "an exclude")));
        refusals
    }

    /// Whether an object that is loaded later could still give a target to an unmatched probe.
    pub fn may_yet_match(&self, unmatched: &Refusal) -> bool {
        let is_its_file = |(selector, _): &(Selector, Role)| {
            selector.spec.subject() == unmatched.function && is_elsewhere(&selector.spec, unmatched)
        };
        unmatched.reason == Reason::NotFound || self.wishes.iter().any(is_its_file)
    }

    /// Whether code that this object loads is worth waiting for. A system library's plug-ins are
    /// not what a user means, unless the probe names an object, or the library has a folder of its
    /// own, as the one that starts Java has.
    pub fn awaits_code_from(&self, unmatched: &Refusal, elf: &Arc<Elf>, is_program: bool) -> bool {
        let names_object = |(selector, _): &(Selector, Role)| {
            selector.spec.object.is_some() && selector.spec.subject() == unmatched.function
        };
        let object = Object::new(elf, is_program);
        let is_private = !object.is_runtime_library() && !is_in_shared_folder(elf.path());
        object.is_own() || is_private || self.wishes.iter().any(names_object)
    }

    fn gather(&mut self, object: &Object) -> Gathered {
        let finder = Finder::new(object, self.wishes.iter().map(|(selector, _)| selector));
        let mut gatherer = Gatherer::new(object, self.options, &self.excludes);
        let is_hidden = self.hides(&object.elf);
        let mut in_default_set = object.is_own() && !is_hidden;
        let wishes = self.wishes.iter().enumerate();
        for (index, (selector, role)) in wishes.filter(|(_, (it, _))| it.looks_at(object)) {
            if selector.spec.provider == Provider::Usdt {
                gatherer.add_markers(index, &selector.spec, *role);
                continue;
            }
            if is_hidden && selector.spec.object.is_none() && selector.spec.subject() == "*" {
                continue;
            }
            let places = finder.places(selector, *role == Role::Trigger);
            // A trigger brings everything that it calls, also where it is in a system library.
            in_default_set |= *role == Role::Trigger
                && !matches!(self.progress[index], Progress::Placed)
                && places.as_ref().is_ok_and(|places| !places.is_empty());
            gatherer.add(Some(index), selector, *role, places);
        }
        if in_default_set && let Some(everything) = &self.default_set {
            gatherer.add_default_set(everything, self.libcalls, self.traces_python);
        }
        if self.inlined {
            gatherer.add_inlined_calls();
        }
        let (mut gathered, outcomes) = gatherer.finish();
        let mut reported = FxHashSet::default();
        for (index, outcome) in outcomes {
            let refusal = self.progress[index].advance(&self.wishes[index].0, object, outcome);
            gathered.refusals.extend(refusal.filter(|refusal| reported.insert(refusal.clone())));
        }
        gathered.refusals.extend(object.damage());
        if self.progress.iter().any(|progress| matches!(progress, Progress::NotFound)) {
            self.searched.push((Arc::clone(&object.elf), object.is_program));
        }
        gathered
    }
}

impl Progress {
    /// Takes in what one place gave. A refusal comes back if the user should hear of it even when
    /// the probe works elsewhere.
    fn advance(
        &mut self,
        selector: &Selector,
        object: &Object,
        outcome: Result<(), Refusal>,
    ) -> Option<Refusal> {
        let Err(refusal) = outcome else {
            *self = Progress::Placed;
            return None;
        };
        // A system library may have a function of the same name by chance.
        let is_by_chance =
            !matches!(self, Progress::NotFound) && !selector.looks_closely_at(object);
        let is_telling = !is_by_chance && !is_elsewhere(&selector.spec, &refusal);
        match self {
            Progress::Refused(earlier) if is_telling && is_about_absence(earlier) => {
                *earlier = refusal.clone()
            }
            Progress::NotFound => *self = Progress::Refused(refusal.clone()),
            _ => {}
        }
        if is_telling { Some(refusal) } else { None }
    }
}

/// Only one of the objects need have a probe's source file.
fn is_elsewhere(spec: &Spec, refusal: &Refusal) -> bool {
    spec.function.is_none() && is_about_absence(refusal)
}

/// Such a refusal gives way to one from an object that does have what was asked for.
fn is_about_absence(refusal: &Refusal) -> bool {
    matches!(refusal.reason, Reason::NotFound | Reason::NoDebugInfo)
}

fn not_a_function(spec: &Spec, what: &str) -> Refusal {
    Refusal {
        function: spec.subject().to_owned(),
        object: String::new(),
        reason: Reason::Unsupported,
        message: format!("`{spec}` cannot be {what}, which applies to whole functions"),
        remedy: "give only the function".to_owned(),
    }
}
