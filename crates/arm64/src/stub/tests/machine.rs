//! Runs a probe by stepping it, and checks at each step what an emulator would let pass: the stack's
//! alignment, exclusive pairs, and the ordering of the ring's positions.

use std::mem::offset_of;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use callscope_contract::{
    Block, Geometry, Owner, ProbeSlot, Recipe, Ring, STACK_BYTES, Setting, Step,
};
use callscope_model::{Address, Bias, FileAddress, SiteId};
use callscope_testkit::plans;

use crate::decode::{Op, SP, Word};
use crate::step::{Cpu, Process};
use crate::stub::{BLOCK_TAG, BLOCK_WORD, Stubs};

pub const BIAS: Bias = Bias(0x1234_5000);
pub const SITE: SiteId = SiteId(0x7_0007);
/// Where [`plans::memory`] is.
pub const MEMORY: u64 = 0x20_0000;
const POOL: u64 = 0x7777_0000_0000;
const STACK: u64 = 0x7fff_0000_0000;
const THREAD: u64 = 0x30_0000;
const GEOMETRY: Geometry = Geometry { ring_bytes: 1 << 17, counters: 0 };

pub struct Machine {
    pub pool: Vec<AtomicU64>,
    /// The rest of its memory, by address.
    regions: Vec<(u64, Vec<u8>)>,
    /// What every vector register holds.
    pub vector: u64,
    /// Whether the present instruction acquires or releases.
    is_ordered: bool,
}

impl Machine {
    pub fn new() -> Machine {
        let pool = Vec::from_iter((0..GEOMETRY.offset_of(2) / 8).map(|_| AtomicU64::new(0)));
        let address = POOL + GEOMETRY.offset_of(1);
        let block = GEOMETRY.block(&pool, 1);
        block.magic.store(Block::MAGIC, Relaxed);
        block.address.store(address, Relaxed);
        let regions = vec![
            (MEMORY, plans::memory()),
            (STACK - STACK_BYTES, vec![0; STACK_BYTES as usize]),
            (THREAD + BLOCK_WORD, (address | BLOCK_TAG).to_le_bytes().to_vec()),
        ];
        Machine { pool, regions, vector: 0, is_ordered: false }
    }

    /// A thread with these values in its other registers.
    pub fn cpu(mut general: [u64; 32], flags: u64) -> Cpu {
        general[usize::from(SP)] = STACK;
        Cpu { general, flags, thread_pointer: THREAD, ..Cpu::default() }
    }

    pub fn ring(&self) -> Ring<'_> {
        GEOMETRY.ring(&self.pool, 1).unwrap()
    }

    pub fn written(&self) -> Vec<u64> {
        let words = &self.ring().at(0)[..self.ring().committed() as usize / 8];
        words.iter().map(|word| word.load(Relaxed)).collect()
    }

    /// Checks that the probe leaves the registers as they were. If it waits, the ring is emptied.
    pub fn run(&mut self, recipe: Recipe<'_>, before: Cpu) {
        let ring_bytes = GEOMETRY.ring_bytes;
        let setting =
            Setting { bias: BIAS, header: Address(POOL), ring_bytes, notes_chunks: false };
        let stubs = Stubs::generate(&[(SITE, recipe)], setting).unwrap();
        let mut code = stubs.code.clone();
        let mut cpu = Cpu { pc: Address(code.len() as u64), ..before };
        let slot = ProbeSlot { point: 0, address: cpu.pc.0, forbids_system_calls: false };
        stubs.emit_probe(slot, Address::ZERO, &mut code);

        while let rest @ [_, ..] = &code[cpu.pc.0 as usize..] {
            let word = Word::of(rest).unwrap();
            assert_eq!(cpu.general[usize::from(SP)] % 16, 0, "the stack is misaligned");
            let op = word.decode(FileAddress(cpu.pc.0));
            let keeps_reservation =
                !matches!(op, Op::Transfer(_) | Op::Jump { .. } | Op::SystemCall);
            assert!(
                !cpu.has_reservation || keeps_reservation,
                "{op:?} is within an exclusive pair"
            );
            self.is_ordered = [0xc8df_fc00, 0xc89f_fc00].contains(&(word.0 & !0x3ff));
            let fixup = stubs.fixups.iter().find(|(at, _)| *at == cpu.pc.0);
            match cpu.step(self, rest, Owner::Stub { on_fault: fixup.map(|it| Address(it.1)) }) {
                Step::Done => {}
                Step::Waited => {
                    assert!(self.ring().consume(self.ring().block.cursor.load(Relaxed)))
                }
                Step::Refused => panic!("{op:?} at {:?} was refused", cpu.pc),
            }
        }
        assert_eq!(Cpu { pc: before.pc, ..cpu }, before);
    }

    fn check_order(&self, address: Address, field: usize) {
        let is_that_field = address.0 == POOL + GEOMETRY.offset_of(1) + field as u64;
        assert!(
            self.is_ordered || !is_that_field,
            "a position of the ring is used without ordering"
        );
    }

    fn region(&mut self, address: Address, length: usize) -> Option<&mut [u8]> {
        self.regions.iter_mut().find_map(|(start, bytes)| {
            bytes.get_mut(address.0.checked_sub(*start)? as usize..)?.get_mut(..length)
        })
    }

    /// A byte of the pool: its word, and how far up in that it is.
    fn in_pool(&self, address: u64) -> Option<(&AtomicU64, u64)> {
        Some((self.pool.get(address.checked_sub(POOL)? as usize / 8)?, address % 8 * 8))
    }
}

impl Process for Machine {
    fn read(&mut self, address: Address, bytes: &mut [u8]) -> bool {
        self.check_order(address, offset_of!(Block, consumed));
        if let Some(region) = self.region(address, bytes.len()) {
            bytes.copy_from_slice(region);
            return true;
        }
        bytes.iter_mut().zip(address.0..).all(|(byte, at)| {
            self.in_pool(at).map(|(word, up)| *byte = (word.load(Relaxed) >> up) as u8).is_some()
        })
    }

    fn write(&mut self, _: &Cpu, address: Address, bytes: &[u8]) -> bool {
        self.check_order(address, offset_of!(Block, committed));
        if let Some(region) = self.region(address, bytes.len()) {
            region.copy_from_slice(bytes);
            return true;
        }
        bytes.iter().zip(address.0..).all(|(byte, at)| {
            let Some((word, up)) = self.in_pool(at) else { return false };
            word.store(word.load(Relaxed) & !(0xff << up) | u64::from(*byte) << up, Relaxed);
            true
        })
    }

    fn vector(&mut self, _: u8) -> Option<[u8; 16]> {
        Some(u128::from(self.vector).to_le_bytes())
    }

    fn thread_name(&mut self) -> Option<[u8; 16]> {
        Some(*b"stepped\0\0\0\0\0\0\0\0\0")
    }

    fn ticks(&mut self) -> u64 {
        1 << 40
    }

    fn strip(&mut self, address: u64) -> u64 {
        address
    }
}
