//! Assembles stubs. None of its instructions changes the flags, so no stub has to save them.

pub(crate) mod encode;

use crate::decode::{Direction, Indexing, Operation, Register, SP, Shift, ZERO};

/// The assembler uses it for an offset that an instruction has no room for.
pub(crate) const TEMP: Register = 12;

/// A place in the code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Label(usize);

#[derive(Default)]
pub(crate) struct Assembler {
    words: Vec<u32>,
    /// The index of the instruction that each label stands at.
    labels: Vec<Option<usize>>,
    /// The branches that lack their distances, by their indexes.
    branches: Vec<(usize, Label)>,
    /// What the code does, each from the instruction with this index on.
    pub comments: Vec<(usize, &'static str)>,
}

impl Assembler {
    pub fn put(&mut self, word: u32) {
        self.words.push(word);
    }

    /// Says what the next instructions do, for a listing.
    pub fn comment(&mut self, text: &'static str) {
        self.comments.push((self.words.len(), text));
    }

    pub fn labels<const N: usize>(&mut self) -> [Label; N] {
        [(); N].map(|()| {
            self.labels.push(None);
            Label(self.labels.len() - 1)
        })
    }

    pub fn place(&mut self, label: Label) {
        self.labels[label.0] = Some(self.words.len());
    }

    /// A label for the next instruction.
    pub fn here(&mut self) -> Label {
        let [label] = self.labels();
        self.place(label);
        label
    }

    /// How many bytes of code come before a label.
    pub fn offset_of(&self, label: Label) -> u64 {
        4 * self.labels[label.0].expect("every label that is used is placed") as u64
    }

    /// The code. `None` if a branch cannot reach its label.
    pub fn finish(&self) -> Option<Vec<u8>> {
        let mut words = self.words.clone();
        for (index, label) in &self.branches {
            let distance = self.offset_of(*label) as i64 - 4 * *index as i64;
            words[*index] = encode::with_distance(words[*index], distance)?;
        }
        Some(words.into_iter().flat_map(u32::to_le_bytes).collect())
    }

    fn branch(&mut self, word: u32, to: Label) {
        self.branches.push((self.words.len(), to));
        self.put(word);
    }

    pub fn jump(&mut self, to: Label) {
        self.branch(encode::JUMP, to);
    }

    pub fn call(&mut self, to: Label) {
        self.branch(encode::CALL, to);
    }

    pub fn ret(&mut self) {
        self.put(encode::RETURN);
    }

    pub fn if_zero(&mut self, register: Register, to: Label) {
        self.branch(encode::branch_on_zero(register, true), to);
    }

    pub fn if_not_zero(&mut self, register: Register, to: Label) {
        self.branch(encode::branch_on_zero(register, false), to);
    }

    /// These two reach only 32 KiB.
    pub fn if_set(&mut self, register: Register, bit: u32, to: Label) {
        self.branch(encode::branch_on_bit(register, bit, true), to);
    }

    pub fn if_clear(&mut self, register: Register, bit: u32, to: Label) {
        self.branch(encode::branch_on_bit(register, bit, false), to);
    }

    /// These two change [`TEMP`].
    pub fn if_equal(&mut self, left: Register, right: Register, to: Label) {
        self.compute(Operation::Xor, TEMP, left, right);
        self.if_zero(TEMP, to);
    }

    pub fn if_different(&mut self, left: Register, right: Register, to: Label) {
        self.compute(Operation::Xor, TEMP, left, right);
        self.if_not_zero(TEMP, to);
    }

    pub fn copy(&mut self, to: Register, from: Register) {
        if from == SP {
            self.put(encode::add_constant(to, SP, 0));
        } else if to != from {
            self.compute(Operation::Or, to, ZERO, from);
        }
    }

    pub fn constant(&mut self, to: Register, value: u64) {
        let mut keeps = false;
        for shift in [0, 16, 32, 48] {
            let part = (value >> shift) as u16;
            if part != 0 || value == 0 && shift == 0 {
                self.put(encode::move_wide(to, part, shift, keeps));
                keeps = true;
            }
        }
    }

