//! What the code does with the addresses of functions, and with the slots that hold them.

use callscope_code::module::{Access, Mention, Use};
use callscope_model::FileAddress;

use super::Module;
use crate::INSTRUCTION;
use crate::addresses::{self, Addresses};
use crate::decode::{Direction, Indirect, Op, Operands, Transfer};

/// How many instructions may lie between the first that builds an address and the jump to it.
const SEARCHED: u64 = 8;
/// The first register that outlasts a call.
const FIRST_CALLEE_SAVED: u8 = 19;

/// Where an indirect jump or call goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    /// To this address, as from a linker's veneer.
    Address(FileAddress),
    /// To what the instruction at `load` found in a slot.
    Slot { slot: FileAddress, load: FileAddress },
}

impl Module {
    /// What the instructions that always run just before a jump or a call show of its target.
    pub(super) fn source_of(&self, jump: FileAddress) -> Option<Source> {
        let Op::Indirect { to, .. } = self.op(jump) else { return None };
        let part = self.parts.at(jump)?;
        let mut start = jump;
        while jump - start < SEARCHED * INSTRUCTION
            && start > part.range.start
            && self.layout(part).jumps_to(start).next().is_none()
            && self.op(start - INSTRUCTION).falls_through()
        {
            start = start - INSTRUCTION;
        }

        let mut known = Addresses::default();
        let mut source = None;
        for at in (start.0..jump.0).step_by(INSTRUCTION as usize).map(FileAddress) {
            let word = self.word(at)?;
            let op = word.decode(at);
            let operands = Operands::of(word, &op);
            let named = known.step(&op, &operands);
            source = match op {
                // It only checks the pointer's signature.
                Op::Hint(_) => source,
                Op::Transfer(Transfer {
                    direction: Direction::Load,
                    size: 8,
                    second: None,
                    ..
                }) if operands.changes(to) => named.map(|slot| Source::Slot { slot, load: at }),
                _ if operands.changes(to) || op.is_call() => known.get(to).map(Source::Address),
                _ => source,
            };
        }
        source
    }

    fn all_uses(&self) -> impl Iterator<Item = Use> {
        self.parts.all().iter().flat_map(|part| {
            let (bytes, start) = self.code(&part.range);
            addresses::uses(bytes, start)
        })
    }

    pub(super) fn find_mentions(&self, slots: &[FileAddress]) -> Vec<Mention> {
        let named = self.all_uses().filter(|it| slots.binary_search(&it.target).is_ok());
        let mut found: Vec<_> =
            named.map(|it| Mention { to: it.target, from: it.address }).collect();
        found.sort_unstable();
        found
    }

    /// A load that serves only the jump or the call just after it stands for that.
    pub(super) fn use_behind(&self, mention: &Mention) -> Option<Use> {
        let target = mention.to;
        // A PLT stub also leaves the slot's address, for the loader.
        let Op::Transfer(_) = self.op(mention.from) else { return None };
        let own = Some(Source::Slot { slot: target, load: mention.from });
        for address in (1..SEARCHED).map(|count| mention.from + count * INSTRUCTION) {
            let access = match self.op(address) {
                Op::Indirect { to: FIRST_CALLEE_SAVED.., .. } => break,
                Op::Indirect { kind: Indirect::Jump, .. } => Access::Jump,
                Op::Indirect { kind: Indirect::Call, .. } => {
                    Access::Call { next: address + INSTRUCTION }
                }
                _ => continue,
            };
            if self.source_of(address) == own {
                return Some(Use { address, target, access });
            }
        }
        Some(Use { address: mention.from, target, access: Access::Other })
    }

    pub(super) fn find_address_taken(&self) -> Vec<FileAddress> {
        let named = self.all_uses().filter(|it| it.access == Access::Other).map(|it| it.target);
        let mut taken: Vec<_> = named.chain(self.description.pointers.iter().copied()).collect();
        taken.sort_unstable();
        taken.dedup();
        taken.retain(|address| self.is_entry(*address));
        taken
    }

    /// Whether a function or a PLT stub starts here.
    pub(super) fn is_entry(&self, address: FileAddress) -> bool {
        let is_stub = || {
            let first = address + INSTRUCTION * self.pads_at(address).count() as u64;
            self.parts.at(address).is_some_and(|part| !part.is_function)
                && matches!(self.op(first), Op::Address { to: 16, .. })
        };
        self.parts.is_function_start(address) || is_stub()
    }
}
