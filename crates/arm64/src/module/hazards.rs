//! The places at which a probe would do harm.

use callscope_code::module::Obstacle;
use callscope_model::FileAddress;
use rustc_hash::FxHashSet;

use super::Module;
use crate::INSTRUCTION;
use crate::decode::{Indirect, LINK, Op, Word};

/// An exclusive load and its store should lie within 128 bytes.
const LONGEST_EXCLUSIVE: usize = 32;
const CLEAR_EXCLUSIVE: u32 = 0xd503_305f;

impl Module {
    /// The instruction at an address, if any kind of probe may stand before it.
    pub(crate) fn check_place(&self, address: FileAddress) -> Result<Word, Obstacle> {
        let part = self.parts.at(address).ok_or(Obstacle::NotAnInstruction)?;
        let word = self.word(address).filter(|_| !self.layout(part).is_data(address));
        let word = word.ok_or(Obstacle::NotAnInstruction)?;
        if self.description.is_restartable(&(address..address + INSTRUCTION)) {
            Err(Obstacle::Restartable)
        } else if self.is_in_exclusive_sequence(address) {
            Err(Obstacle::Exclusive)
        } else {
            Ok(word)
        }
    }

    /// The instruction at an address, if a jump may replace it and a thunk can do what it does.
    pub(crate) fn check_movable(&self, address: FileAddress) -> Result<Word, Obstacle> {
        if self.description.is_sealed(address) {
            return Err(Obstacle::Sealed);
        }
        let word = self.check_place(address)?;
        let extent = &self.description.extent;
        let is_near = |target: FileAddress| (extent.start..=extent.end).contains(&target);
        let is_movable = match word.decode(address) {
            Op::Jump { target, .. } | Op::Branch { target, .. } => self.parts.at(target).is_some(),
            Op::Address { target, is_page, .. } => {
                is_near(target) || is_page && is_near(target + 0xfff)
            }
            // The copy has no register for a vector's address.
            Op::Literal { load, target } => is_near(target) && !load.is_vector,
            Op::Indirect { to, kind: Indirect::Call, is_signed } => to != LINK && !is_signed,
            Op::SystemCall | Op::Breakpoint(_) | Op::Trap | Op::Invalid | Op::Bound => false,
            _ => !word.is_landing_pad(),
        };
        let is_as_in_file = self.description.is_as_in_file(&(address..address + INSTRUCTION));
        if is_movable && is_as_in_file { Ok(word) } else { Err(Obstacle::Immovable) }
    }

    /// Whether the instruction is an exclusive load, or leads to an exclusive store with no such
    /// load on the way. A stub there would make the store fail for ever.
    fn is_in_exclusive_sequence(&self, address: FileAddress) -> bool {
        let mut pending = vec![address];
        for _ in 0..LONGEST_EXCLUSIVE {
            let mut next = Vec::new();
            for at in pending {
                let Some(word) = self.word(at) else { continue };
                match word.decode(at) {
                    Op::Exclusive { transfer, .. } if at == address || !transfer.is_load() => {
                        return true;
                    }
                    Op::Exclusive { .. } | Op::SystemCall => {}
                    op if op.is_call() || word.is(0xffff_f0ff, CLEAR_EXCLUSIVE) => {}
                    op => {
                        next.extend(op.jump_target());
                        next.extend(op.falls_through().then_some(at + INSTRUCTION));
                    }
                }
            }
            next.sort_unstable();
            next.dedup();
            pending = next;
        }
        false
    }

    /// Whether the registers of SVE or SME may be live at an address. A system call discards them.
    pub(crate) fn may_use_scalable_vectors(&self, address: FileAddress) -> bool {
        self.parts.at(address).is_some_and(|it| self.scalable_parts().contains(&it.range.start))
    }

    /// The parts that use them, and all that those call directly: a compiler keeps values in the
    /// registers that it knows a callee to leave alone.
    pub(super) fn scalable_parts(&self) -> &FxHashSet<FileAddress> {
        self.scalable.get_or_init(|| {
            let mut pending = Vec::new();
            for part in self.parts.all() {
                let is_scalable = |(address, word): (FileAddress, Word)| {
                    matches!(word.bits(25, 4), 0 | 2 | 10)
                        && word.decode(address) == Op::Scalable
                        && !self.layout(part).is_data(address)
                };
                if self.words_of(part).any(is_scalable) {
                    pending.push(part);
                }
            }
            let mut found = FxHashSet::default();
            while let Some(part) = pending.pop() {
                if !found.insert(part.range.start) {
                    continue;
                }
                for (address, word) in self.words_of(part) {
                    if let Op::Jump { target, .. } = word.decode(address) {
                        pending.extend(self.parts.at(target));
                    }
                }
            }
            found
        })
    }
}
