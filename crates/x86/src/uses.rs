//! What code refers to: its callees, the addresses it takes, the users of GOT slots.

use crate::instruction::Kind;
use crate::module::Module;

/// What an instruction does with an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It calls the address, or what is stored there. `next` is the return address.
    Call { next: u64 },
    /// It jumps to the address, or to what is stored there.
    Jump,
    /// It takes the address, or loads or stores there.
    Other,
}

/// An instruction that names an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Use {
    pub address: u64,
    pub target: u64,
    pub access: Access,
}

impl Use {
    fn of(instruction: &crate::instruction::Instruction) -> Use {
        let access = match instruction.kind {
            Kind::Call | Kind::IndirectCall => Access::Call { next: instruction.end() },
            Kind::Jump | Kind::Branch | Kind::SlotJump => Access::Jump,
            _ => Access::Other,
        };
        Use { address: instruction.address, target: instruction.target, access }
    }
}

impl Module {
    /// The instructions that use one of `slots`, which is sorted.
    pub fn uses_of(&self, slots: &[u64]) -> Vec<Use> {
        self.references_to_data(slots).iter().map(Use::of).collect()
    }

    /// What the function at `address` names outside itself.
    pub fn uses_in(&self, address: u64) -> Vec<Use> {
        let Some(part) = self.part_at(address).filter(|part| part.is_function) else {
            return Vec::new();
        };
        let instructions = self.listing(part).instructions.iter();
        let outward = instructions.filter(|it| it.target != 0 && !part.range.contains(&it.target));
        outward.map(Use::of).collect()
    }
}
