//! Prepares single instructions to run at another address.

use callscope_model::FileAddress;
use iced_x86::{ConditionCode, OpKind, Register};
use serde::{Deserialize, Serialize};

use crate::emit::{Action, Goto};
use crate::instruction::{Instruction, tests_counter};
use crate::module::Module;

/// The ModRM fields that make opcode `ff` a `jmp` and a `push`.
const JMP_EXTENSION: u8 = 4 << 3;
const PUSH_EXTENSION: u8 = 6 << 3;
const EXTENSION_MASK: u8 = 7 << 3;

/// An instruction that is the same anywhere, but for a displacement from `rip`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Copy {
    bytes: [u8; 15],
    length: u8,
    /// Where the displacement is in the bytes, and the file address that it stands for.
    pub relative: Option<(u8, FileAddress)>,
}

impl Copy {
    pub fn of(module: &Module, instruction: &Instruction) -> Copy {
        let mut copy = Copy { bytes: [0; 15], length: instruction.length, relative: None };
        let original = module.bytes(&(instruction.address..instruction.end()));
        copy.bytes[..original.len()].copy_from_slice(original);
        // A displacement takes four bytes, after an opcode and a ModRM byte.
        if instruction.length >= 6 {
            let mut decoder = module.decoder(instruction.address);
            let full = decoder.decode();
            let offset = decoder.get_constant_offsets(&full).displacement_offset() as u8;
            copy.relative = full
                .is_ip_rel_memory_operand()
                .then(|| (offset, FileAddress(full.ip_rel_memory_address())));
        }
        copy
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length.into()]
    }
}

/// Rewrites a conditional jump so that it can reach `to` from anywhere.
pub(crate) fn branch(module: &Module, instruction: &Instruction, to: Goto) -> Action {
    let full = module.decode(instruction.address);
    if tests_counter(&full) {
        return Action::ShortBranch(Copy::of(module, instruction), to);
    }
    // The decoder numbers conditions in the order of their opcodes.
    Action::Branch((full.condition_code() as u8).saturating_sub(ConditionCode::o as u8), to)
}

/// Rewrites the indirect call at `address` as a jump or a push of the same operand.
pub(crate) fn indirect_call(module: &Module, address: FileAddress) -> Action {
    let call = module.decode(address);
    let mut copy = Copy::of(module, &Instruction::new(&call, false));
    // No prefix is `ff`, so the first such byte is the opcode.
    let modrm = copy.bytes.iter().position(|byte| *byte == 0xff).map_or(1, |opcode| opcode + 1);
    copy.bytes[modrm] &= !EXTENSION_MASK;
    let survives_push = call.is_ip_rel_memory_operand()
        || call.op0_kind() == OpKind::Register && call.op0_register() != Register::RSP;
    if survives_push {
        copy.bytes[modrm] |= JMP_EXTENSION;
        Action::CallByJump(copy)
    } else {
        copy.bytes[modrm] |= PUSH_EXTENSION;
        Action::CallByPush(copy)
    }
}

/// If a one-byte `push` is at `address`, the `pop` of the same register.
pub(crate) fn pop_that_undoes(module: &Module, address: FileAddress) -> Option<u8> {
    const PUSH_RSP: u8 = 0x54;
    let push = module.bytes_from(address).first().filter(|it| (0x50..=0x57).contains(*it))?;
    (*push != PUSH_RSP).then_some(push + 8)
}
