//! The memory of a thread that is being stepped.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use callscope_model::Address;
use callscope_sys::memory::Memory;

use crate::arch::SteppedMemory;

pub struct ThreadMemory<'a> {
    tid: u32,
    memory: &'a Memory,
    /// Each pool with its address in the target, to be reached directly.
    pools: Vec<(Address, &'a [AtomicU64])>,
    /// Stands in for the stack where a stub finds none. Outside its pools, a stub writes nowhere
    /// else, and nothing that it leaves there matters afterwards.
    spare_stack: BTreeMap<Address, u8>,
    is_in_stub: bool,
}

impl<'a> ThreadMemory<'a> {
    pub fn new(tid: u32, memory: &'a Memory, pools: Vec<(Address, &'a [AtomicU64])>) -> Self {
        ThreadMemory { tid, memory, pools, spare_stack: BTreeMap::new(), is_in_stub: false }
    }

    /// Says whose the next instruction is.
    pub fn set_in_stub(&mut self, is_in_stub: bool) {
        self.is_in_stub = is_in_stub;
        if !is_in_stub {
            self.spare_stack.clear();
        }
    }

    /// If so, the real thread cannot take over until the stub has ended.
    pub fn uses_spare_stack(&self) -> bool {
        !self.spare_stack.is_empty()
    }

    /// The words of a pool that hold these bytes, and where in the first they start.
    fn pool_words(&self, address: Address, length: usize) -> Option<(&'a [AtomicU64], usize)> {
        self.pools.iter().find_map(|(base, words)| {
            let start = address.beyond(*base)? as usize;
            let end = start.checked_add(length)?;
            Some((words.get(start / 8..end.div_ceil(8))?, start % 8))
        })
    }

    fn spare_bytes(&self, address: Address, length: usize) -> Option<Vec<u8>> {
        (0..length as u64).map(|index| self.spare_stack.get(&(address + index)).copied()).collect()
    }
}

impl SteppedMemory for ThreadMemory<'_> {
    fn read(&mut self, address: Address, bytes: &mut [u8]) -> bool {
        if let Some((words, skip)) = self.pool_words(address, bytes.len()) {
            let all = words.iter().flat_map(|word| word.load(Acquire).to_le_bytes());
            for (to, from) in bytes.iter_mut().zip(all.skip(skip)) {
                *to = from;
            }
            true
        } else if let Some(spare) = self.spare_bytes(address, bytes.len()) {
            bytes.copy_from_slice(&spare);
            true
        } else {
            self.memory.read_as(self.tid, address, bytes).is_ok()
        }
    }

    fn write(&mut self, address: Address, bytes: &[u8]) -> bool {
        if let Some((words, mut skip)) = self.pool_words(address, bytes.len()) {
            let mut bytes = bytes.iter();
            for word in words {
                let mut value = word.load(Acquire).to_le_bytes();
                for (to, from) in value[skip..].iter_mut().zip(&mut bytes) {
                    *to = *from;
                }
                word.store(u64::from_le_bytes(value), Release);
                skip = 0;
            }
            return true;
        }
        if !self.uses_spare_stack() && self.memory.write_as(self.tid, address, bytes).is_ok() {
            return true;
        }
        if self.is_in_stub {
            for (index, byte) in (0..).zip(bytes) {
                self.spare_stack.insert(address + index, *byte);
            }
        }
        self.is_in_stub
    }

    fn needs_commit(&self, address: Address, length: usize) -> bool {
        !self.uses_spare_stack() && self.pool_words(address, length).is_none()
    }
}
