//! Making pools inside the target, and giving each thread a slot of one.
//!
//! A space starts with room for the threads that it has, and that room is doubled when it runs out.

use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;

use callscope_contract::{Block, Geometry};
use callscope_model::Address;
use callscope_sys::procfs::{self, Status};
use rustix::fs::SealFlags;

use crate::arch;
use crate::error::{Error, Result};
use crate::inject::{IfFiltered, Injection, inject};
use crate::pool::Pool;
use crate::protocol::{Config, Event, Slot, Started};
use crate::space::{MappedPool, Space};
use crate::task::OwnSlot;
use crate::tools::Tools;

/// The most that one pool's rings take, unless one ring is larger.
const LARGEST_POOL: u64 = 256 << 20;
/// A flight recorder's rings are large and mostly untouched, so a pool has this many of any size.
const FLIGHT_RINGS: u64 = 128;
/// With the front end stalled, slots are not released. This bounds what that can cost.
const MAX_POOLS_IN_SPACE: usize = 264;

/// Maps a pool with up to this many rings, through a stopped task. Returns its address.
pub fn add_pool(space: &mut Space, tools: &mut Tools, tid: u32, rings: u64) -> Result<Address> {
    if space.added.pools.len() >= MAX_POOLS_IN_SPACE {
        return Err(Error::failed("it has as many pools as a process may have"));
    }
    let geometry = tools.config.geometry();
    let budget = match procfs::address_space_limit(tid) {
        Some(limit) => LARGEST_POOL.min(limit / 32),
        None if tools.config.keeps.is_some() => FLIGHT_RINGS * geometry.ring_bytes,
        None => LARGEST_POOL,
    };
    let rings = rings.min(budget / geometry.ring_bytes).max(1);
    let slots = rings as u32 + 1;
    let (pool, address) = inject(space, &tools.signals, tid, IfFiltered::Refuse, |injection| {
        map_pool(injection, tid, geometry, slots)
    })?;
    log::debug!("process {}: mapped buffers for {rings} threads at {address:#x}", space.pid());

    let is_first = space.added.pools.is_empty();
    if is_first {
        pool.header().sandboxed.store(Status::of(tid)?.is_sandboxed().into(), Relaxed);
    }
    // To its stubs, slot 0 has a ring that is always full.
    let overflow = pool.block(0);
    prepare(overflow, address + geometry.offset_of(0), Config { drops: true, ..tools.config });
    overflow.cursor.store(1 << 62, Relaxed);

    let descriptor = pool.file.try_clone()?.into();
    let id = tools.pools.add(pool, slots, is_first);
    tools.link.tell_with(&Event::Pool { id, slots }, Some(descriptor));
    let range = address..address + geometry.offset_of(slots);
    space.added.pools.push(MappedPool { id, range, rings });
    Ok(address)
}

/// Adds as many rings as the space has. Without them it loses only records, which are counted.
pub fn grow(space: &mut Space, tools: &mut Tools, tid: u32) -> Result {
    let rings = space.added.pools.iter().map(|pool| pool.rings).sum();
    try_to_add(space, tools, tid, rings)
}

/// Adds all the rings that one pool can hold.
pub fn reserve(space: &mut Space, tools: &mut Tools) -> Result {
    try_to_add(space, tools, space.injector()?, u64::MAX)
}

fn try_to_add(space: &mut Space, tools: &mut Tools, tid: u32, rings: u64) -> Result {
    match add_pool(space, tools, tid, rings) {
        Err(Error::Failed(why)) => {
            log::info!("process {}: no more buffers can be mapped: {why}", space.pid());
            Ok(())
        }
        other => other.map(drop),
    }
}

/// Points a stopped task at a block of its own, and reports the task. A forked child goes on inside
/// the triggers that its `parent`'s block has open.
pub fn give(space: &mut Space, tools: &mut Tools, tid: u32, parent: Option<Slot>) -> Result {
    let own = find_slot(space, tools, tid)?;
    let mut trigger = None;
    if own.slot.index != 0 {
        let block = tools.pools.block(own.slot).ok_or(Error::Bug("a new slot has no pool"))?;
        prepare(block, own.block, tools.config);
        block.counters.store(tools.config.geometry().counters, Relaxed);
        if tools.config.gated
            && let Some(parent) = parent.and_then(|slot| tools.pools.block(slot))
        {
            trigger = inherit_triggers(block, parent);
        }
    }
    let task = space.task(tid)?;
    task.own = Some(own);
    let pid = task.pid;
    if let Some(block) = tools.pools.block(own.slot) {
        block.pid.store(pid.into(), Relaxed);
        block.tid.store(tid.into(), Relaxed);
    }
    let comm = procfs::comm(tid).unwrap_or_default();
    let started = Started { pid, tid, space: space.id, slot: own.slot, comm, trigger };
    tools.link.tell(&Event::Started(started));
    Ok(arch::set_block_pointer(tid, &space.memory, own.block)?)
}

