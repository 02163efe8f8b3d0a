//! Finds a module's `svc` instructions, and which call each makes.

use callscope_code::module::{SystemCall, within};
use callscope_model::FileAddress;
use rustc_hash::FxHashSet;

use super::{Module, Part};
use crate::INSTRUCTION;
use crate::decode::{Op, Operands, Register, Word};

/// `svc #0`
const SVC: Word = Word(0xd400_0001);
/// Holds the number of the call.
const NUMBER: Register = 8;
/// How many instructions are searched for the one that sets a call's number.
const MOST_SEARCHED: usize = 512;

impl Module {
    pub(super) fn find_system_calls(&self) -> Vec<SystemCall> {
        let mut calls = Vec::new();
        for part in self.parts.all() {
            for (address, _) in self.words_of(part).filter(|(_, word)| *word == SVC) {
                let layout = self.layout(part);
                if layout.is_data(address) {
                    continue;
                }
                let next = address + INSTRUCTION;
                let shares_next = layout.jumps_to(next).next().is_some();
                let number = self.number_before(part, address);
                calls.push(SystemCall { address, next, number, shares_next, is_doubtful: false });
            }
        }
        calls
    }

    /// The instructions of its part from which control is known to come to one.
    fn ways_to(&self, part: &Part, address: FileAddress) -> Vec<FileAddress> {
        let mut sources: Vec<_> = self.layout(part).jumps_to(address).collect();
        if address > part.range.start && self.op(address - INSTRUCTION).falls_through() {
            sources.push(address - INSTRUCTION);
        }
        sources
    }

    pub(super) fn ways_to_svc(&self, address: FileAddress) -> Vec<FileAddress> {
        let Some(part) = self.parts.at(address) else { return Vec::new() };
        let sources = self.ways_to(part, address);
        let stays = |source: &FileAddress| {
            self.op(*source).is_call() || self.check_movable(*source).is_err()
        };
        if sources.iter().any(stays) { Vec::new() } else { sources }
    }

    /// What `x8` holds on every way to the `svc` at `address`, if that is one constant.
    fn number_before(&self, part: &Part, address: FileAddress) -> Option<u32> {
        if self.layout(part).has_computed_jump {
            return None;
        }
        // Each is an instruction, and the register that has the number before it runs.
        let mut pending = vec![(address, NUMBER)];
        let mut seen = FxHashSet::default();
        let mut number = None;
        while let Some((at, register)) = pending.pop() {
            if !seen.insert((at, register)) {
                continue;
            }
            let is_entered = !within(&self.description.entries, &(at..at + 1)).is_empty();
            if seen.len() > MOST_SEARCHED || at == part.range.start || is_entered {
                return None;
            }
            for source in self.ways_to(part, at) {
                let word = self.word(source)?;
                let op = word.decode(source);
                match op {
                    _ if op.is_call() => return None,
                    _ if !Operands::of(word, &op).changes(register) => {
                        pending.push((source, register))
                    }
                    Op::Constant { value, .. } if *number.get_or_insert(value) == value => {}
                    _ => pending.push((source, op.as_copy()?.0)),
                }
            }
        }
        u32::try_from(number?).ok()
    }
}
