//! Resolves the user-space share of a request, and turns it into uprobes.

use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use callscope_bpf::{Engine, Placed, Support, Uprobe, UserObject};
use callscope_elf::DebugSearch;
use callscope_model::{
    Consumer, Function, FunctionId, Ids, Item, ObjectId, Reason, Refusal, Role, Site, Target,
};
use callscope_patch::code_symbols;
use callscope_probe::{Request, Resolver};
use callscope_sites::{Loaded, Mode, Placer, Point};

use super::files::{OpenObject, Watch, may_fork, named_paths, with_libraries};
use super::refusals::{Refusals, probed_late};
use super::stacks::Stacks;
use super::{Scope, Setup};
use crate::session::user::describe;

/// Without multi links each uprobe takes a good part of a second to remove.
const MAX_SINGLE_UPROBES: usize = 2000;

struct Known {
    id: ObjectId,
    object: OpenObject,
    /// `None` until the current request has been resolved against it.
    targets: Option<Arc<[Target]>>,
    symbols_sent: bool,
}

pub struct Uprobes {
    pub stacks: Stacks,
    support: Support,
    search: DebugSearch,
    resolver: Resolver,
    placer: Placer,
    objects: Vec<Known>,
    /// The target, unless that is every process.
    watch: Option<Watch>,
    /// The target, if no other process needs breakpoints.
    only_process: Option<u32>,
    functions: HashMap<FunctionId, Arc<Function>>,
    refusals: Refusals,
}

