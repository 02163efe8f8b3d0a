//! Keeping each address space's patches in step with its objects and with the probes in force.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use callscope_contract::Setting;
use callscope_keeper::protocol::{Applied, Config, Edit, Instance, Request, SpaceId};
use callscope_model::{Bias, Consumer, FileAddress, Ids, Reason, Refusal};
use callscope_sites::{ObjectSites, Placement, Placer};
use callscope_sys::memory::Memory;
use callscope_sys::procfs::{self, Mapping};

use crate::arena::AddressSpace;
use crate::engine::Engine;
use crate::misses::{self, UPROBE_REMEDY};
use crate::scan::Scan;
use crate::space::{Pending, Placed, Reserve, Space, Stage};
use callscope_mapped::MappedObject;

/// The target may map something where an arena was about to go, so a failure is tried again.
const ATTEMPTS: u32 = 3;
/// A program that imports one of these may resume a stack on another thread.
const STACK_SWITCHES: [&str; 3] = ["makecontext", "swapcontext", "jump_fcontext"];

impl Engine {
    /// The objects of a process that is not yet attached to.
    pub fn inspect(&mut self, pid: u32) -> io::Result<Vec<MappedObject>> {
        let tid = procfs::live_thread(pid).unwrap_or(pid);
        Ok(self.files.objects_in(tid, &procfs::mappings(tid)?, &[], &mut Vec::new()))
    }

    /// The first of these objects whose code is not its file's, and where.
    pub fn find_modified<'a>(
        pid: u32,
        mut objects: impl Iterator<Item = &'a MappedObject>,
    ) -> Option<(&'a MappedObject, FileAddress)> {
        let memory = Memory::open(procfs::live_thread(pid).unwrap_or(pid));
        objects.find_map(|object| Some((object, object.first_difference(&memory)?)))
    }

    /// Has every process scanned again, because the probes have changed.
    pub fn rescan(&mut self) {
        // What stubs remember may have gone stale while a hook was not in place.
        for shared in self.pools.values() {
            shared.pool.header().unmaps.fetch_add(1, Relaxed);
        }
        for space in self.spaces.values_mut() {
            space.is_stale = true;
        }
    }

    /// Whether every process has the patches that it should.
    pub fn is_settled(&self) -> bool {
        let is_behind = |space: &Space| space.is_stale || space.pending.is_some();
        !self.spaces.values().any(|space| space.is_followed() && is_behind(space))
    }

    /// Whether any process is a Go program, whose preempted goroutines can be inside any window.
    pub fn runs_go(&self) -> bool {
        self.spaces.values().flat_map(Space::objects).any(|object| object.elf.is_go())
    }

    /// A process whose patches are out of date. It must be given to [`Engine::patch`].
    pub fn next_scan(&mut self) -> Option<Scan> {
        if self.leaving {
            return None;
        }
        let is_due =
            |space: &Space| space.is_stale && space.pending.is_none() && space.pid.is_some();
        let (id, space) = self.spaces.iter_mut().find(|(_, space)| is_due(space))?;
        space.is_stale = false;
        Some(Scan::of(*id, space, &self.threads, &mut self.files))
    }

    /// What finds the sites for a process's targets.
    pub fn placer(&mut self) -> &mut Placer {
        &mut self.definitions.placer
    }

    /// Puts in force the placement of a scan's objects.
    pub fn patch(
        &mut self,
        scan: Scan,
        placement: Placement,
        ids: &mut Ids,
        out: &mut dyn Consumer,
    ) -> io::Result<()> {
        let Scan { objects, is_complete, space: id, mappings, demands, mut refusals, .. } = scan;
        let had_symbols = self.definitions.names_code();
        let sites = self.definitions.define(placement, out)?;
        let wanted = objects.iter().cloned().zip(sites).collect();
        let (placed, is_sent) = self.send_edit(id, wanted, &mappings, &mut refusals);

        // Symbols take a while to read, and the keeper is writing the patches meanwhile.
        let Some(space) = self.spaces.get_mut(&id) else { return Ok(()) };
        for object in &objects {
            self.definitions.define_object(&object.elf, ids, out)?;
            let is_new = !space.placed.iter().any(|placed| placed.object.is(object));
            if let Some(pid) = space.pid
                && (is_new || !had_symbols)
            {
                self.definitions.map(object, pid, out)?;
            }
            space.moves_stacks |= is_new && moves_stacks(object);
        }
        space.pending = Some(Pending { placed, demands });
        self.definitions.refuse_all(refusals, out)?;
        if !is_sent {
            self.on_applied(id, Applied::Done(Vec::new()), out)?;
        }
        if is_complete && std::mem::take(&mut self.drops_later) {
            self.keeper.send(&Request::StartDropping);
        }
        Ok(())
    }

    /// Has the keeper give each object these sites. Returns what will then be in place, and whether
    /// the keeper has anything to do.
    fn send_edit(
        &mut self,
        id: SpaceId,
        wanted: Vec<(MappedObject, Arc<ObjectSites>)>,
        mappings: &[Mapping],
        refusals: &mut Vec<Refusal>,
    ) -> (Vec<Placed>, bool) {
        let Some(space) = self.spaces.get_mut(&id) else { return (Vec::new(), false) };
        // Goroutines move between threads, so a thread's gate says nothing about them.
        let gated = self.config.gated && !wanted.iter().any(|(object, _)| object.elf.is_go());
        let config = Config { gated, ..self.config };
        let mut free = AddressSpace::new(mappings);
        let instance = |object: &MappedObject, sites: &Arc<ObjectSites>| {
            let setting = Setting {
                bias: Bias(object.bias),
                header: space.header,
                ring_bytes: config.ring_bytes,
                notes_chunks: config.keeps.is_some(),
            };
            self.templates.instance(object, sites, setting, config, &mut free, &mut self.keeper)
        };
        let (mut edit, placed) = plan_edit(space, wanted, instance, refusals);
        // The loader's first sites give way in every process, and are wanted again in the next.
        if space.placed.len() > 1 {
            let is_gone = |old: &&Placed| old.arena.is_some_and(|it| edit.remove.contains(&it));
            space.placed.iter().filter(is_gone).for_each(|old| self.templates.retire(&old.sites));
        }
        if space.reserve == Reserve::Wanted {
            space.reserve = Reserve::Made;
            edit.reserve = true;
        }
        // After an exec the keeper holds the process until it is sent an edit, however empty.
        let is_empty = edit.add.is_empty() && edit.remove.is_empty() && !edit.reserve;
        let needs_keeper = space.stage == Stage::Exec || !is_empty;
        if needs_keeper {
            self.keeper.send(&Request::Apply(id, edit));
        }
        self.templates.trim(&mut self.keeper);
        self.keeper.deliver();
        (placed, needs_keeper)
    }

    pub(crate) fn on_applied(
        &mut self,
        id: SpaceId,
        applied: Applied,
        out: &mut dyn Consumer,
    ) -> io::Result<()> {
        let Some(space) = self.spaces.get_mut(&id) else { return Ok(()) };
        let Some(Pending { placed, demands }) = space.pending.take() else { return Ok(()) };
        let refusals = match applied {
            Applied::Done(left_out) => {
                space.is_stale |= space.stage == Stage::Attach;
                if space.is_followed() {
                    space.stage = Stage::Running;
                }
                space.placed = placed;
                space.failures = 0;
                misses::of_patches(&space.placed, &left_out)
            }
            Applied::Failed(_) if space.failures + 1 < ATTEMPTS => {
                space.is_stale = true;
                space.failures += 1;
                return Ok(());
            }
            Applied::Failed(why) => {
                let why = format!("its stubs cannot be put in the process: {why}");
                let is_new = |new: &&Placed| {
                    new.arena.is_some() && space.placed.iter().all(|old| old.arena != new.arena)
                };
                let new = placed.iter().filter(is_new).map(|new| &new.object);
                new.map(|new| new.refusal(None, Reason::Permission, &why, UPROBE_REMEDY)).collect()
            }
        };
        for traced in self.threads.in_space(id) {
            if let Some(request) = demands.get(&traced.id().tid) {
                traced.answer(*request);
            }
        }
        self.definitions.refuse_all(refusals, out)
    }
}

