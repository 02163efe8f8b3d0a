//! Resolves the user-space share of a request, and turns it into uprobes.

use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;

use callscope_bpf::{Engine, Placed, Refusals, Support, Uprobe, UserObject, probed_late};
use callscope_elf::DebugSearch;
use callscope_mapped::code_symbols;
use callscope_model::{
    Consumer, Function, FunctionId, Ids, Item, ObjectId, Reason, Refusal, Role, Site, Target,
};
use callscope_probe::{Request, Resolver};
use callscope_sites::{Loaded, Mode, Placer, Point};

use crate::error::{Error, Result};
use crate::files::{OpenObject, Watch, may_fork, named_paths, with_libraries};
use crate::stacks::Stacks;

/// Without multi links each uprobe takes a good part of a second to remove.
const MAX_SINGLE_UPROBES: usize = 2000;

/// Whose code is to be probed.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    /// A child that has been forked and waits to exec.
    Command {
        /// Its id.
        pid: u32,
        /// What it will run.
        program: &'a Path,
    },
    /// A running process.
    Process(u32),
    /// Every process that runs one of the files that the probes name.
    All,
}

/// A file in which probes may be placed.
struct Known {
    id: ObjectId,
    object: OpenObject,
    /// `None` until the current request has been resolved against it.
    targets: Option<Arc<[Target]>>,
    symbols_sent: bool,
}

/// The files, the resolver and the sites of one trace.
pub struct Uprobes {
    stacks: Stacks,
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
        subject: Subject<'_>,
        request: &Request,
        search: &DebugSearch,
        support: Support,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<Uprobes> {
        support.uprobes().map_err(callscope_bpf::Error::from)?;
        let mut uprobes = Uprobes {
            stacks: Stacks::default(),
            support,
            search: search.clone(),
            resolver: Resolver::new(Request::default()),
            placer: Placer::new(Mode::Uprobe),
            objects: Vec::new(),
            watch: None,
            only_process: None,
            functions: HashMap::new(),
            refusals: Refusals::default(),
        };
        match subject {
            Subject::Command { pid, program } => {
                uprobes.watch = Some(Watch::new(pid, search));
                for object in with_libraries(program, search)? {
                    uprobes.add(object, ids, consumer)?;
                }
            }
            Subject::Process(pid) => {
                uprobes.watch = Some(Watch::new(pid, search));
                uprobes.add_mapped(ids, consumer)?;
                if uprobes.objects.is_empty() {
                    return Err(Error::Unreadable(pid));
                }
            }
            Subject::All => {}
        }
        uprobes.add_named(request, ids, consumer)?;
        if !may_fork(uprobes.objects.iter().map(|known| &known.object)) {
            uprobes.only_process = uprobes.watch.as_ref().map(|watch| watch.pid);
        }
        match uprobes.only_process {
            Some(pid) => log::info!("only process {pid} gets breakpoints, as it starts no other"),
            None => log::info!("every process that maps a probed file gets breakpoints"),
        }
        Ok(uprobes)
    }

    /// Whether some file holds Go code. A goroutine changes threads, so no gate on a thread can follow it.
    pub fn has_go(&self) -> bool {
        self.objects.iter().any(|known| known.object.elf.is_go())
    }

    /// A consumer that unwinds the stacks in the engine's records, and passes them on to `consumer`.
    pub fn before<'a>(&'a mut self, consumer: &'a mut dyn Consumer) -> impl Consumer {
        self.stacks.before(consumer)
    }

    /// How many functions have had a probe.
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
        if let Some(refusal) = resolver.unmatched().into_iter().next() {
            return Err(Error::Unmatched(refusal));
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
        let mut refusals = Vec::new();
        let mut has_targets = false;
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
        if count > MAX_SINGLE_UPROBES && !self.support.has_multi_uprobes() {
            return Err(Error::TooMany { count, limit: MAX_SINGLE_UPROBES });
        }
        let unplaced = engine.set_uprobes(objects)?;
        let refusals = unplaced.into_iter().filter_map(|(site, why)| self.unplaced(&site, why));
        let refusals = refusals.collect();
        Ok(self.refusals.report(refusals, consumer)?)
    }

    fn add(
        &mut self,
        object: OpenObject,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<ObjectId> {
        let is_same = |known: &&Known| {
            let known = &known.object.elf;
            let new = &object.elf;
            known.path() == new.path() && known.build_id() == new.build_id()
        };
        if let Some(known) = self.objects.iter().find(is_same) {
            return Ok(known.id);
        }
        log::info!("uprobes may go into {}", object.elf.path().display());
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
        if self.objects.is_empty() {
            return Err(Error::NoFile);
        }
        Ok(())
    }

    fn add_mapped(&mut self, ids: &mut Ids, consumer: &mut dyn Consumer) -> Result<()> {
        let Some(watch) = &mut self.watch else { return Ok(()) };
        let pid = watch.pid;
        for (object, bias) in watch.newly_mapped() {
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
            let sites: Vec<Placed> = wanted.map(placed).collect();
            if sites.is_empty() {
                return None;
            }
            let address = points[0].address;
            let file_offset = elf.file_offset(address)?;
            let semaphore = points.iter().find_map(|it| elf.file_offset(it.semaphore?));
            Some(Uprobe { address, file_offset, semaphore: semaphore.unwrap_or(0), sites })
        };
        UserObject {
            id: self.id,
            path: format!("/proc/self/fd/{}", file.as_raw_fd()).into(),
            addresses: elf.extent(),
            pid,
            uprobes: points.chunk_by(|a, b| a.address == b.address).filter_map(uprobe).collect(),
        }
    }
}
