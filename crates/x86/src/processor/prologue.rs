//! Follows the moves at the start of a function, to tell where a value was on entry.

use callscope_arch::x86_64;
use callscope_code::{Carrier, Prologue};
use callscope_model::{BinaryOp, Expr, FileAddress, Location, Reg, Storage};
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};
use rustc_hash::FxHashMap;

use super::summary::{carrier, is_move, is_write};

const MAX_INSTRUCTIONS: usize = 512;
/// Larger values are not copied into the frame from registers.
const MAX_SPILL: u32 = 64;
/// Aligning the stack pointer moves it by an unknown amount. Moving it this far keeps the slots
/// that are addressed from it apart from all others.
const REALIGNMENT: i64 = 1 << 40;

/// Where one byte was on entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Origin {
    Register(Carrier, u8),
    /// The lowest bit of a register: a `bool`, whose other bits the function clears.
    LowBit(Reg),
    /// At this offset from the stack pointer.
    Stack(i64),
}

type Bytes = Vec<Option<Origin>>;

#[derive(Clone, Debug)]
enum Content {
    Bytes(Bytes),
    /// The stack pointer on entry, plus this.
    Frame(i64),
}

/// The registers that have changed since the entry.
#[derive(Clone, Debug, Default)]
struct Registers(FxHashMap<Carrier, Content>);

/// A function's instructions up to its first branch or call.
pub(crate) struct FollowedPrologue {
    /// The registers before each instruction of the function's body.
    states: Vec<(FileAddress, Registers)>,
    stack: FxHashMap<i64, Option<Origin>>,
    /// What was first stored in each byte of the stack, as the body may assign to a parameter.
    first_stores: FxHashMap<i64, Option<Origin>>,
}

impl Prologue for FollowedPrologue {
    fn body_addresses(&self) -> Vec<FileAddress> {
        self.states.iter().map(|(address, _)| *address).collect()
    }

    fn on_entry(&self, address: FileAddress, location: &Location, size: u32) -> Option<Location> {
        let (_, registers) = self.states.iter().find(|(at, _)| *at == address)?;
        let runs = match location {
            Location::Whole(storage) => &[(storage.clone(), size)][..],
            Location::Pieces(runs) => runs,
            Location::Unavailable(_) => return None,
        };
        let mut pieces = Vec::new();
        for (storage, size) in runs {
            let traced = self.trace(registers, storage, *size);
            pieces.extend(traced.unwrap_or_else(|| vec![(Storage::Missing, *size)]));
        }
        pieces
            .iter()
            .any(|(storage, _)| *storage != Storage::Missing)
            .then(|| Location::from_pieces(pieces))
    }
}

impl FollowedPrologue {
    /// `end` is where the debug info says that the function's body starts.
    pub(crate) fn follow(
        instructions: impl Iterator<Item = Instruction>,
        end: FileAddress,
    ) -> Self {
        let mut prologue = FollowedPrologue {
            states: Vec::new(),
            stack: FxHashMap::default(),
            first_stores: FxHashMap::default(),
        };
        let mut registers = Registers::default();
        let mut factory = InstructionInfoFactory::new();
        let mut previous = Instruction::default();
        for instruction in instructions.take(MAX_INSTRUCTIONS) {
            if FileAddress(instruction.ip()) >= end {
                prologue.states.push((FileAddress(instruction.ip()), registers.clone()));
            }
            if instruction.mnemonic() == Mnemonic::Jne && is_stack_probe_test(&previous) {
                let end = registers.get(Carrier::General(x86_64::R11));
                registers.0.insert(Carrier::General(x86_64::RSP), end);
            } else if instruction.flow_control() != FlowControl::Next {
                break;
            } else if prologue.step(&mut registers, &instruction).is_none() {
                prologue.forget(&mut registers, &instruction, &mut factory);
            }
            previous = instruction;
        }
        prologue
    }

    fn trace(
        &self,
        registers: &Registers,
        storage: &Storage,
        size: u32,
    ) -> Option<Vec<(Storage, u32)>> {
        let held = |carrier| Some(pieces(registers.bytes(carrier)?.get(..size as usize)?));
        let storage = match storage {
            Storage::Value(Expr::Reg(general)) if size <= 8 => {
                return held(Carrier::General(*general));
            }
            Storage::Vector(vector) => return held(Carrier::Vector(*vector)),
            Storage::Memory(address) => match registers.frame_offset(address) {
                Some(offset) if size <= MAX_SPILL => {
                    let slot: Bytes =
                        (offset..offset + i64::from(size)).map(|at| self.first(at)).collect();
                    return Some(pieces(&slot));
                }
                Some(offset @ 8..) => Storage::Memory(Expr::Reg(x86_64::RSP).offset(offset)),
                Some(_) => return None,
                None => Storage::Memory(self.word_on_entry(registers, address)?),
            },
            _ => return None,
        };
        Some(vec![(storage, size)])
    }

