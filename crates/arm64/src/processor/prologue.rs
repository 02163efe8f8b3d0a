//! Follows the moves at the start of a function, to tell where a value was on entry.

use callscope_arch::arm64;
use callscope_code::prologue::{Bytes, Content, MAX_INSTRUCTIONS, REALIGNMENT};
use callscope_code::{Carrier, Prologue};
use callscope_model::FileAddress;

use crate::decode::{
    Direction, Op, Operands, Operation, Register, SP, Transfer, Word, ZERO, general,
};

/// `end` is where the debug info says that the function's body starts.
pub(super) fn follow(
    words: impl Iterator<Item = (FileAddress, Word)>,
    end: FileAddress,
) -> Prologue {
    let mut prologue = Prologue::new(&arm64::REGISTERS);
    // A large frame's size is put in a register first.
    let mut constant = None;
    for (address, word) in words.take(MAX_INSTRUCTIONS) {
        if address >= end {
            prologue.reach_body(address);
        }
        let op = word.decode(address);
        if op.jump_target().is_some() || op.is_call() || !op.falls_through() {
            break;
        }
        if step(&mut prologue, word, &op, constant).is_none() {
            forget(&mut prologue, &Operands::of(word, &op));
        }
        constant =
            if let Op::Constant { to, value } = op { Some((to, value as i64)) } else { None };
    }
    prologue
}

/// Runs an instruction that moves bytes. `None` for any other.
fn step(
    prologue: &mut Prologue,
    word: Word,
    op: &Op,
    constant: Option<(Register, i64)>,
) -> Option<()> {
    let held = |register| prologue.now.get(general(register));
    let width = |wide| if wide { 8 } else { 4 };
    let (to, content) = match *op {
        Op::Transfer(transfer) => return move_to_or_from_frame(prologue, &transfer),
        Op::Compute { wide, .. } | Op::AddConstant { wide, .. }
            if let Some((from, to)) = op.as_copy() =>
        {
            (general(to), part(prologue, general(from), 0, width(wide))?)
        }
        Op::AddConstant { to, from, value, .. } => (general(to), moved(held(from), value)?),
        Op::Compute { op: Operation::Subtract, to: SP, left: SP, right, .. } => {
            let (_, size) = constant.filter(|(register, _)| *register == right)?;
            (general(SP), moved(held(SP), -size)?)
        }
        Op::Mask { op: Operation::And, to, from, value, .. } => match value {
            1 => (general(to), held(from).low_bit()),
            0xff | 0xffff | 0xffff_ffff => {
                (general(to), part(prologue, general(from), 0, value.count_ones() / 8)?)
            }
            _ => (general(to), moved(held(from), -REALIGNMENT)?),
        },
        // A shift to the right, an extension or an extraction, by whole bytes.
        Op::Bitfield { to, from, rotation, top, .. } if rotation % 8 == 0 && top >= rotation => {
            (general(to), part(prologue, general(from), rotation / 8, (top + 1 - rotation) / 8)?)
        }
        // `mov v.d[index], x`
        Op::Other if word.is(0xffef_fc00, 0x4e08_1c00) => {
            let to = Carrier::Vector(word.register_or_sp(0));
            let mut halves = [0, 8].map(|skipped| bytes(prologue, to, skipped, 8));
            halves[word.bits(20, 1) as usize] = bytes(prologue, general(word.register(5)), 0, 8);
            (to, Content::Bytes(halves.into_iter().flatten().collect()))
        }
        Op::Other => {
            let (from, to, size) = vector_copy(word)?;
            (to, part(prologue, from, 0, size)?)
        }
        _ => return None,
    };
    prologue.now.set(to, content);
    Some(())
}

/// The source, the destination and the size of an `fmov` or a `mov` that has a vector register.
fn vector_copy(word: Word) -> Option<(Carrier, Carrier, u32)> {
    let [to, from] = [0, 5].map(|field| Carrier::Vector(word.register_or_sp(field)));
    let size = *[4, 8, 0, 2].get(word.bits(22, 2) as usize)?;
    if word.is(0xff3f_fc00, 0x1e20_4000) {
        Some((from, to, size))
    } else if word.is(0x7f3f_fc00, 0x1e26_0000) {
        Some((from, general(word.register(0)), size))
    } else if word.is(0x7f3f_fc00, 0x1e27_0000) {
        Some((general(word.register(5)), to, size))
    } else if word.is(0xbfe0_fc00, 0x0ea0_1c00) && word.bits(5, 5) == word.bits(16, 5) {
        Some((from, to, 8 << word.bits(30, 1)))
    } else {
        None
    }
}

fn moved(content: Content, by: i64) -> Option<Content> {
    let Content::Frame(offset) = content else { return None };
    Some(Content::Frame(offset + by))
}

/// Some bytes of a register.
fn part(prologue: &Prologue, from: Carrier, skipped: u32, size: u32) -> Option<Content> {
    match prologue.now.get(from) {
        _ if from == general(ZERO) => None,
        Content::Bytes(bytes) => Some(Content::Bytes(
            bytes.into_iter().skip(skipped as usize).take(size as usize).collect(),
        )),
        frame => (size == 8).then_some(frame),
    }
}

/// The same, each of which may be unknown.
fn bytes(prologue: &Prologue, from: Carrier, skipped: u32, size: u32) -> Bytes {
    let mut bytes = match part(prologue, from, skipped, size) {
        Some(Content::Bytes(bytes)) => bytes,
        _ => Bytes::new(),
    };
    bytes.resize(size as usize, None);
    bytes
}

fn move_to_or_from_frame(prologue: &mut Prologue, transfer: &Transfer) -> Option<()> {
    let Content::Frame(base) = prologue.now.get(general(transfer.base)) else { return None };
    let size = usize::from(transfer.size);
    let starts = (base + transfer.distance()?..).step_by(size);
    for (register, start) in transfer.registers().zip(starts) {
        let carrier =
            if transfer.is_vector { Carrier::Vector(register) } else { general(register) };
        if transfer.is_load() {
            prologue.now.set(carrier, Content::Bytes(prologue.load(start, size)));
        } else if register == ZERO && !transfer.is_vector && transfer.base == SP && size == 8 {
            // A stack probe stores a zero wherever the stack pointer happens to be.
            prologue.reserve(start, size);
        } else if transfer.direction == Direction::Store {
            prologue.store(start, &bytes(prologue, carrier, 0, size as u32));
        }
    }
    if let Some(step) = transfer.step() {
        prologue.now.set(general(transfer.base), Content::Frame(base + step));
    }
    Some(())
}

/// Marks all that an instruction may change as unknown.
fn forget(prologue: &mut Prologue, operands: &Operands) {
    for number in 0..32 {
        for carrier in [general(number), Carrier::Vector(number)] {
            if operands.changed().contains(carrier) {
                prologue.now.set(carrier, Content::UNKNOWN);
            }
        }
    }
}
