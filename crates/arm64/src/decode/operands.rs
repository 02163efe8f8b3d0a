//! Which registers an instruction reads and writes.

use callscope_arch::arm64;
use callscope_code::{Carrier, CarrierSet};
use callscope_model::Reg;

use super::{Direction, FLAGS, Indexing, LINK, Op, Register, Test, Transfer, Word, ZERO};

const CONDITION: Carrier = Carrier::General(arm64::FLAGS);

/// What one instruction touches.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Operands {
    /// It certainly needs their values.
    pub read: CarrierSet,
    /// It certainly sets them.
    pub written: CarrierSet,
    /// It may read or change them, or does so in a way that proves nothing.
    pub unclear: CarrierSet,
    pub writes_memory: bool,
}

pub(crate) fn general(register: Register) -> Carrier {
    Carrier::General(Reg(register.into()))
}

fn add(set: &mut CarrierSet, registers: &[Register]) {
    for register in registers.iter().filter(|register| **register != ZERO) {
        set.insert(general(*register));
    }
}

impl Operands {
    pub fn of(word: Word, op: &Op) -> Operands {
        let mut all = Operands::default();
        match *op {
            Op::Constant { to, .. } | Op::Address { to, .. } => all.note(to, &[], false),
            Op::Insert { to, .. } => all.note(to, &[to], false),
            Op::AddConstant { to, from, sets_flags, .. }
            | Op::Mask { to, from, sets_flags, .. } => {
                all.note(to, &[from], sets_flags);
            }
            Op::Compute { to, left, right, sets_flags, .. } => {
                all.note(to, &[left, right], sets_flags)
            }
            Op::Bitfield { to, from, .. } => all.note(to, &[from], false),
            Op::Multiply { to, factors: [left, right], addend, .. } => {
                all.note(to, &[left, right, addend], false);
            }
            Op::Transfer(transfer) => all.transfer(&transfer),
            Op::Literal { load, .. } => all.transfer(&Transfer { base: ZERO, ..load }),
            Op::Exclusive { transfer, status } => {
                all.transfer(&transfer);
                all.note(if transfer.is_load() { ZERO } else { status }, &[], false);
            }
            Op::Jump { .. } if op.is_call() => add(&mut all.unclear, &[LINK]),
            Op::Indirect { to, .. } if op.is_call() => {
                add(&mut all.unclear, &[LINK]);
                add(&mut all.read, &[to]);
            }
            Op::Indirect { to: from, .. }
            | Op::WriteSystem { from, .. }
            | Op::Branch { test: Test::Bits { register: from, .. }, .. } => {
                all.note(ZERO, &[from], matches!(op, Op::WriteSystem { which: FLAGS, .. }));
            }
            Op::Branch { .. } => all.read.insert(CONDITION),
            Op::ReadSystem { to, .. } => all.note(to, &[], false),
            // These sign, check or strip a pointer.
            Op::Hint(7 | 24..=31) => add(&mut all.unclear, &[LINK]),
            Op::Hint(8..=14) => add(&mut all.unclear, &[17]),
            Op::SystemCall => add(&mut all.unclear, &[0]),
            Op::Scalable | Op::Bound => all.anything(word),
            Op::Other => all.other(word),
            Op::Jump { .. } | Op::Hint(_) | Op::Breakpoint(_) | Op::Trap | Op::Invalid => {}
        }
        all
    }

    /// All that it may change.
    pub fn changed(&self) -> CarrierSet {
        self.written.union(self.unclear)
    }

    pub fn changes(&self, register: Register) -> bool {
        self.changed().contains(general(register))
    }

    fn note(&mut self, to: Register, from: &[Register], sets_flags: bool) {
        add(&mut self.written, &[to]);
        add(&mut self.read, from);
        if sets_flags {
            self.written.insert(CONDITION);
        }
    }

    fn transfer(&mut self, transfer: &Transfer) {
        add(&mut self.read, &[transfer.base]);
        if let Indexing::Register(index) = transfer.indexing {
            add(&mut self.read, &[index]);
        }
        if transfer.step().is_some() {
            add(&mut self.written, &[transfer.base]);
        }
        self.writes_memory = transfer.direction == Direction::Store;
        let set = match transfer.direction {
            Direction::Prefetch => return,
            Direction::Store => &mut self.read,
            Direction::Load | Direction::LoadSigned { .. } => &mut self.written,
        };
        for register in transfer.registers() {
            if transfer.is_vector {
                set.insert(Carrier::Vector(register));
            } else {
                add(set, &[register]);
            }
        }
    }