/// Slot 0 of the space's first pool, in which all records are counted as lost.
pub fn overflow_slot(space: &Space, tools: &Tools) -> Result<OwnSlot> {
    let first = space.added.pools.first().ok_or(Error::Bug("a traced space has no pool"))?;
    Ok(own_slot(first, Slot { pool: first.id, index: 0 }, tools.config))
}

/// Has the threads of a space drop records where they would have waited.
pub fn start_dropping(space: &Space, tools: &Tools) {
    for task in space.tasks.values() {
        if let Some(block) = task.own.and_then(|own| tools.pools.block(own.slot)) {
            block.drops.store(1, Relaxed);
        }
    }
}

fn find_slot(space: &mut Space, tools: &mut Tools, tid: u32) -> Result<OwnSlot> {
    if let Some(own) = take_free_slot(space, tools) {
        return Ok(own);
    }
    if space.tasks.len() == 1 {
        // A forked child, which will probably call exec or exit.
        try_to_add(space, tools, tid, 1)?;
    } else {
        grow(space, tools, tid)?;
    }
    match take_free_slot(space, tools) {
        Some(own) => Ok(own),
        None => overflow_slot(space, tools),
    }
}

fn take_free_slot(space: &Space, tools: &mut Tools) -> Option<OwnSlot> {
    for pool in &space.added.pools {
        match tools.pools.take_slot(pool.id) {
            Ok(Some(slot)) => return Some(own_slot(pool, slot, tools.config)),
            Ok(None) => {}
            Err(error) => log::info!("process {}: cannot extend a pool: {error}", space.pid()),
        }
    }
    None
}

fn own_slot(pool: &MappedPool, slot: Slot, config: Config) -> OwnSlot {
    OwnSlot { slot, block: pool.range.start + config.geometry().offset_of(slot.index) }
}

/// Fills in a block that is all zeros.
fn prepare(block: &Block, address: Address, config: Config) {
    block.magic.store(Block::MAGIC, Relaxed);
    block.address.store(address.0, Relaxed);
    block.open.store((!config.gated).into(), Relaxed);
    block.drops.store(config.drops.into(), Relaxed);
}

/// Returns the stack pointer of the outermost.
fn inherit_triggers(child: &Block, parent: &Block) -> Option<Address> {
    let open = parent.open_triggers();
    child.open.store(open.len() as u64, Relaxed);
    for (to, from) in child.open_triggers().iter().zip(open) {
        to.store(from.load(Relaxed), Relaxed);
    }
    open.first().map(|outermost| Address(outermost.load(Relaxed)))
}

/// The target makes the file itself, so that this works across mount namespaces and users.
fn map_pool(
    injection: &mut Injection<'_>,
    tid: u32,
    geometry: Geometry,
    slots: u32,
) -> Result<(Pool, Address)> {
    let flags = u64::from(libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING);
    let descriptor = injection.call(libc::SYS_memfd_create, &[injection.name().0, flags])?;
    let mut map = || {
        let path = format!("/proc/{tid}/fd/{descriptor}");
        let file = File::options().read(true).write(true).open(path)?;
        file.set_len(geometry.offset_of(1))?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK).map_err(Error::failed)?;
        let pool = Pool::map(file, geometry, slots)?;
        let length = geometry.offset_of(slots);
        let access = (libc::PROT_READ | libc::PROT_WRITE) as u64;
        let sharing = libc::MAP_SHARED as u64;
        let address =
            injection.call(libc::SYS_mmap, &[0, length, access, sharing, descriptor, 0])?;
        injection.call(libc::SYS_madvise, &[address, length, libc::MADV_DONTDUMP as u64])?;
        Ok((pool, Address(address)))
    };
    let mapped = map();
    injection.call(libc::SYS_close, &[descriptor])?;
    mapped
}
