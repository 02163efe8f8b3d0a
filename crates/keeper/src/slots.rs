//! Making pools inside the target, and giving each thread a slot of one.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::Relaxed;

use callscope_sys::procfs::{self, Status};
use callscope_sys::ptrace::Tracee;
use callscope_sys::shared::DeadManList;
use rustc_hash::FxHashMap;
use rustix::fs::SealFlags;

use crate::inject::Injection;
use crate::layout::{block, header};
use crate::pool::{Block, Pool};
use crate::protocol::{self, Event, PoolId, Slot, SpaceId};
use crate::state::{Keeper, gone};

/// A pool costs the target only address space until it is used, but that may be limited too.
const POOL_BYTES: u64 = 256 << 20;
const MIN_SLOTS: u64 = 4;
/// With the front end stalled, slots are not released. This bounds what that can cost.
const MAX_POOLS_IN_SPACE: usize = 256;

struct Entry {
    pool: Pool,
    slots: u32,
    /// The slots below this have been used, and the file covers them.
    used: u32,
    free: Vec<u32>,
}

pub struct Pools {
    entries: FxHashMap<PoolId, Entry>,
    next: PoolId,
    dead_man: DeadManList,
}

impl Pools {
    pub fn new() -> io::Result<Pools> {
        Ok(Pools { entries: FxHashMap::default(), next: 0, dead_man: DeadManList::register()? })
    }

    pub fn get(&self, id: PoolId) -> Option<&Pool> {
        self.entries.get(&id).map(|entry| &entry.pool)
    }

    pub fn block(&self, slot: Slot) -> Option<Block<'_>> {
        self.get(slot.pool).map(|pool| pool.block(slot.index))
    }

    pub fn release(&mut self, slot: Slot) {
        if let Some(entry) = self.entries.get_mut(&slot.pool) {
            entry.free.push(slot.index);
        }
    }

    /// The size of a pool's mapping.
    pub fn bytes(&self, id: PoolId) -> u64 {
        self.entries.get(&id).map_or(0, |entry| Pool::offset_of(entry.pool.ring_bytes, entry.slots))
    }

    /// How much of that mapping its file covers.
    pub fn used_bytes(&self, id: PoolId) -> u64 {
        self.entries.get(&id).map_or(0, |entry| Pool::offset_of(entry.pool.ring_bytes, entry.used))
    }

    fn take_slot(&mut self, id: PoolId) -> Option<Slot> {
        let entry = self.entries.get_mut(&id)?;
        // The file grows only as needed, so that `mlockall` in the target cannot fill the pool.
        if entry.free.is_empty() && entry.used < entry.slots {
            entry.pool.file.set_len(Pool::offset_of(entry.pool.ring_bytes, entry.used + 1)).ok()?;
            entry.free.push(entry.used);
            entry.used += 1;
        }
        entry.free.pop().map(|index| Slot { pool: id, index })
    }

    fn relist(&self) {
        self.dead_man.set(self.entries.values().map(|entry| &entry.pool.memory));
    }
}

impl Keeper {
    /// Maps a new pool into the space, through a stopped task of it. Returns its address.
    pub fn add_pool(&mut self, space: SpaceId, tid: u32) -> io::Result<u64> {
        let ring_bytes = self.config.ring_bytes;
        let budget =
            procfs::address_space_limit(tid).map_or(POOL_BYTES, |limit| POOL_BYTES.min(limit / 32));
        let slots = (budget / ring_bytes).max(MIN_SLOTS) as u32;
        let sandboxed = Status::of(tid)?.is_sandboxed();
        let (pool, address) =
            self.inject(tid, sandboxed, |injection| map_pool(injection, tid, ring_bytes, slots))?;
        pool.header(header::SANDBOXED).store(sandboxed.into(), Relaxed);

        // The ring of slot 0 is always full.
        let overflow = pool.block(0);
        overflow.set(block::HEAD, 1 << 62);
        self.prepare(overflow, address + header::SIZE);
        overflow.set(block::DROPS, 1);

        let id = self.pools.next;
        self.channel.send(
            &protocol::encode(&Event::Pool { id, slots }),
            Some(pool.file.try_clone()?.into()),
        );
        self.pools.next += 1;
        self.pools.entries.insert(id, Entry { pool, slots, used: 1, free: Vec::new() });
        self.pools.relist();
        self.space(space)?.pools.push((id, address));
        Ok(address)
    }

