//! Follows the moves at the start of a function, to tell where a value was on entry.

use callscope_arch::x86_64;
use callscope_code::prologue::{Content, MAX_INSTRUCTIONS, REALIGNMENT};
use callscope_code::{Carrier, Prologue};
use callscope_model::{Expr, FileAddress};
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};

use super::summary::{carrier, is_move, is_write};

const STACK_POINTER: Carrier = Carrier::General(x86_64::RSP);

/// `end` is where the debug info says that the function's body starts.
pub(super) fn follow(
    instructions: impl Iterator<Item = Instruction>,
    end: FileAddress,
) -> Prologue {
    let mut prologue = Prologue::new(&x86_64::REGISTERS);
    let mut factory = InstructionInfoFactory::new();
    let mut previous = Instruction::default();
    for instruction in instructions.take(MAX_INSTRUCTIONS) {
        if FileAddress(instruction.ip()) >= end {
            prologue.reach_body(FileAddress(instruction.ip()));
        }
        if instruction.mnemonic() == Mnemonic::Jne && is_stack_probe_test(&previous) {
            let end = prologue.now.get(Carrier::General(x86_64::R11));
            prologue.now.set(STACK_POINTER, end);
        } else if instruction.flow_control() != FlowControl::Next {
            break;
        } else if step(&mut prologue, &instruction).is_none() {
            forget(&mut prologue, &instruction, &mut factory);
        }
        previous = instruction;
    }
    prologue
}

/// Runs an instruction that moves bytes. `None` for any other.
fn step(prologue: &mut Prologue, at: &Instruction) -> Option<()> {
    use Mnemonic::{Add, And, Lea, Push, Shr, Sub};
    let destination = carrier(at.op0_register());
    let immediate = at.try_immediate(1).ok().map(|bits| bits as i64);
    let content = match (at.mnemonic(), destination.map(|carrier| prologue.now.get(carrier))) {
        (Push, _) => {
            let top = prologue.now.frame_offset(&Expr::Reg(x86_64::RSP))? - 8;
            prologue.reserve(top, 8);
            prologue.now.set(STACK_POINTER, Content::Frame(top));
            return Some(());
        }
        (Lea, _) => Content::Frame(operand_offset(prologue, at)?),
        (Add, Some(Content::Frame(offset))) => Content::Frame(offset + immediate?),
        (Sub, Some(Content::Frame(offset))) => Content::Frame(offset - immediate?),
        (And, Some(Content::Frame(offset))) => Content::Frame(offset - REALIGNMENT),
        (And, Some(content)) if immediate == Some(1) => content.low_bit(),
        (Shr, Some(Content::Bytes(bytes))) if immediate? % 8 == 0 => {
            let kept = immediate? as usize / 8..bytes.len().min(at.op0_register().size());
            Content::Bytes(bytes.get(kept)?.to_vec())
        }
        (mnemonic, _) if is_move(mnemonic) && at.op_count() == 2 => source(prologue, at)?,
        _ => return None,
    };
    match (destination, content) {
        _ if is_high_byte(at.op0_register()) => return None,
        (Some(carrier), content) => prologue.now.set(carrier, content),
        (None, Content::Bytes(mut bytes)) => {
            bytes.resize(at.memory_size().size(), None);
            prologue.store(operand_offset(prologue, at)?, &bytes);
        }
        (None, Content::Frame(_)) => return None,
    }
    Some(())
}

/// What a move copies.
fn source(prologue: &Prologue, at: &Instruction) -> Option<Content> {
    if at.op1_kind() == OpKind::Memory {
        let start = operand_offset(prologue, at)?;
        return Some(Content::Bytes(prologue.load(start, at.memory_size().size())));
    }
    let source = at.op1_register();
    let size = match at.mnemonic() {
        Mnemonic::Movd | Mnemonic::Vmovd | Mnemonic::Movss | Mnemonic::Vmovss => 4,
        Mnemonic::Movq | Mnemonic::Vmovq | Mnemonic::Movsd | Mnemonic::Vmovsd => 8,
        _ => source.size(),
    };
    match prologue.now.get(carrier(source)?) {
        Content::Bytes(bytes) => {
            let skipped = usize::from(is_high_byte(source));
            Some(Content::Bytes(bytes.into_iter().skip(skipped).take(size).collect()))
        }
        frame => (size == 8).then_some(frame),
    }
}

/// Marks all that an instruction writes as unknown.
fn forget(prologue: &mut Prologue, at: &Instruction, factory: &mut InstructionInfoFactory) {
    let info = factory.info(at);
    // A stack probe stores a zero wherever the stack pointer happens to be.
    let is_probe = at.memory_base() == Register::RSP
        && at.memory_displacement64() == 0
        && at.try_immediate(1).is_ok_and(|value| value == 0);
    if info.used_memory().iter().any(|memory| is_write(memory.access()))
        && !is_probe
        && let Some(offset) = operand_offset(prologue, at)
    {
        prologue.store(offset, &vec![None; at.memory_size().size()]);
    }
    for used in info.used_registers().iter().filter(|used| is_write(used.access())) {
        if let Some(written) = carrier(used.register()) {
            prologue.now.set(written, Content::UNKNOWN);
        }
    }
}

fn operand_offset(prologue: &Prologue, at: &Instruction) -> Option<i64> {
    let Carrier::General(base) = carrier(at.memory_base())? else { return None };
    if at.memory_index() != Register::None {
        return None;
    }
    prologue.now.frame_offset(&Expr::Reg(base).offset(at.memory_displacement64() as i64))
}

/// The loop that touches each page of a large frame ends when the stack pointer reaches `r11`.
fn is_stack_probe_test(at: &Instruction) -> bool {
    at.mnemonic() == Mnemonic::Cmp
        && [at.op0_register(), at.op1_register()] == [Register::RSP, Register::R11]
}

fn is_high_byte(register: Register) -> bool {
    matches!(register, Register::AH | Register::BH | Register::CH | Register::DH)
}