    /// A pointer in a register or a stack slot, perhaps with an offset.
    fn word_on_entry(&self, registers: &Registers, word: &Expr) -> Option<Expr> {
        let storage = match word {
            Expr::Binary(BinaryOp::Add, base, offset) if let Expr::Const(offset) = **offset => {
                return Some(self.word_on_entry(registers, base)?.offset(offset as i64));
            }
            Expr::Load(slot, 8) => Storage::Memory((**slot).clone()),
            _ => Storage::Value(word.clone()),
        };
        match &self.trace(registers, &storage, 8)?[..] {
            [(Storage::Value(word), 8)] => Some(word.clone()),
            [(Storage::Memory(slot), 8)] => Some(slot.clone().load(8)),
            _ => None,
        }
    }

    /// The first value of a byte of the stack.
    fn first(&self, offset: i64) -> Option<Origin> {
        let stored = self.first_stores.get(&offset).copied().flatten();
        stored.or(untouched(offset))
    }

    /// Runs an instruction that moves bytes. `None` for any other.
    fn step(&mut self, registers: &mut Registers, at: &Instruction) -> Option<()> {
        use Mnemonic::{Add, And, Lea, Push, Shr, Sub};
        let destination = carrier(at.op0_register());
        let immediate = at.try_immediate(1).ok().map(|bits| bits as i64);
        let content = match (at.mnemonic(), destination.map(|carrier| registers.get(carrier))) {
            (Push, _) => {
                let top = registers.frame_offset(&Expr::Reg(x86_64::RSP))? - 8;
                // This may only make room for a slot, which is then still to be filled.
                self.stack.extend((top..top + 8).map(|offset| (offset, None)));
                registers.0.insert(Carrier::General(x86_64::RSP), Content::Frame(top));
                return Some(());
            }
            (Lea, _) => Content::Frame(registers.operand_offset(at)?),
            (Add, Some(Content::Frame(offset))) => Content::Frame(offset + immediate?),
            (Sub, Some(Content::Frame(offset))) => Content::Frame(offset - immediate?),
            (And, Some(Content::Frame(offset))) => Content::Frame(offset - REALIGNMENT),
            (And, Some(Content::Bytes(bytes))) if immediate == Some(1) => {
                Content::Bytes(vec![match *bytes.first()? {
                    Some(Origin::Register(Carrier::General(general), 0)) => {
                        Some(Origin::LowBit(general))
                    }
                    // In memory a `bool` is 0 or 1 already.
                    Some(origin @ (Origin::Stack(_) | Origin::LowBit(_))) => Some(origin),
                    _ => None,
                }])
            }
            (Shr, Some(Content::Bytes(bytes))) if immediate? % 8 == 0 => {
                let kept = immediate? as usize / 8..bytes.len().min(at.op0_register().size());
                Content::Bytes(bytes.get(kept)?.to_vec())
            }
            (mnemonic, _) if is_move(mnemonic) && at.op_count() == 2 => {
                self.source(registers, at)?
            }
            _ => return None,
        };
        match (destination, content) {
            _ if is_high_byte(at.op0_register()) => return None,
            (Some(carrier), content) => drop(registers.0.insert(carrier, content)),
            (None, Content::Bytes(mut bytes)) => {
                bytes.resize(at.memory_size().size(), None);
                self.store(registers.operand_offset(at)?, &bytes);
            }
            (None, Content::Frame(_)) => return None,
        }
        Some(())
    }

    /// What a move copies.
    fn source(&self, registers: &Registers, at: &Instruction) -> Option<Content> {
        if at.op1_kind() == OpKind::Memory {
            let start = registers.operand_offset(at)?;
            let byte = |offset| self.stack.get(&offset).copied().unwrap_or(untouched(offset));
            return Some(Content::Bytes(
                (start..).take(at.memory_size().size()).map(byte).collect(),
            ));
        }
        let source = at.op1_register();
        let size = match at.mnemonic() {
            Mnemonic::Movd | Mnemonic::Vmovd | Mnemonic::Movss | Mnemonic::Vmovss => 4,
            Mnemonic::Movq | Mnemonic::Vmovq | Mnemonic::Movsd | Mnemonic::Vmovsd => 8,
            _ => source.size(),
        };
        match registers.get(carrier(source)?) {
            Content::Bytes(bytes) => {
                let skipped = usize::from(is_high_byte(source));
                Some(Content::Bytes(bytes.into_iter().skip(skipped).take(size).collect()))
            }
            frame => (size == 8).then_some(frame),
        }
    }

