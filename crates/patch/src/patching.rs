//! Keeping each address space's patches in step with its objects and with the probes in force.

use std::io;
use std::sync::Arc;

use callscope_keeper::protocol::{Applied, Edit, Origin, Request, SpaceId};
use callscope_model::{Consumer, Ids, Reason, Refusal, Target};
use callscope_sites::{Loaded, ObjectSites};
use callscope_sys::memory::Memory;
use callscope_sys::procfs::{self, Mapping};

use crate::arena::{self, AddressSpace};
use crate::engine::Engine;
use crate::objects::MappedObject;
use crate::stub::Setting;

/// The target may map something where an arena was about to go, so a failure is tried again.
const ATTEMPTS: u32 = 3;
/// A program that imports one of these may resume a stack on another thread.
const STACK_SWITCHES: [&str; 3] = ["makecontext", "swapcontext", "jump_fcontext"];

#[derive(Clone)]
pub struct Placed {
    pub object: MappedObject,
    sites: Arc<ObjectSites>,
    /// Its arena's base.
    arena: Option<u64>,
}

/// An edit that the keeper has not yet answered.
struct Pending {
    placed: Vec<Placed>,
    /// The loader's requests that it answers, by thread.
    requests: Vec<(u32, u64)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Just after exec, only the loader is ready to be patched.
    Exec,
    /// The loader's hook is not in place yet, so an object could arrive unseen.
    Attach,
    Running,
}

pub struct Space {
    pub pid: Option<u32>,
    header: u64,
    stage: Stage,
    pub placed: Vec<Placed>,
    pending: Option<Pending>,
    failures: u32,
    /// Its objects or the probes have changed since it was last scanned.
    pub is_stale: bool,
    pub is_gone: bool,
    /// Its records must be read in time order, since a call may end on another thread.
    pub moves_stacks: bool,
}

impl Space {
    pub fn new(origin: Origin, header: u64) -> Space {
        let stage = if matches!(origin, Origin::Exec) { Stage::Exec } else { Stage::Attach };
        let placed = Vec::new();
        Space {
            pid: None,
            header,
            stage,
            placed,
            pending: None,
            failures: 0,
            is_stale: true,
            is_gone: false,
            moves_stacks: false,
        }
    }

    pub fn fork(&self) -> Space {
        let is_stale = self.is_stale || self.pending.is_some();
        Space {
            pid: None,
            placed: self.placed.clone(),
            pending: None,
            is_stale,
            is_gone: false,
            ..*self
        }
    }

    /// Its objects, with those that are being patched.
    pub fn objects(&self) -> impl Iterator<Item = &MappedObject> {
        let pending = self.pending.iter().flat_map(|pending| &pending.placed);
        pending.chain(&self.placed).map(|placed| &placed.object)
    }
}

/// The objects of a process that is waiting for its patches.
pub struct Scan {
    pub objects: Vec<MappedObject>,
    /// Objects that are mapped, but will be patched only after the loader.
    pub coming: Vec<MappedObject>,
    /// False while only the loader is there to be patched.
    pub is_complete: bool,
    space: SpaceId,
    mappings: Vec<Mapping>,
    requests: Vec<(u32, u64)>,
    refusals: Vec<Refusal>,
}

impl Engine {
    /// The objects of a process that is not yet attached to.
    pub fn inspect(&mut self, pid: u32) -> io::Result<Vec<MappedObject>> {
        let tid = procfs::live_thread(pid).unwrap_or(pid);
        Ok(self.files.objects_in(tid, &procfs::mappings(tid)?, &[], &mut Vec::new()))
    }