    /// Changes [`TEMP`] for 16 MiB or more.
    pub fn add_constant(&mut self, to: Register, mut from: Register, value: i64) {
        if value.unsigned_abs() >= 1 << 24 {
            assert!(from != TEMP, "the constant would replace the operand");
            self.constant(TEMP, value.cast_unsigned());
            return self.compute(Operation::Add, to, from, TEMP);
        }
        let low = value % 0x1000;
        if value != low {
            self.put(encode::add_constant(to, from, value - low));
            from = to;
        }
        if low != 0 || from != to {
            self.put(encode::add_constant(to, from, low));
        }
    }

    pub fn compute(&mut self, op: Operation, to: Register, left: Register, right: Register) {
        self.put(encode::compute(op, to, left, right, Shift::Left(0)));
    }

    /// `to = base + (index << shift)`
    pub fn add_scaled(&mut self, to: Register, base: Register, index: Register, shift: u32) {
        self.put(encode::compute(Operation::Add, to, base, index, Shift::Left(shift)));
    }

    /// Takes `count` bits, from the bit `lowest` up.
    pub fn extract(&mut self, to: Register, from: Register, lowest: u32, count: u32) {
        self.put(encode::bitfield(to, from, lowest, lowest + count - 1, false));
    }

    pub fn shift_right(&mut self, to: Register, from: Register, amount: u32) {
        self.extract(to, from, amount, 64 - amount);
    }

    pub fn shift_left(&mut self, to: Register, from: Register, amount: u32) {
        self.put(encode::bitfield(to, from, (64 - amount) % 64, 63 - amount, false));
    }

    /// Leaves 1 in `to` if `left` is below `right` as an unsigned number, and else 0. That is the
    /// borrow of their difference. `to` is neither of them. Changes [`TEMP`].
    pub fn is_below(&mut self, to: Register, left: Register, right: Register) {
        self.compute(Operation::Subtract, to, left, right);
        self.compute(Operation::XorNot, TEMP, left, right);
        self.compute(Operation::And, to, to, TEMP);
        self.compute(Operation::AndNot, TEMP, right, left);
        self.compute(Operation::Or, to, to, TEMP);
        self.shift_right(to, to, 63);
    }

    /// The base and the offset with which one instruction reaches an address.
    fn reach(&mut self, size: u8, base: Register, offset: u64) -> (Register, u64) {
        let size = u64::from(size);
        if offset.is_multiple_of(size) && offset / size < 0x1000 {
            return (base, offset);
        }
        let rest = if offset.is_multiple_of(size) { offset % 0x1000 } else { 0 };
        self.add_constant(TEMP, base, (offset - rest).cast_signed());
        (TEMP, rest)
    }

    pub fn load_part(&mut self, size: u8, to: Register, base: Register, offset: u64) {
        let (base, offset) = self.reach(size, base, offset);
        self.put(encode::transfer(Direction::Load, size, to, base, offset));
    }

    pub fn store_part(&mut self, size: u8, from: Register, base: Register, offset: u64) {
        let (near, offset) = self.reach(size, base, offset);
        assert!(from != TEMP || near == base, "the address has replaced the value");
        self.put(encode::transfer(Direction::Store, size, from, near, offset));
    }

    pub fn load(&mut self, to: Register, base: Register, offset: u64) {
        self.load_part(8, to, base, offset);
    }

    pub fn store(&mut self, from: Register, base: Register, offset: u64) {
        self.store_part(8, from, base, offset);
    }

    pub fn store_vector(&mut self, size: u8, vector: u8, base: Register, offset: u64) {
        let (base, offset) = self.reach(size, base, offset);
        self.put(encode::store_vector(size, vector, base, offset));
    }

    pub fn load_pair(&mut self, pair: [Register; 2], base: Register, offset: i64) {
        self.put(encode::pair(true, pair, base, offset, Indexing::Offset));
    }

    pub fn store_pair(&mut self, pair: [Register; 2], base: Register, offset: i64) {
        self.put(encode::pair(false, pair, base, offset, Indexing::Offset));
    }

    /// Later loads and stores come after it. Changes [`TEMP`].
    pub fn load_acquire(&mut self, to: Register, base: Register, offset: u64) {
        self.add_constant(TEMP, base, offset.cast_signed());
        self.put(encode::load_acquire(to, TEMP));
    }

    /// Earlier loads and stores come before it. Changes [`TEMP`].
    pub fn store_release(&mut self, from: Register, base: Register, offset: u64) {
        self.add_constant(TEMP, base, offset.cast_signed());
        self.put(encode::store_release(from, TEMP));
    }
}
