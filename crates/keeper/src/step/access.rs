//! The registers and memory of a thread that is being stepped.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use callscope_sys::memory::Memory;
use callscope_sys::native::{General, VectorState};
use callscope_sys::ptrace::{Registers, Tracee, register_fields};
use iced_x86::Register;

use crate::pool::Pool;

pub const RAX: usize = 0;
pub const RCX: usize = 1;
pub const RSP: usize = 4;
pub const RBP: usize = 5;
pub const RSI: usize = 6;
pub const RDI: usize = 7;
pub const FLAGS: usize = 16;

pub struct Thread<'a> {
    pub tracee: Tracee,
    pub general: General,
    pub pc: u64,
    original: Registers,
    /// Fetched on first use, with whether they have been changed.
    vectors: Option<(Box<VectorState>, bool)>,
    memory: &'a Memory,
    /// Each pool with its address in the target and the bytes in use, to be reached directly.
    pools: Vec<(u64, &'a Pool, u64)>,
}

impl<'a> Thread<'a> {
    pub fn new(
        tracee: Tracee,
        mut original: Registers,
        memory: &'a Memory,
        pools: Vec<(u64, &'a Pool, u64)>,
    ) -> Self {
        // If a stub's system call was interrupted, the stub itself decides whether to repeat it.
        original.orig_rax = u64::MAX;
        let general = register_fields(&mut original).map(|field| *field);
        Thread { tracee, general, pc: original.rip, original, vectors: None, memory, pools }
    }

    /// Gives the real thread the state reached so far, and returns its registers.
    pub fn commit(&mut self) -> io::Result<Registers> {
        if let Some((state, changed @ true)) = &mut self.vectors {
            self.tracee.set_vector_state(state)?;
            *changed = false;
        }
        let mut registers = Registers { rip: self.pc, ..self.original };
        register_fields(&mut registers)
            .into_iter()
            .zip(self.general)
            .for_each(|(field, value)| *field = value);
        self.tracee.set_registers(&registers).map(|()| registers)
    }

    /// The vector registers, for an instruction that may be `changing` them.
    pub fn with_vectors(&mut self, changing: bool) -> Option<&mut VectorState> {
        if self.vectors.is_none() {
            self.vectors = Some((self.tracee.vector_state().ok()?, false));
        }
        let (state, changed) = self.vectors.as_mut()?;
        *changed |= changing;
        Some(state)
    }

    /// A register's value as part of an address. For a segment, that is its base.
    pub fn address_part(&self, register: Register) -> Option<u64> {
        match register {
            Register::FS => Some(self.original.fs_base),
            Register::GS => Some(self.original.gs_base),
            _ if register.is_segment_register() => Some(0),
            _ if register.is_gpr64() => Some(self.general[register.number()]),
            _ if register.is_gpr32() => Some(u64::from(self.general[register.number()] as u32)),
            _ => None,
        }
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        let Some((words, skip)) = self.pool_words(address, bytes.len()) else {
            return self.memory.read_as(self.tracee.0, address, bytes).ok();
        };
        let all = words.iter().flat_map(|word| word.load(Acquire).to_le_bytes());
        bytes.iter_mut().zip(all.skip(skip)).for_each(|(to, from)| *to = from);
        Some(())
    }

    /// Call this before changing any register for the instruction that writes.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Option<()> {
        let Some((words, mut skip)) = self.pool_words(address, bytes.len()) else {
            // If the keeper is killed after the write, the thread must not start again from before
            // an instruction that needed the old contents.
            self.commit().ok()?;
            return self.memory.write_as(self.tracee.0, address, bytes).ok();
        };
        let mut bytes = bytes.iter();
        for word in words {
            let mut value = word.load(Acquire).to_le_bytes();
            value[std::mem::take(&mut skip)..]
                .iter_mut()
                .zip(&mut bytes)
                .for_each(|(to, from)| *to = *from);
            word.store(u64::from_le_bytes(value), Release);
        }
        Some(())
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        self.read(address, &mut bytes).map(|()| u64::from_le_bytes(bytes))
    }

    pub fn code(&self, bytes: &mut [u8]) -> usize {
        self.memory.read_some(self.pc, bytes)
    }

    /// The words of a pool that hold these bytes, and where in the first they start.
    fn pool_words(&self, address: u64, length: usize) -> Option<(&'a [AtomicU64], usize)> {
        self.pools.iter().find_map(|(base, pool, used)| {
            let start = address.checked_sub(*base)?;
            let end = start.checked_add(length as u64).filter(|end| end <= used)?;
            Some((
                &pool.memory.words()[start as usize / 8..end.div_ceil(8) as usize],
                start as usize % 8,
            ))
        })
    }
}