    /// The first of these objects whose code is not its file's, and the file address where.
    pub fn find_modified<'a>(
        pid: u32,
        mut objects: impl Iterator<Item = &'a MappedObject>,
    ) -> Option<(&'a MappedObject, u64)> {
        let memory = Memory::open(procfs::live_thread(pid).unwrap_or(pid));
        objects.find_map(|object| Some((object, object.first_difference(&memory)?)))
    }

    /// Begins to analyse an object's code, while its probes are being resolved.
    pub fn foresee(&mut self, object: &MappedObject, is_all_probed: bool) {
        self.definitions.placer.foresee(&object.elf, is_all_probed);
    }

    /// Has every process scanned again, because the probes have changed.
    pub fn rescan(&mut self) {
        self.spaces.values_mut().for_each(|space| space.is_stale = true);
    }

    /// Whether every process has the patches that it should.
    pub fn is_settled(&self) -> bool {
        self.spaces
            .values()
            .all(|space| space.is_gone || !space.is_stale && space.pending.is_none())
    }

    /// Whether any process is a Go program, whose preempted goroutines can be inside any window.
    pub fn runs_go(&self) -> bool {
        self.spaces.values().flat_map(Space::objects).any(|object| object.elf.is_go())
    }

    /// A process whose patches are out of date. It must be given to [`Engine::patch`].
    pub fn next_scan(&mut self) -> Option<Scan> {
        let threads = &self.threads;
        let members = |id: SpaceId| {
            threads.iter().filter(move |traced| traced.space == id && traced.ended_ns.is_none())
        };
        let is_due = |space: &Space| {
            space.is_stale && space.pending.is_none() && space.pid.is_some() && !self.leaving
        };
        let (id, space) = self.spaces.iter_mut().find(|(_, space)| is_due(space))?;
        // A main thread that has exited before the others shows no mappings.
        let with_mappings =
            |tid| Some((tid, procfs::mappings(tid).ok().filter(|mappings| !mappings.is_empty())?));
        let (tid, mappings) = members(*id)
            .map(|traced| traced.ring.thread.tid)
            .find_map(with_mappings)
            .unwrap_or_default();
        let (known, mut refusals) = (space.objects().cloned().collect::<Vec<_>>(), Vec::new());
        let mut objects = if mappings.is_empty() {
            known
        } else {
            self.files.objects_in(tid, &mappings, &known, &mut refusals)
        };

        let loader =
            (space.stage == Stage::Exec).then(|| procfs::auxiliary(tid, libc::AT_BASE)).flatten();
        let is_loader = |object: &MappedObject| {
            loader == Some(object.bias)
                && !object.is_program
                && object.elf.symbols_named("_dl_debug_state").next().is_some()
        };
        let is_complete = !objects.iter().any(is_loader);
        let coming = objects.extract_if(.., |object| !is_complete && !is_loader(object)).collect();
        space.is_stale = false;
        let requests =
            members(*id).map(|traced| (traced.ring.thread.tid, traced.request)).collect();
        Some(Scan { objects, coming, is_complete, space: *id, mappings, requests, refusals })
    }

    /// Puts in force these targets, which are given for each object of the scan.
    pub fn patch(
        &mut self,
        scan: Scan,
        targets: Vec<Arc<[Target]>>,
        ids: &mut Ids,
        out: &mut dyn Consumer,
    ) -> io::Result<()> {
        let Scan { objects, is_complete, space: id, mappings, requests, mut refusals, .. } = scan;
        let Some(space) = self.spaces.get_mut(&id) else { return Ok(()) };
        let loaded = objects
            .iter()
            .zip(targets)
            .map(|(object, targets)| Loaded { elf: object.elf.clone(), targets });
        let had_symbols = self.definitions.names_code();
        let all_sites = self.definitions.place(&loaded.collect::<Vec<_>>(), ids, out)?;

        let (mut free, mut edit, mut placed) =
            (AddressSpace::new(&mappings), Edit::default(), Vec::new());
        // Goroutines move between threads, so a thread's gate says nothing about them.
        let gated = self.config.gated && !objects.iter().any(|object| object.elf.is_go());
        for (object, sites) in objects.into_iter().zip(all_sites) {
            let before = space.placed.iter().find(|placed| placed.object.is(&object));
            if let Some(pid) = space.pid.filter(|_| before.is_none() || !had_symbols) {
                self.definitions.map(&object, pid, out)?;
            }
            space.moves_stacks |= before.is_none() && moves_stacks(&object);
            let mut arena = None;
            if let Some(before) = before.filter(|before| Arc::ptr_eq(&before.sites, &sites)) {
                arena = before.arena;
            } else if !sites.points.is_empty() {
                let setting = Setting {
                    bias: object.bias,
                    header: space.header,
                    ring_bytes: self.config.ring_bytes,
                    gated,
                };
                match arena::lay_out(&sites, &object.range(), setting, &mut free) {
                    Ok(plan) => {
                        arena = Some(plan.base);
                        edit.add.push(plan.into());
                    }
                    Err(why) => {
                        refusals.push(object.refusal(None, Reason::NoRoom, &why, UPROBE_REMEDY))
                    }
                }
            }
            placed.push(Placed { object, sites, arena });
        }
        let is_kept = |base: &u64| placed.iter().any(|placed| placed.arena == Some(*base));
        edit.remove = space
            .placed
            .iter()
            .filter_map(|placed| placed.arena)
            .filter(|base| !is_kept(base))
            .collect();

        // After an exec the keeper holds the process until it is sent an edit, however empty.
        let needs_keeper =
            space.stage == Stage::Exec || !edit.add.is_empty() || !edit.remove.is_empty();
        space.pending = Some(Pending { placed, requests });
        refusals.into_iter().try_for_each(|refusal| self.definitions.refuse(refusal, out))?;
        if needs_keeper {
            self.keeper.send(&Request::Apply(id, edit));
        } else {
            self.on_applied(id, Applied::Done { changed: Vec::new(), busy: Vec::new() }, out)?;
        }
        if is_complete && std::mem::take(&mut self.drops_later) {
            self.keeper.send(&Request::StartDropping);
        }
        Ok(())
    }

    pub(crate) fn on_applied(
        &mut self,
        id: SpaceId,
        applied: Applied,
        out: &mut dyn Consumer,
    ) -> io::Result<()> {
        let Some(space) = self.spaces.get_mut(&id) else { return Ok(()) };
        let Some(Pending { placed, requests }) = space.pending.take() else { return Ok(()) };
        let mut refusals = Vec::new();
        match applied {
            Applied::Done { changed, busy } => {
                let changed = changed
                    .into_iter()
                    .map(|at| (at, Reason::CodeModified, "its code in memory is not its file's"));
                let busy = busy.into_iter().map(|at| {
                    (at, Reason::UnsafeToProbe, "a signal handler was to return into it")
                });
                for (address, reason, why) in changed.chain(busy) {
                    let object = placed
                        .iter()
                        .map(|placed| &placed.object)
                        .find(|object| object.range().contains(&address));
                    refusals.extend(
                        object.map(|object| {
                            object.refusal(Some(address), reason, why, UPROBE_REMEDY)
                        }),
                    );
                }
                space.is_stale |= space.stage == Stage::Attach;
                (space.placed, space.stage, space.failures) = (placed, Stage::Running, 0);
            }
            Applied::Failed(_) if space.failures + 1 < ATTEMPTS => {
                (space.is_stale, space.failures) = (true, space.failures + 1);
                return Ok(());
            }
            Applied::Failed(why) => {
                let is_new = |new: &&Placed| {
                    new.arena.is_some() && space.placed.iter().all(|old| old.arena != new.arena)
                };
                let why = format!("its stubs cannot be put in the process: {why}");
                let refuse = |new: &Placed| {
                    new.object.refusal(None, Reason::Permission, &why, UPROBE_REMEDY)
                };
                refusals.extend(placed.iter().filter(is_new).map(refuse));
            }
        }
        for traced in self.threads.iter().filter(|traced| traced.space == id) {
            let request = requests
                .iter()
                .find(|(tid, request)| *tid == traced.ring.thread.tid && *request != 0);
            request.inspect(|(_, request)| traced.block().answer(*request));
        }
        refusals.into_iter().try_for_each(|refusal| self.definitions.refuse(refusal, out))
    }
}

const UPROBE_REMEDY: &str = "use --engine uprobe, which needs root";

fn moves_stacks(object: &MappedObject) -> bool {
    let imports =
        || object.elf.imports().iter().any(|import| STACK_SWITCHES.contains(&import.name.as_str()));
    let defines =
        || STACK_SWITCHES.iter().any(|name| object.elf.symbols_named(name).next().is_some());
    object.elf.is_go() || imports() || object.is_program && defines()
}
