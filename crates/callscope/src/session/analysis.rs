//! From a process's objects to the sites of its probes: by analysis, or from the cache.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use anyhow::Result;
use callscope_elf::Elf;
use callscope_model::{Consumer, Ids, Reason, Refusal, Target};
use callscope_patch::{Engine, MappedObject};
use callscope_probe::{Position, Provider, Request, Resolution, Resolver, Spec};
use callscope_sites::Placement;

use super::budget::Withdrawn;
use super::python;
use super::syscalls::Syscalls;
use super::target::Decision;
use crate::cache::{self, Cache, Lookup, Outcome};

/// What the resolvers gave for one object.
struct Resolved {
    targets: Arc<[Target]>,
    refusals: Vec<Refusal>,
}

/// The resolvers of one trace's user-space probes, and all that they have found.
pub struct Analysis {
    pub resolver: Resolver,
    /// `None` if any `syscall:` probes are the BPF engine's.
    syscalls: Option<Syscalls>,
    pub python: callscope_python::Resolver,
    is_jit_asked_for: bool,
    has_mentioned_python: bool,
    withdrawn: Withdrawn,
    /// By the file's address, which the engine keeps alive, and by whether it is the program.
    resolved: HashMap<(*const Elf, bool), Resolved>,
    cache: Option<Cache>,
    /// The objects that were met until every probe had a target. A trigger takes in the whole of
    /// the first that has it, so all later outcomes depend on these.
    history: String,
    /// Those of them that came from the cache, and that the resolver has yet to see.
    unseen: Vec<MappedObject>,
}

impl Analysis {
    /// `config` describes the engine's settings.
    pub fn new(request: Request, decision: &Decision, config: &str) -> Result<Analysis> {
        let is_jit_asked_for = python::is_jit_asked_for(&decision.pids);
        let is_cached = decision.pids.is_empty() && depends_on_objects_alone(&request);
        Ok(Analysis {
            syscalls: decision.patches_syscalls.then(|| Syscalls::resolve(&request)).transpose()?,
            python: callscope_python::Resolver::new(&request, is_jit_asked_for),
            is_jit_asked_for,
            // A set that is switched off may have such probes.
            has_mentioned_python: request.has_sets,
            withdrawn: Withdrawn::default(),
            resolved: HashMap::new(),
            cache: is_cached.then(|| Cache::open(&format!("{request:?} {config}"))),
            history: String::new(),
            unseen: Vec::new(),
            resolver: resolver_for(request),
        })
    }

    /// Goes on with other probes.
    pub fn switch(&mut self, request: Request) -> Result<()> {
        if let Some(syscalls) = &mut self.syscalls {
            *syscalls = Syscalls::resolve(&request)?;
        }
        self.python = callscope_python::Resolver::new(&request, self.is_jit_asked_for);
        self.resolver = resolver_for(request);
        self.resolved.clear();
        Ok(())
    }

    /// Leaves out the targets of these functions from now on.
    pub fn withdraw(&mut self, withdrawn: &Withdrawn) {
        for Resolved { targets, .. } in self.resolved.values_mut() {
            if targets.iter().any(|target| withdrawn.includes(target)) {
                *targets = targets.iter().filter(|it| !withdrawn.includes(it)).cloned().collect();
            }
        }
        self.withdrawn = withdrawn.clone();
        // Its outcomes are those of the whole request.
        self.close_cache();
    }

    /// Writes what this trace has found to the cache, and uses that no more.
    pub fn close_cache(&mut self) {
        if let Some(cache) = self.cache.take() {
            cache.save();
        }
    }

    /// Lets go of a file that has been deleted.
    pub fn forget(&mut self, elf: &Arc<Elf>) {
        self.resolved.remove(&(Arc::as_ptr(elf), false));
        self.resolved.remove(&(Arc::as_ptr(elf), true));
        self.resolver.forget(elf);
        if let Some(cache) = &mut self.cache {
            cache.forget(elf);
        }
    }

    /// The probes in force that have matched nothing so far.
    pub fn unmatched(&self) -> Vec<Refusal> {
        if self.has_placed_all() {
            return self.python.unmatched();
        }
        [self.resolver.unmatched(), self.python.unmatched()].concat()
    }

    /// Begins to analyse objects in the background. If the cache is likely to have them, only their
    /// symbols are read.
    pub fn foresee(&self, objects: &[MappedObject], engine: &mut Engine) {
        if objects.is_empty() || !self.cache.as_ref().is_some_and(|it| it.knows_program(objects)) {
            return self.begin(objects, engine);
        }
        // A debug file that is still to be downloaded would bring more of them.
        if !callscope_elf::has_debug_servers() {
            let files = Vec::from_iter(objects.iter().map(|object| object.elf.clone()));
            rayon::spawn(move || files.iter().for_each(|elf| _ = elf.functions()));
        }
    }

    /// What names the outcome for these objects, if the cache is in use.
    pub fn lookup(&self, objects: &[MappedObject]) -> Option<Lookup> {
        let cache = self.cache.as_ref().filter(|_| !objects.is_empty())?;
        // A debug file that is to be downloaded must be in the key.
        for MappedObject { elf, is_program, .. } in objects {
            if self.resolver.takes_all_of(elf, *is_program) {
                elf.debug_file();
            }
        }
        Some(cache.lookup(objects, &self.history))
    }