/// The edit that gives each object these sites, and what will then be in place.
fn plan_edit(
    space: &Space,
    wanted: Vec<(MappedObject, Arc<ObjectSites>)>,
    mut instance: impl FnMut(&MappedObject, &Arc<ObjectSites>) -> Result<Instance, String>,
    refusals: &mut Vec<Refusal>,
) -> (Edit, Vec<Placed>) {
    let mut edit = Edit { remove: Vec::new(), add: Vec::new(), reserve: false };
    let mut placed = Vec::new();
    for (object, sites) in wanted {
        let is_same = |old: &&Placed| old.object.is(&object) && Arc::ptr_eq(&old.sites, &sites);
        let mut arena = None;
        if let Some(old) = space.placed.iter().find(is_same) {
            arena = old.arena;
        } else if !sites.points.is_empty() {
            match instance(&object, &sites) {
                Ok(instance) => {
                    arena = Some(instance.base);
                    edit.add.push(instance);
                }
                Err(why) => {
                    refusals.push(object.refusal(None, Reason::NoRoom, &why, UPROBE_REMEDY))
                }
            }
        }
        placed.push(Placed { object, sites, arena });
    }
    for base in space.placed.iter().filter_map(|old| old.arena) {
        if !placed.iter().any(|new| new.arena == Some(base)) {
            edit.remove.push(base);
        }
    }
    (edit, placed)
}

fn moves_stacks(object: &MappedObject) -> bool {
    let elf = &object.elf;
    let imports = || elf.imports().iter().any(|it| STACK_SWITCHES.contains(&it.name.as_str()));
    let defines = || STACK_SWITCHES.iter().any(|name| elf.symbols_named(name).next().is_some());
    elf.is_go() || imports() || (object.is_program && defines())
}
