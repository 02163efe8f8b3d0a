//! What a function's instructions do with its parameters, up to its first branch or call.
//!
//! Without optimisation, debug info gives a parameter only the stack slot that the prologue copies
//! it to. Running the prologue on symbols shows which register each byte of that slot came from. A
//! [`crate::Processor`] does the running, and keeps the state here.

use callscope_arch::Registers;
use callscope_model::{BinaryOp, Expr, FileAddress, Location, Reg, Storage};
use rustc_hash::FxHashMap;

use crate::instruction::Carrier;

/// No more instructions than this are followed.
pub const MAX_INSTRUCTIONS: usize = 512;
/// Larger values are not copied into the frame from registers.
const MAX_SPILL: u32 = 64;
/// Aligning the stack pointer moves it by an unknown amount. Moving it this far keeps the slots
/// that are addressed from it apart from all others.
pub const REALIGNMENT: i64 = 1 << 40;

/// Where one byte was on entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// In a register, at this offset.
    Register(Carrier, u8),
    /// The lowest bit of a register: a `bool`, whose other bits the function clears.
    LowBit(Reg),
    /// At this offset from the stack pointer.
    Stack(i64),
}

/// The bytes of a value, from the lowest. Any beyond the last are unknown too.
pub type Bytes = Vec<Option<Origin>>;

/// What a register holds.
#[derive(Clone, Debug)]
pub enum Content {
    /// Copies of bytes.
    Bytes(Bytes),
    /// The stack pointer on entry, plus this.
    Frame(i64),
}

impl Content {
    /// A value about which nothing is known.
    pub const UNKNOWN: Content = Content::Bytes(Vec::new());

    /// What is left of it when all but its lowest bit is cleared.
    pub fn low_bit(&self) -> Content {
        let Content::Bytes(bytes) = self else { return Content::UNKNOWN };
        Content::Bytes(vec![match bytes.first().copied().flatten() {
            Some(Origin::Register(Carrier::General(general), 0)) => Some(Origin::LowBit(general)),
            // In memory a `bool` is 0 or 1 already.
            Some(origin @ (Origin::Stack(_) | Origin::LowBit(_))) => Some(origin),
            _ => None,
        }])
    }
}

/// The registers at one instruction.
#[derive(Clone, Debug)]
pub struct State {
    stack_pointer: Reg,
    changed: FxHashMap<Carrier, Content>,
}

impl State {
    /// What a register holds.
    pub fn get(&self, carrier: Carrier) -> Content {
        let size = if let Carrier::General(_) = carrier { 8 } else { 32 };
        match self.changed.get(&carrier) {
            Some(content) => content.clone(),
            None if carrier == Carrier::General(self.stack_pointer) => Content::Frame(0),
            None => {
                Content::Bytes((0..size).map(|at| Some(Origin::Register(carrier, at))).collect())
            }
        }
    }

    /// Gives a register a value.
    pub fn set(&mut self, carrier: Carrier, content: Content) {
        self.changed.insert(carrier, content);
    }

    /// How far `address` is from the stack pointer on entry.
    pub fn frame_offset(&self, address: &Expr) -> Option<i64> {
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
}

/// The start of one function, as far as it has been followed.
pub struct Prologue {
    /// The registers after the last instruction that was followed.
    pub now: State,
    registers: &'static Registers,
    /// The registers before each instruction of the function's body.
    states: Vec<(FileAddress, State)>,
    stack: FxHashMap<i64, Option<Origin>>,
    /// What was first stored in each byte of the stack, as the body may assign to a parameter.
    first_stores: FxHashMap<i64, Option<Origin>>,
}

impl Prologue {
    /// The state at the entry.
    pub fn new(registers: &'static Registers) -> Prologue {
        Prologue {
            now: State { stack_pointer: registers.stack_pointer, changed: FxHashMap::default() },
            registers,
            states: Vec::new(),
            stack: FxHashMap::default(),
            first_stores: FxHashMap::default(),
        }
    }

    /// Notes that the next instruction to be followed is here, and belongs to the body.
    pub fn reach_body(&mut self, address: FileAddress) {
        self.states.push((address, self.now.clone()));
    }

    /// What the stack holds at an offset from the stack pointer on entry.
    pub fn load(&self, start: i64, size: usize) -> Bytes {
        let byte = |offset| self.stack.get(&offset).copied().unwrap_or(self.untouched(offset));
        (start..).take(size).map(byte).collect()
    }