    /// For an instruction whose fields are not known: any may name what it changes.
    fn anything(&mut self, word: Word) {
        let first = word.register(0);
        add(&mut self.unclear, &[first, word.register(5), word.register(16)]);
        for number in 0..4 {
            self.unclear.insert(Carrier::Vector((word.register_or_sp(0) + number) % 32));
        }
        self.unclear.insert(CONDITION);
        self.writes_memory = true;
    }

    fn other(&mut self, word: Word) {
        let [to, left, right] = [0, 5, 16].map(|field| word.register(field));
        match word.bits(25, 4) {
            0b1000 | 0b1001 if word.is(0x1f80_0000, 0x1380_0000) => {
                self.note(to, &[left, right], false)
            }
            0b1000 | 0b1001 => self.note(to, &[left], false),
            0b0101 | 0b1101 => self.other_with_registers(word),
            0b0111 | 0b1111 => self.with_vectors(word),
            // Barriers, and the care of caches, which can clear a line.
            0b1010 | 0b1011 => self.writes_memory = true,
            _ if word.is(0x3f20_0c00, 0x3820_0000) => {
                self.note(to, &[word.register_or_sp(5), right], false);
                self.writes_memory = true;
            }
            _ => self.anything(word),
        }
    }

    fn other_with_registers(&mut self, word: Word) {
        let [to, left, right, addend] = [0, 5, 16, 10].map(|field| word.register(field));
        match word.bits(21, 4) {
            // A conditional comparison, with a register or a constant.
            0b0010 => self.note(ZERO, &[left, if word.bit(11) { ZERO } else { right }], true),
            // With the carry, or a conditional choice.
            0b0000 | 0b0100 => self.note(to, &[left, right], word.bit(29)),
            0b0110 if word.bit(30) => return self.note(to, &[left], false),
            _ if word.bit(24) => return self.note(to, &[left, right, addend], false),
            _ => return self.note(to, &[left, right], word.bit(29)),
        }
        self.read.insert(CONDITION);
    }

    /// An instruction that also adds to its destination is taken only to set it.
    fn with_vectors(&mut self, word: Word) {
        let [to, left, right, addend] =
            [0, 5, 16, 10].map(|it| Carrier::Vector(word.register_or_sp(it)));
        let is_float = word.is(0x5f00_0000, 0x1e00_0000);
        let converts = is_float && (!word.bit(21) || word.bits(10, 6) == 0);
        let copies = word.is(0xbfe0_8400, 0x0e00_0400);
        let (written, read): (_, &[Carrier]) = match word.bits(10, 4) {
            _ if converts && matches!(word.bits(16, 3), 2 | 3 | 7) => {
                add(&mut self.read, &[word.register(5)]);
                (Some(to), &[])
            }
            0b0011 | 0b0111 if copies && !word.bit(14) && !word.bit(13) => {
                add(&mut self.read, &[word.register(5)]);
                (Some(to), &[])
            }
            _ if converts || copies && word.bit(13) => {
                add(&mut self.written, &[word.register(0)]);
                (None, &[left])
            }
            // A comparison, with zero or a register, and a conditional one.
            0b1000 if is_float && word.bit(3) => (Some(CONDITION), &[left]),
            0b1000 if is_float => (Some(CONDITION), &[left, right]),
            low if is_float && low % 4 == 1 => (Some(CONDITION), &[left, right, CONDITION]),
            low if is_float && low % 4 == 3 => (Some(to), &[left, right, CONDITION]),
            low if is_float && low % 4 == 2 => (Some(to), &[left, right]),
            // Constants.
            low if is_float && low % 8 == 4 => (Some(to), &[]),
            _ if word.is(0x9ff8_0400, 0x0f00_0400) => (Some(to), &[]),
            _ if word.is(0x5f00_0000, 0x1f00_0000) => (Some(to), &[left, right, addend]),
            low if !is_float && !word.bit(24) && word.bit(21) && low % 4 != 2 => {
                (Some(to), &[left, right])
            }
            _ => (Some(to), &[left]),
        };
        written.into_iter().for_each(|carrier| self.written.insert(carrier));
        read.iter().for_each(|carrier| self.read.insert(*carrier));
    }
}