    /// Marks all that an instruction writes as unknown.
    fn forget(
        &mut self,
        registers: &mut Registers,
        at: &Instruction,
        factory: &mut InstructionInfoFactory,
    ) {
        let info = factory.info(at);
        // A stack probe stores a zero wherever the stack pointer happens to be.
        let is_probe = at.memory_base() == Register::RSP
            && at.memory_displacement64() == 0
            && at.try_immediate(1).is_ok_and(|value| value == 0);
        if info.used_memory().iter().any(|memory| is_write(memory.access()))
            && !is_probe
            && let Some(offset) = registers.operand_offset(at)
        {
            self.store(offset, &vec![None; at.memory_size().size()]);
        }
        for used in info.used_registers().iter().filter(|used| is_write(used.access())) {
            if let Some(written) = carrier(used.register()) {
                registers.0.insert(written, Content::Bytes(Vec::new()));
            }
        }
    }

    fn store(&mut self, offset: i64, bytes: &[Option<Origin>]) {
        for (offset, byte) in (offset..).zip(bytes) {
            self.stack.insert(offset, *byte);
            // Under the Microsoft ABI the prologue stores parameters in the caller's frame. What
            // the body stores there is an assignment.
            if offset < 0 || self.states.is_empty() {
                self.first_stores.entry(offset).or_insert(*byte);
            }
        }
    }
}

impl Registers {
    fn get(&self, carrier: Carrier) -> Content {
        let size = if let Carrier::General(_) = carrier { 8 } else { 32 };
        match self.0.get(&carrier) {
            Some(content) => content.clone(),
            None if carrier == Carrier::General(x86_64::RSP) => Content::Frame(0),
            None => {
                Content::Bytes((0..size).map(|at| Some(Origin::Register(carrier, at))).collect())
            }
        }
    }

    fn bytes(&self, carrier: Carrier) -> Option<Bytes> {
        let Content::Bytes(bytes) = self.get(carrier) else { return None };
        Some(bytes)
    }

    /// How far `address` is from the stack pointer on entry.
    fn frame_offset(&self, address: &Expr) -> Option<i64> {
        match address {
            Expr::Reg(base) if let Content::Frame(offset) = self.get(Carrier::General(*base)) => {
                Some(offset)
            }
            Expr::Binary(BinaryOp::Add, base, offset) if let Expr::Const(offset) = **offset => {
                Some(self.frame_offset(base)? + i64::from(i32::try_from(offset as i64).ok()?))
            }
            _ => None,
        }
    }

    fn operand_offset(&self, at: &Instruction) -> Option<i64> {
        let Carrier::General(base) = carrier(at.memory_base())? else { return None };
        if at.memory_index() != Register::None {
            return None;
        }
        self.frame_offset(&Expr::Reg(base).offset(at.memory_displacement64() as i64))
    }
}

/// What a byte of the stack holds before anything is stored there.
fn untouched(offset: i64) -> Option<Origin> {
    (offset >= 8).then_some(Origin::Stack(offset))
}

/// Joins bytes that lay side by side.
fn pieces(bytes: &[Option<Origin>]) -> Vec<(Storage, u32)> {
    let follows = |left: &Option<Origin>, right: &Option<Origin>| match *left {
        Some(Origin::Register(carrier, at)) => *right == Some(Origin::Register(carrier, at + 1)),
        Some(Origin::Stack(offset)) => *right == Some(Origin::Stack(offset + 1)),
        Some(Origin::LowBit(_)) => false,
        None => right.is_none(),
    };
    let masked =
        |op, general, by| Storage::Value(Expr::binary(op, Expr::Reg(general), Expr::Const(by)));
    let piece = |run: &[Option<Origin>]| {
        let storage = match run[0] {
            Some(Origin::Register(Carrier::General(general), 0)) => {
                Storage::Value(Expr::Reg(general))
            }
            Some(Origin::Register(Carrier::General(general), at)) => {
                masked(BinaryOp::Shr, general, 8 * u64::from(at))
            }
            Some(Origin::Register(Carrier::Vector(vector), 0)) => Storage::Vector(vector),
            Some(Origin::LowBit(general)) => masked(BinaryOp::And, general, 1),
            Some(Origin::Stack(offset)) => Storage::Memory(Expr::Reg(x86_64::RSP).offset(offset)),
            _ => Storage::Missing,
        };
        (storage, run.len() as u32)
    };
    bytes.chunk_by(follows).map(piece).collect()
}

/// The loop that touches each page of a large frame ends when the stack pointer reaches `r11`.
fn is_stack_probe_test(at: &Instruction) -> bool {
    at.mnemonic() == Mnemonic::Cmp
        && [at.op0_register(), at.op1_register()] == [Register::RSP, Register::R11]
}

fn is_high_byte(register: Register) -> bool {
    matches!(register, Register::AH | Register::BH | Register::CH | Register::DH)
}
