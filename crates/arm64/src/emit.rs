//! Turns a plan into thunks and the patches that lead to them.
//!
//! A thunk holds an instruction's probes and then its copy. At the start of each of those,
//! registers and stack are as they would be at the original.

use std::ops::Range;

use callscope_contract::{Displaced, Emitted, Patch, PatchBytes, ProbeSlot};
use callscope_model::{Address, Bias, FileAddress};
use serde::{Deserialize, Serialize};

use crate::INSTRUCTION;
use crate::assembler::encode;
use crate::decode::{Direction, Indirect, LINK, Op, Register, Test, Word, ZERO};

/// The longest copy: a branch, a jump to the next instruction, three landing pads and a jump.
const COPY_BOUND: usize = 24;

/// Where branches go in one module, and what they displace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PatchPlan {
    /// Sorted by address.
    pub(crate) thunks: Vec<Thunk>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Thunk {
    pub address: FileAddress,
    /// The instruction there.
    pub word: u32,
    pub probes: Range<usize>,
    /// How many of the probes a jump back to the entry skips.
    pub entry_probes: usize,
    /// Set if the instruction is such a jump.
    pub back: Option<Box<Back>>,
    pub forbids_system_calls: bool,
}

/// A jump back to a function's entry.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Back {
    /// Where the entry's probes are.
    pub entry: FileAddress,
    /// The landing pads between the jump's target and those. One may sign the return address.
    pub pads: Vec<u32>,
}

impl Thunk {
    fn op(&self) -> Op {
        Word(self.word).decode(self.address)
    }
}

impl PatchPlan {
    /// The most bytes that the thunks take, without their probes.
    pub fn code_size_bound(&self) -> usize {
        self.thunks.len() * COPY_BOUND
    }

    /// Lays the thunks out at `base`, for the module loaded with `bias`. `probe` appends code that
    /// changes nothing that the program can see, and falls through.
    ///
    /// # Panics
    /// If the thunks are not all within 128 MiB of all of the module's code.
    pub fn emit(
        &self,
        bias: Bias,
        base: u64,
        probe: &mut dyn FnMut(ProbeSlot, &mut Vec<u8>),
    ) -> Emitted {
        let mut writer =
            Writer { plan: self, bias, base, out: Emitted::default(), gotos: Vec::new() };
        let past_entries: Vec<u64> = self.thunks.iter().map(|it| writer.thunk(it, probe)).collect();
        let Writer { mut out, gotos, .. } = writer;
        for (offset, goto) in gotos {
            let to = match goto {
                Goto::Probes(thunk) => out.displaced[thunk].probes.0,
                Goto::PastEntry(thunk) => past_entries[thunk],
            };
            out.code[offset..][..4].copy_from_slice(&jump(base + offset as u64, to).to_le_bytes());
        }
        out
    }

    fn index_of(&self, address: FileAddress) -> Option<usize> {
        self.thunks.binary_search_by_key(&address, |thunk| thunk.address).ok()
    }
}

/// A place in a thunk, which is given by its index.
enum Goto {
    Probes(usize),
    PastEntry(usize),
}

struct Writer<'a> {
    plan: &'a PatchPlan,
    bias: Bias,
    base: u64,
    out: Emitted,
    /// The jumps that are still to be filled in, by their offsets in the code.
    gotos: Vec<(usize, Goto)>,
}