    /// Forgets the pools that no space has any more.
    pub fn drop_unused_pools(&mut self, candidates: &[(PoolId, u64)]) {
        for (id, _) in candidates {
            let in_use =
                self.spaces.values().any(|space| space.pools.iter().any(|(pool, _)| pool == id));
            if let Some(entry) = (!in_use).then(|| self.pools.entries.remove(id)).flatten() {
                entry.pool.header(header::DEAD_MAN).store(header::DIED.into(), Relaxed);
                self.pools.relist();
                self.tell(&Event::PoolGone(*id));
            }
        }
    }

    /// Points a stopped task's GS at a block of its own, and reports the task. A forked child goes
    /// on inside the triggers that its parent's block has open.
    pub fn give_block(&mut self, tid: u32, parent: Option<Slot>) -> io::Result<()> {
        let (pid, space) =
            self.task(tid).and_then(|task| Ok((task.pid, task.space.ok_or_else(gone)?)))?;
        let (slot, pool_address) = self.find_slot(space, tid)?;
        let address = pool_address + Pool::offset_of(self.config.ring_bytes, slot.index);
        let own = self.pools.block(slot).filter(|_| slot.index != 0);
        own.inspect(|own| self.prepare(*own, address));
        let parent =
            parent.filter(|_| self.config.gated).and_then(|parent| self.pools.block(parent));
        let trigger = own.zip(parent).and_then(|(own, parent)| {
            let open = parent.get(block::OPEN) & 0xff;
            (1..=open)
                .map(|index| block::TRIGGERS + 8 * index)
                .for_each(|at| own.set(at, parent.get(at)));
            own.set(block::OPEN, open);
            own.outermost_trigger()
        });
        let comm = procfs::comm(tid).unwrap_or_default();
        self.task(tid)?.block = Some((slot, address));
        self.tell(&Event::Started { pid, tid, space, slot, comm, trigger });

        let mut registers = Tracee(tid).registers()?;
        registers.gs_base = address;
        Tracee(tid).set_registers(&registers)
    }

    pub fn start_dropping(&mut self) {
        self.config.drops = true;
        let blocks = self.tasks.values().filter_map(|task| self.pools.block(task.block?.0));
        blocks.for_each(|own| own.set(block::DROPS, 1));
    }

    /// A free slot and its pool's address, or failing that the slot that counts all as lost.
    fn find_slot(&mut self, space: SpaceId, tid: u32) -> io::Result<(Slot, u64)> {
        let mut grown = false;
        loop {
            let pools = self.space(space)?.pools.clone();
            let free =
                pools.iter().find_map(|(id, address)| Some((self.pools.take_slot(*id)?, *address)));
            if let Some(found) = free {
                return Ok(found);
            }
            if grown || pools.len() >= MAX_POOLS_IN_SPACE || self.add_pool(space, tid).is_err() {
                let (pool, address) = *pools.first().ok_or_else(gone)?;
                return Ok((Slot { pool, index: 0 }, address));
            }
            grown = true;
        }
    }

    /// Fills in a block that is all zeros.
    fn prepare(&self, own: Block<'_>, address: u64) {
        own.set(block::MAGIC, block::MAGIC_WORD);
        own.set(block::ADDRESS, address);
        own.set(block::OPEN, (!self.config.gated).into());
        own.set(block::DROPS, self.config.drops.into());
    }
}

/// The target makes the file itself, so that this works across mount namespaces and users.
fn map_pool(
    injection: &mut Injection<'_>,
    tid: u32,
    ring_bytes: u64,
    slots: u32,
) -> io::Result<(Pool, u64)> {
    let flags = u64::from(libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING);
    let descriptor = injection.call(libc::SYS_memfd_create, &[injection.name_address(), flags])?;
    let mut map = || {
        let file =
            File::options().read(true).write(true).open(format!("/proc/{tid}/fd/{descriptor}"))?;
        file.set_len(Pool::offset_of(ring_bytes, 1))?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        let pool = Pool::map(file, ring_bytes, slots)?;
        let (access, length) =
            ((libc::PROT_READ | libc::PROT_WRITE) as u64, Pool::offset_of(ring_bytes, slots));
        let address = injection
            .call(libc::SYS_mmap, &[0, length, access, libc::MAP_SHARED as u64, descriptor, 0])?;
        injection.call(libc::SYS_madvise, &[address, length, libc::MADV_DONTDUMP as u64])?;
        Ok((pool, address))
    };
    let mapped = map();
    injection.call(libc::SYS_close, &[descriptor])?;
    mapped
}
