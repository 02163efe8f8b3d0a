//! Runs generated code on the processor itself.
#![allow(unsafe_code)]

use memmap2::{Mmap, MmapMut};

use crate::program::CODE;

const MEMORY: usize = 0x4_0000;
const LOG_ENTRIES: usize = 1 << 22;
const SEEDS: [u32; 4] = [0, 1, 0x9e37_79b9, 0xdead_beef];

/// What a program did.
#[derive(Debug, PartialEq, Eq)]
pub struct Effect {
    /// Its scratch word and checksum, and the sum of the return addresses that it read.
    pub results: Vec<[u64; 2]>,
    /// Each spot that was logged, with the depth of the stack there.
    pub log: Vec<(u32, u32)>,
}

/// Memory that stays at one address.
pub struct Machine(Mmap);

impl Machine {
    pub fn new() -> Machine {
        Machine(MmapMut::map_anon(MEMORY).and_then(MmapMut::make_exec).expect("map memory"))
    }

    pub fn bias(&self) -> u64 {
        self.0.as_ptr() as u64
    }

    /// Writes at a run-time address.
    pub fn write(self, address: u64, bytes: &[u8]) -> Machine {
        let offset = (address - self.bias()) as usize;
        let mut memory = self.0.make_mut().expect("unprotect memory");
        memory[offset..offset + bytes.len()].copy_from_slice(bytes);
        Machine(memory.make_exec().expect("protect memory"))
    }

    pub fn run(&self) -> Effect {
        type Driver = extern "C" fn(u32, *mut [u64; 4], *mut [u32; 2]) -> usize;
        // SAFETY: the generator puts a function of this type there. It ends, keeps the registers
        // that the ABI asks for, and writes only to the scratch memory and the log, which has room
        // for far more steps than a program of its size takes.
        let driver: Driver = unsafe { std::mem::transmute(self.0[CODE as usize..].as_ptr()) };
        let mut effect = Effect { results: Vec::new(), log: Vec::new() };
        let mut log = vec![[0; 2]; LOG_ENTRIES];
        for seed in SEEDS {
            let mut scratch = [0; 4];
            let end = driver(seed, &raw mut scratch, log.as_mut_ptr());
            let [checksums, return_addresses, stack, _] = scratch;
            effect.results.push([checksums, return_addresses]);
            let entries = &log[..(end - log.as_ptr() as usize) / size_of::<[u32; 2]>()];
            effect
                .log
                .extend(entries.iter().map(|[spot, sp]| (*spot, (stack as u32).wrapping_sub(*sp))));
        }
        effect
    }
}
