//! Reduces a decoded instruction to the summary that every processor gives.

use callscope_arch::arm64;
use callscope_code::{Carrier, Class, Control, Instruction, MemoryOperand, Uses};
use callscope_model::{FileAddress, Reg};

use crate::INSTRUCTION;
use crate::addresses::Addresses;
use crate::decode::{FRAME, Indirect, NOP, Op, Operands, Operation, SP, Word, ZERO};

pub(super) fn of(address: FileAddress, word: Word, known: &mut Addresses) -> Instruction {
    let op = word.decode(address);
    let operands = Operands::of(word, &op);
    let mentions = known.step(&op, &operands);
    let form = form(word, &op);
    let memory = match op {
        Op::Transfer(transfer) => Some((transfer.base, transfer.distance().unwrap_or(0))),
        Op::AddConstant { to, from: from @ (SP | FRAME), value, .. } if to < FRAME => {
            Some((from, value))
        }
        _ => None,
    };
    Instruction {
        address,
        length: INSTRUCTION as u8,
        control: control(&op),
        class: class(&op, mentions.is_some()),
        // The top bit of an instruction most often gives the size of its operands.
        operation: form & !(1 << 10),
        form,
        writes: operands.changed(),
        uses: Uses {
            reads: operands.read.without(operands.changed()),
            updates: operands.written.without(operands.written.without(operands.read)),
            defines: operands.written.without(operands.read),
            unclear: operands.unclear,
        },
        writes_memory: operands.writes_memory,
        writes_other_state: matches!(op, Op::Scalable | Op::WriteSystem { .. }),
        reads_flags: operands.read.contains(Carrier::General(arm64::FLAGS)),
        memory: memory.map(|(base, offset)| MemoryOperand { base: Reg(base.into()), offset }),
        mentions,
        works_on_vectors: works_on_vectors(word, &op),
        has_wide_vector: false,
        takes_stack_address: memory.is_some() && matches!(op, Op::AddConstant { .. }),
    }
}

fn control(op: &Op) -> Control {
    match *op {
        Op::Jump { target, links: true } => Control::Call(target),
        Op::Jump { target, .. } => Control::Jump(target),
        Op::Branch { target, .. } => Control::Branch(target),
        Op::Indirect { kind: Indirect::Jump, .. } => Control::IndirectJump,
        Op::Indirect { kind: Indirect::Call, .. } => Control::IndirectCall,
        Op::Indirect { kind: Indirect::Return, .. } => Control::Return,
        Op::SystemCall => Control::System,
        Op::Breakpoint(_) if op.falls_through() => Control::Breakpoint,
        Op::Breakpoint(_) | Op::Trap => Control::Trap,
        Op::Invalid => Control::Invalid,
        _ => Control::Next,
    }
}

fn class(op: &Op, names_address: bool) -> Class {
    match *op {
        Op::Hint(NOP) => Class::Nop,
        Op::Transfer(load) | Op::Literal { load, .. } if load.is_load() => {
            Class::Load { is_setup: load.second.is_none() && load.step().is_none() }
        }
        Op::AddConstant { to, from, value, .. } if to == from && !names_address => {
            Class::Count { decrement: u64::try_from(-value).ok() }
        }
        Op::Compute { op: Operation::Add | Operation::Subtract, to, left, .. } if to == left => {
            Class::Count { decrement: None }
        }
        Op::Constant { .. } | Op::Insert { .. } | Op::Address { .. } => Class::Setup,
        Op::AddConstant { sets_flags: false, .. } | Op::Mask { from: ZERO, .. } => Class::Setup,
        _ if op.as_copy().is_some() => Class::Setup,
        _ => Class::Other,
    }
}

/// The top eleven bits, less those that are part of an operand, and five more that may tell
/// operations apart.
fn form(word: Word, op: &Op) -> u16 {
    let top = word.bits(21, 11) as u16;
    match op {
        Op::Jump { .. } => top & !0x1f,
        Op::Address { .. } => top & 0x4f8,
        Op::Branch { .. } | Op::Literal { .. } => top & !0x7,
        Op::AddConstant { .. } | Op::Constant { .. } | Op::Insert { .. } | Op::Mask { .. } => {
            top & !0x3
        }
        Op::Transfer(_) | Op::Bitfield { .. } => top & !0x1,
        Op::Compute { op, .. } => top | (*op as u16) << 11,
        Op::Other if word.bits(25, 3) == 0b111 => top | (word.bits(11, 5) as u16) << 11,
        _ => top,
    }
}

/// Scalar code also copies and clears whole vector registers, and that does not count.
fn works_on_vectors(word: Word, op: &Op) -> bool {
    let is_copy = word.is(0xbfe0_fc00, 0x0ea0_1c00) && word.bits(5, 5) == word.bits(16, 5);
    let is_constant = word.is(0x9ff8_0400, 0x0f00_0400);
    match op {
        Op::Scalable => true,
        Op::Transfer(transfer) => transfer.size == 16,
        _ => word.is(0x9c00_0000, 0x0c00_0000) && *op == Op::Other && !is_copy && !is_constant,
    }
}