    /// Whether the resolvers have seen this object.
    pub fn has_resolved(&self, object: &MappedObject) -> bool {
        self.resolved.contains_key(&key_of(object))
    }

    /// The targets of each object.
    pub fn resolve(
        &mut self,
        objects: &[MappedObject],
        engine: &mut Engine,
        out: &mut dyn Consumer,
    ) -> Result<Vec<Arc<[Target]>>> {
        self.begin(objects, engine);
        if self.cache.is_some() && !self.has_placed_all() {
            self.history += &cache::describe(objects);
        }
        for object in std::mem::take(&mut self.unseen).iter().chain(objects) {
            self.mention_python(object);
            let Entry::Vacant(entry) = self.resolved.entry(key_of(object)) else { continue };
            let Resolution { mut targets, mut refusals } =
                self.resolver.resolve(&object.elf, object.is_program);
            if let Some(syscalls) = &mut self.syscalls {
                targets.extend_from_slice(&syscalls.targets);
                refusals.append(&mut syscalls.refusals);
            }
            if self.python.has_probes() {
                let interpreted = self.python.resolve(&object.elf);
                targets.extend(interpreted.targets);
                refusals.extend(interpreted.refusals);
            }
            targets.retain(|target| !self.withdrawn.includes(target));
            log::info!("{}: {} places to probe", object.elf.name(), targets.len());
            refusals.iter().try_for_each(|refusal| engine.refuse(refusal.clone(), out))?;
            entry.insert(Resolved { targets: targets.into(), refusals });
        }
        Ok(objects.iter().map(|it| self.resolved[&key_of(it)].targets.clone()).collect())
    }

    fn begin(&self, objects: &[MappedObject], engine: &mut Engine) {
        for MappedObject { elf, is_program, .. } in objects {
            engine.placer().foresee(elf, self.resolver.takes_all_of(elf, *is_program));
        }
    }

    fn mention_python(&mut self, object: &MappedObject) {
        // The name spares the symbols of every other object from being read.
        let is_python = || object.elf.name().contains("python") && object.elf.is_cpython();
        if !self.python.has_probes() && !self.has_mentioned_python && is_python() {
            self.has_mentioned_python = true;
            python::mention(&object.elf);
        }
    }

    /// Only outcomes in which every probe has a target are cached, so one from there shows that.
    fn has_placed_all(&self) -> bool {
        !self.unseen.is_empty() || self.resolver.has_placed_all()
    }

    /// What an earlier process or trace found for these objects.
    pub fn recall(
        &mut self,
        lookup: &Lookup,
        objects: &[MappedObject],
        engine: &mut Engine,
        ids: &mut Ids,
    ) -> Option<Outcome> {
        let restore =
            |index: usize, saved| engine.placer().restore(&objects[index].elf, saved, ids);
        let outcome = self.cache.as_mut()?.recall(lookup, restore)?;
        log::info!("the cache has the sites of {}", objects[0].elf.name());
        if !self.has_placed_all() {
            self.history += &cache::describe(objects);
            self.unseen = objects.to_vec();
        }
        objects.iter().for_each(|object| self.mention_python(object));
        Some(outcome)
    }

    /// Keeps the placement of objects that have just been resolved, unless it could change.
    pub fn remember(&mut self, lookup: Lookup, objects: &[MappedObject], placement: &Placement) {
        let resolved = |object: &MappedObject| &self.resolved[&key_of(object)];
        let refusals: Vec<Refusal> =
            objects.iter().flat_map(|it| &resolved(it).refusals).cloned().collect();
        // Next time, a missing part of the debug info may be there, or a server may have it.
        let may_improve = |object: &MappedObject| {
            let MappedObject { elf, is_program, .. } = object;
            callscope_elf::has_debug_servers()
                && !resolved(object).targets.is_empty()
                && !elf.has_dwarf()
                && elf.local_debug_file().is_none()
                && !self.resolver.takes_all_of(elf, *is_program)
        };
        let is_final = self.resolver.has_placed_all()
            && refusals.iter().all(|refusal| refusal.reason != Reason::NoDebugInfo)
            && !objects.iter().any(|object| may_improve(object) || object.elf.has_changed());
        if is_final && let Some(cache) = &mut self.cache {
            cache.remember(lookup, Outcome { objects: placement.objects.clone(), refusals });
        }
    }
}

fn key_of(object: &MappedObject) -> (*const Elf, bool) {
    (Arc::as_ptr(&object.elf), object.is_program)
}

fn resolver_for(request: Request) -> Resolver {
    Resolver::new(Request { vector_registers: true, ..request })
}

/// Other probes can depend on source files, on the current folder or on the environment.
fn depends_on_objects_alone(request: &Request) -> bool {
    let is_plain = |spec: &Spec| {
        spec.provider == Provider::User
            && spec.position == Position::Call
            && spec.object.as_ref().is_none_or(|object| !object.as_str().contains('/'))
    };
    let mut specs = request.probes.iter().chain(&request.triggers).chain(&request.excludes);
    !request.has_sets && specs.all(is_plain)
}