impl Uprobes {
    /// Finds the target's files. Nothing is resolved yet.
    pub fn new(
        setup: &Setup<'_>,
        support: Support,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<Uprobes> {
        support.uprobes()?;
        let mut uprobes = Uprobes {
            stacks: Stacks::default(),
            support,
            search: setup.search.clone(),
            resolver: Resolver::new(Request::default()),
            placer: Placer::new(Mode::Uprobe),
            objects: Vec::new(),
            watch: None,
            only_process: None,
            functions: HashMap::new(),
            refusals: Refusals::default(),
        };
        match setup.scope {
            Scope::Command { pid, program } => {
                uprobes.watch = Some(Watch::new(pid, setup.search));
                for object in with_libraries(program, setup.search)? {
                    uprobes.add(object, ids, consumer)?;
                }
            }
            Scope::Process(pid) => {
                uprobes.watch = Some(Watch::new(pid, setup.search));
                uprobes.add_mapped(ids, consumer)?;
                ensure!(!uprobes.objects.is_empty(), "cannot read the code of process {pid}");
            }
            Scope::All => {}
        }
        uprobes.add_named(setup.request, ids, consumer)?;
        if !may_fork(uprobes.objects.iter().map(|known| &known.object)) {
            uprobes.only_process = uprobes.watch.as_ref().map(|watch| watch.pid);
        }
        Ok(uprobes)
    }

    /// A goroutine changes threads, so no gate on a thread can follow it.
    pub fn has_go(&self) -> bool {
        self.objects.iter().any(|known| known.object.elf.is_go())
    }

    pub fn probed(&self) -> u64 {
        self.placer.probed()
    }

    /// Resolves a request, for [`Self::place`]. Fails if one of its probes matches nothing.
    pub fn resolve(
        &mut self,
        request: &Request,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<()> {
        self.add_named(request, ids, consumer)?;
        let mut resolver = Resolver::new(Request { vector_registers: false, ..request.clone() });
        let resolve = |known: &Known| resolver.resolve(&known.object.elf, known.object.is_program);
        let resolutions: Vec<_> = self.objects.iter().map(resolve).collect();
        if let Some(refusal) = resolver.unmatched().first() {
            let hint = "\ncallscope: for uprobes, a file that is loaded later must be named by its \
                        path, as in './plugin.so!*'";
            let is_absent = refusal.reason == Reason::NotFound;
            bail!("{}{}", describe(refusal), if is_absent { hint } else { "" });
        }
        self.resolver = resolver;
        for (index, resolution) in resolutions.into_iter().enumerate() {
            self.objects[index].targets = Some(resolution.targets.into());
            self.refusals.report(resolution.refusals, consumer)?;
        }
        Ok(())
    }

    /// Probes what the target has mapped since the last call.
    pub fn refresh(
        &mut self,
        engine: &mut Engine,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<()> {
        self.add_mapped(ids, consumer)?;
        let (mut refusals, mut has_targets) = (Vec::new(), false);
        for known in self.objects.iter_mut().filter(|known| known.targets.is_none()) {
            let elf = &known.object.elf;
            let resolution = self.resolver.resolve(elf, known.object.is_program);
            refusals.extend(resolution.refusals);
            if !resolution.targets.is_empty() {
                has_targets = true;
                let remedy = format!("name it beforehand, as in '{}!*'", elf.path().display());
                refusals.push(probed_late(elf.name(), remedy));
            }
            known.targets = Some(resolution.targets.into());
        }
        self.refusals.report(refusals, consumer)?;
        if has_targets { self.place(engine, ids, consumer) } else { Ok(()) }
    }

    /// Puts what has been resolved in force.
    pub fn place(
        &mut self,
        engine: &mut Engine,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<()> {
        let loaded = |known: &Known| Loaded {
            elf: Arc::clone(&known.object.elf),
            targets: known.targets.clone().unwrap_or_default(),
        };
        let process: Vec<Loaded> = self.objects.iter().map(loaded).collect();
        let placement = self.placer.place(&process, ids);
        for (id, function) in placement.functions {
            consumer.accept(Item::Function(id, Arc::clone(&function)))?;
            self.functions.insert(id, function);
        }
        for site in placement.sites.into_iter().filter(|site| site.role != Role::Loader) {
            self.stacks.add_site(&site);
            consumer.accept(Item::Site(site))?;
        }
        self.refusals.report(placement.refusals, consumer)?;
        if process.iter().flat_map(|loaded| &*loaded.targets).any(Target::names_code) {
            self.send_symbols(consumer)?;
        }

        let objects = self.objects.iter().zip(&placement.objects);
        let objects: Vec<_> =
            objects.map(|(known, sites)| known.with(&sites.points, self.only_process)).collect();
        let count: usize = objects.iter().map(|object| object.uprobes.len()).sum();
        ensure!(
            count <= MAX_SINGLE_UPROBES || self.support.has_multi_uprobes(),
            "these probes need {count} uprobes, and this kernel, which attaches them one at a \
             time, can take {MAX_SINGLE_UPROBES}: narrow the probes, add --no-libcalls, or use \
             --engine patch or Linux 6.10 or later"
        );
        let unplaced = engine.set_uprobes(objects)?;
        let refusals = unplaced.into_iter().filter_map(|(site, why)| self.unplaced(&site, why));
        let refusals = refusals.collect();
        self.refusals.report(refusals, consumer)
    }

    fn add(
        &mut self,
        object: OpenObject,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<ObjectId> {
        let is_same = |known: &&Known| {
            let (known, new) = (&known.object.elf, &object.elf);
            known.path() == new.path() && known.build_id() == new.build_id()
        };
        if let Some(known) = self.objects.iter().find(is_same) {
            return Ok(known.id);
        }
        let id = ids.object();
        consumer.accept(Item::Object(Arc::new(object.elf.as_object(id, Vec::new()))))?;
        self.stacks.add_object(id, &object.elf);
        self.objects.push(Known { id, object, targets: None, symbols_sent: false });
        Ok(id)
    }

    fn add_named(
        &mut self,
        request: &Request,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<()> {
        for path in named_paths(request, self.watch.is_none()) {
            for object in with_libraries(&path, &self.search)? {
                self.add(object, ids, consumer)?;
            }
        }
        ensure!(
            !self.objects.is_empty(),
            "with -a, a user probe must name a program or a library that exists, as in './prog!main'"
        );
        Ok(())
    }

    fn add_mapped(&mut self, ids: &mut Ids, consumer: &mut dyn Consumer) -> Result<()> {
        let Some(watch) = &mut self.watch else { return Ok(()) };
        let pid = watch.pid;
        for (object, bias) in watch.news() {
            let range = object.elf.loaded_range(bias);
            let object = self.add(object, ids, consumer)?;
            self.stacks.before(consumer).accept(Item::Mapped { pid, object, bias, range })?;
        }
        Ok(())
    }

    fn send_symbols(&mut self, consumer: &mut dyn Consumer) -> Result<()> {
        for known in self.objects.iter_mut().filter(|known| !known.symbols_sent) {
            known.symbols_sent = true;
            let object = known.object.elf.as_object(known.id, code_symbols(&known.object.elf));
            consumer.accept(Item::Object(Arc::new(object)))?;
        }
        Ok(())
    }

    /// `None` for the sites that belong to no probed function.
    fn unplaced(&self, site: &Site, message: String) -> Option<Refusal> {
        let function = self.functions.get(&site.function?)?;
        let is_exit = matches!(site.role, Role::Return | Role::Tail);
        Some(Refusal {
            function: function.name.to_string(),
            object: function.object.to_string(),
            reason: if is_exit { Reason::ExitNotObserved } else { Reason::Unsupported },
            message,
            remedy: "use --engine patch".to_owned(),
        })
    }
}

impl Known {
    fn with(&self, points: &[Point], pid: Option<u32>) -> UserObject {
        let OpenObject { elf, file, .. } = &self.object;
        let uprobe = |points: &[Point]| {
            // Nothing can hold a thread in the loader's hook, so it is of no use.
            let wanted = points.iter().filter(|point| point.site.role != Role::Loader);
            let placed =
                |it: &Point| Placed { site: Arc::clone(&it.site), as_callee: it.as_callee };
            let (address, sites) = (points[0].address, wanted.map(placed).collect::<Vec<_>>());
            let file_offset = elf.file_offset(address).filter(|_| !sites.is_empty())?;
            Some(Uprobe { address: address.0, file_offset, sites })
        };
        UserObject {
            id: self.id,
            path: format!("/proc/self/fd/{}", file.as_raw_fd()).into(),
            addresses: elf.loaded_range(0),
            pid,
            uprobes: points.chunk_by(|a, b| a.address == b.address).filter_map(uprobe).collect(),
        }
    }
}
