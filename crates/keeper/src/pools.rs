//! The pools of all spaces, and which of their slots are free.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use callscope_contract::{Block, Header};
use callscope_sys::shared::DeadManList;
use rustc_hash::FxHashMap;

use crate::pool::Pool;
use crate::protocol::{PoolId, Slot};

const _: () = assert!(std::mem::offset_of!(Header, dead_man) as u64 == DeadManList::WORD);

struct Entry {
    pool: Pool,
    slots: u32,
    /// The slots below this have been used, and the file covers them.
    used: u32,
    free: Vec<u32>,
    /// How many spaces have it mapped.
    users: u32,
    /// Stubs read its header, so the kernel must mark that when the keeper dies.
    is_first: bool,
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

    /// Adds a pool that one space has mapped.
    pub fn add(&mut self, pool: Pool, slots: u32, is_first: bool) -> PoolId {
        let id = self.next;
        self.next += 1;
        self.entries
            .insert(id, Entry { pool, slots, used: 1, free: Vec::new(), users: 1, is_first });
        if is_first {
            self.list_headers();
        }
        id
    }

    /// Notes that one more space has a pool.
    pub fn share(&mut self, id: PoolId) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.users += 1;
        }
    }

    /// Notes that one space fewer has a pool. Returns whether that was the last.
    pub fn unshare(&mut self, id: PoolId) -> bool {
        let Some(entry) = self.entries.get_mut(&id) else { return false };
        entry.users -= 1;
        if entry.users > 0 {
            return false;
        }
        // It stays mapped until it is off the kernel's list.
        if let Some(entry) = self.entries.remove(&id)
            && entry.is_first
        {
            entry.pool.header().dead_man.store(Header::DIED.into(), Relaxed);
            self.list_headers();
        }
        true
    }

    pub fn get(&self, id: PoolId) -> Option<&Pool> {
        self.entries.get(&id).map(|entry| &entry.pool)
    }

    pub fn block(&self, slot: Slot) -> Option<&Block> {
        self.get(slot.pool).map(|pool| pool.block(slot.index))
    }

    /// The part of a pool that its file covers.
    pub fn used_words(&self, id: PoolId) -> Option<&[AtomicU64]> {
        let Entry { pool, used, .. } = self.entries.get(&id)?;
        Some(&pool.memory.words()[..pool.geometry.offset_of(*used) as usize / 8])
    }

    /// A slot that is all zeros, unless the pool is full.
    pub fn take_slot(&mut self, id: PoolId) -> io::Result<Option<Slot>> {
        let Some(entry) = self.entries.get_mut(&id) else { return Ok(None) };
        // The file grows only as needed, so that `mlockall` in the target cannot fill the pool.
        if entry.free.is_empty() && entry.used < entry.slots {
            entry.pool.file.set_len(entry.pool.geometry.offset_of(entry.used + 1))?;
            entry.free.push(entry.used);
            entry.used += 1;
        }
        Ok(entry.free.pop().map(|index| Slot { pool: id, index }))
    }

    pub fn release(&mut self, slot: Slot) {
        if let Some(entry) = self.entries.get_mut(&slot.pool) {
            entry.free.push(slot.index);
        }
    }

    fn list_headers(&self) {
        let firsts = self.entries.values().filter(|entry| entry.is_first);
        self.dead_man.set(firsts.map(|entry| &entry.pool.memory));
    }
}