impl Writer<'_> {
    fn here(&self) -> u64 {
        self.base + self.out.code.len() as u64
    }

    fn put(&mut self, word: u32) {
        self.out.code.extend(word.to_le_bytes());
    }

    /// Returns where the probes after the entry's start.
    fn thunk(&mut self, thunk: &Thunk, probe: &mut dyn FnMut(ProbeSlot, &mut Vec<u8>)) -> u64 {
        let start = self.here();
        let mut past_entry = start;
        for (done, point) in thunk.probes.clone().enumerate() {
            let forbids_system_calls = thunk.forbids_system_calls;
            probe(
                ProbeSlot { point, address: self.here(), forbids_system_calls },
                &mut self.out.code,
            );
            if done < thunk.entry_probes {
                past_entry = self.here();
            }
        }
        let original = self.bias.to_process(thunk.address);
        let is_replaced = thunk.op() != Op::SystemCall;
        self.out.displaced.push(Displaced {
            original,
            probes: Address(start),
            instruction: Address(self.here()),
            first: true,
            reenters: is_replaced,
            points: thunk.probes.clone(),
        });
        if is_replaced {
            let bytes = |word: u32| PatchBytes::padded(&word.to_le_bytes(), INSTRUCTION as usize);
            self.out.patches.push(Patch {
                address: original,
                original: bytes(thunk.word),
                replacement: bytes(jump(original.0, start)),
                window: self.out.patches.len(),
            });
        }
        self.copy(thunk);
        past_entry
    }

    fn copy(&mut self, thunk: &Thunk) {
        let next = thunk.address + INSTRUCTION;
        match thunk.op() {
            Op::SystemCall => {
                return self.put(jump(self.here(), self.bias.to_process(thunk.address).0));
            }
            Op::Jump { target, links: false } => return self.take_jump(thunk, target),
            Op::Branch { test, target } => {
                // If it is taken, it skips the jump to the next instruction.
                let tests_one_bit =
                    matches!(test, Test::Bits { mask, .. } if mask.is_power_of_two());
                let distance_bits = if tests_one_bit { 14 } else { 19 };
                self.put(thunk.word & !(((1 << distance_bits) - 1) << 5) | 2 << 5);
                self.go_to(next);
                return self.take_jump(thunk, target);
            }
            // A call leaves the original's return address, and jumps.
            Op::Jump { target, links: true } => {
                self.address(LINK, next);
                return self.go_to(target);
            }
            Op::Indirect { to, kind: Indirect::Call, .. } => {
                self.address(LINK, next);
                return self.put(encode::jump_to(to));
            }
            Op::Indirect { .. } => return self.put(thunk.word),
            Op::Address { to, target, .. } => self.address(to, target),
            Op::Literal { load, .. }
                if load.direction == Direction::Prefetch || load.first == ZERO => {}
            Op::Literal { load, target } => {
                self.address(load.first, target);
                self.put(encode::transfer(load.direction, load.size, load.first, load.first, 0));
            }
            _ => self.put(thunk.word),
        }
        self.go_to(next);
    }

    fn address(&mut self, to: Register, target: FileAddress) {
        let target = self.bias.to_process(target).0;
        let pages = (target >> 12).wrapping_sub(self.here() >> 12).cast_signed();
        self.put(encode::page_address(to, pages));
        if !target.is_multiple_of(0x1000) && to != ZERO {
            self.put(encode::add_constant(to, to, (target % 0x1000).cast_signed()));
        }
    }

    fn take_jump(&mut self, thunk: &Thunk, target: FileAddress) {
        let Some(back) = &thunk.back else { return self.go_to(target) };
        back.pads.iter().for_each(|pad| self.put(*pad));
        let entry = self.plan.index_of(back.entry).expect("a loop's entry has a thunk");
        self.go_to_thunk(Goto::PastEntry(entry));
    }

    /// Thunks go back to the module wherever they can, so that a thread soon leaves them.
    fn go_to(&mut self, address: FileAddress) {
        match self.plan.index_of(address).filter(|it| self.plan.thunks[*it].op() == Op::SystemCall)
        {
            Some(thunk) => self.go_to_thunk(Goto::Probes(thunk)),
            None => self.put(jump(self.here(), self.bias.to_process(address).0)),
        }
    }

    fn go_to_thunk(&mut self, goto: Goto) {
        self.gotos.push((self.out.code.len(), goto));
        self.put(0);
    }
}

fn jump(from: u64, to: u64) -> u32 {
    let jump = encode::with_distance(encode::JUMP, to.wrapping_sub(from).cast_signed());
    jump.expect("thunks lie within 128 MiB of their module's code")
}