    /// Writes to the stack.
    pub fn store(&mut self, start: i64, bytes: &[Option<Origin>]) {
        for (offset, byte) in (start..).zip(bytes) {
            self.stack.insert(offset, *byte);
            // Under the Microsoft ABI the prologue stores parameters in the caller's frame. What
            // the body stores there is an assignment.
            if offset < 0 || self.states.is_empty() {
                self.first_stores.entry(offset).or_insert(*byte);
            }
        }
    }

    /// Writes something that may only make room for a slot, which is then still to be filled.
    pub fn reserve(&mut self, start: i64, size: usize) {
        self.stack.extend((start..).take(size).map(|offset| (offset, None)));
    }

    /// The instructions of the function's body that were followed, in order.
    pub fn body_addresses(&self) -> Vec<FileAddress> {
        self.states.iter().map(|(address, _)| *address).collect()
    }

    /// Where the `size` bytes that are at `location`, just before the instruction at `address`, were
    /// on entry.
    pub fn on_entry(
        &self,
        address: FileAddress,
        location: &Location,
        size: u32,
    ) -> Option<Location> {
        let (_, state) = self.states.iter().find(|(at, _)| *at == address)?;
        let runs = match location {
            Location::Whole(storage) => &[(storage.clone(), size)][..],
            Location::Pieces(runs) => runs,
            Location::Unavailable(_) => return None,
        };
        let mut pieces = Vec::new();
        for (storage, size) in runs {
            let traced = self.trace(state, storage, *size);
            pieces.extend(traced.unwrap_or_else(|| vec![(Storage::Missing, *size)]));
        }
        pieces
            .iter()
            .any(|(storage, _)| *storage != Storage::Missing)
            .then(|| Location::from_pieces(pieces))
    }

    fn trace(&self, state: &State, storage: &Storage, size: u32) -> Option<Vec<(Storage, u32)>> {
        let held = |carrier| match state.get(carrier) {
            Content::Bytes(bytes) => Some(self.pieces(bytes.get(..size as usize)?)),
            Content::Frame(_) => None,
        };
        let storage = match storage {
            Storage::Value(Expr::Reg(general)) if size <= 8 => {
                return held(Carrier::General(*general));
            }
            Storage::Vector(vector) => return held(Carrier::Vector(*vector)),
            Storage::Memory(address) => match state.frame_offset(address) {
                Some(offset) if size <= MAX_SPILL => {
                    let slot: Bytes =
                        (offset..offset + i64::from(size)).map(|at| self.first(at)).collect();
                    return Some(self.pieces(&slot));
                }
                Some(offset) if offset >= self.registers.pushed_by_call => self.on_stack(offset),
                Some(_) => return None,
                None => Storage::Memory(self.word_on_entry(state, address)?),
            },
            _ => return None,
        };
        Some(vec![(storage, size)])
    }

    /// A pointer in a register or a stack slot, perhaps with an offset.
    fn word_on_entry(&self, state: &State, word: &Expr) -> Option<Expr> {
        let storage = match word {
            Expr::Binary(BinaryOp::Add, base, offset) if let Expr::Const(offset) = **offset => {
                return Some(self.word_on_entry(state, base)?.offset(offset as i64));
            }
            Expr::Load(slot, 8) => Storage::Memory((**slot).clone()),
            _ => Storage::Value(word.clone()),
        };
        match &self.trace(state, &storage, 8)?[..] {
            [(Storage::Value(word), 8)] => Some(word.clone()),
            [(Storage::Memory(slot), 8)] => Some(slot.clone().load(8)),
            _ => None,
        }
    }

    /// The first value of a byte of the stack.
    fn first(&self, offset: i64) -> Option<Origin> {
        let stored = self.first_stores.get(&offset).copied().flatten();
        stored.or(self.untouched(offset))
    }

    /// What a byte of the stack holds before anything is stored there.
    fn untouched(&self, offset: i64) -> Option<Origin> {
        (offset >= self.registers.pushed_by_call).then_some(Origin::Stack(offset))
    }

    fn on_stack(&self, offset: i64) -> Storage {
        Storage::Memory(Expr::Reg(self.registers.stack_pointer).offset(offset))
    }

    /// Joins bytes that lay side by side.
    fn pieces(&self, bytes: &[Option<Origin>]) -> Vec<(Storage, u32)> {
        let follows = |left: &Option<Origin>, right: &Option<Origin>| match *left {
            Some(Origin::Register(carrier, at)) => {
                *right == Some(Origin::Register(carrier, at + 1))
            }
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
                Some(Origin::Stack(offset)) => self.on_stack(offset),
                _ => Storage::Missing,
            };
            (storage, run.len() as u32)
        };
        bytes.chunk_by(follows).map(piece).collect()
    }
}
