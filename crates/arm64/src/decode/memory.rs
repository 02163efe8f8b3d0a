//! Decodes loads and stores.

use callscope_model::FileAddress;

use super::{Op, Register, Word};

/// A load or a store of one or two registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Transfer {
    pub direction: Direction,
    /// A vector register's number, if `is_vector`.
    pub first: Register,
    pub second: Option<Register>,
    pub is_vector: bool,
    /// The bytes of each register.
    pub size: u8,
    pub base: Register,
    pub offset: i64,
    pub indexing: Indexing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Store,
    Load,
    /// Extends the sign, to 64 bits if `wide` and else to 32.
    LoadSigned {
        wide: bool,
    },
    Prefetch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Indexing {
    /// The address is the base plus the offset.
    Offset,
    /// The same, and the base is set to that.
    Before,
    /// The address is the base, to which the offset is then added.
    After,
    /// The address is the base plus this register, perhaps extended and scaled.
    Register(Register),
}

impl Transfer {
    /// Its registers, in the order of their addresses.
    pub fn registers(&self) -> impl Iterator<Item = Register> + use<> {
        std::iter::once(self.first).chain(self.second)
    }

    pub fn is_load(&self) -> bool {
        matches!(self.direction, Direction::Load | Direction::LoadSigned { .. })
    }

    /// How far from the base its first byte is, if that is a constant.
    pub fn distance(&self) -> Option<i64> {
        match self.indexing {
            Indexing::Offset | Indexing::Before => Some(self.offset),
            Indexing::After => Some(0),
            Indexing::Register(_) => None,
        }
    }

    /// What it adds to its base.
    pub fn step(&self) -> Option<i64> {
        matches!(self.indexing, Indexing::Before | Indexing::After).then_some(self.offset)
    }
}

impl Word {
    pub(super) fn with_memory(self, address: FileAddress) -> Op {
        if self.is(0x3b00_0000, 0x1800_0000) {
            self.literal(address)
        } else if self.is(0x3a00_0000, 0x2800_0000) {
            self.pair()
        } else if self.is(0x3a00_0000, 0x3800_0000) {
            self.single()
        } else if self.is(0x3f00_0000, 0x0800_0000) {
            self.ordered()
        } else if self.is(0x3b20_0c00, 0x1900_0400) {
            // The three instructions of a copy or a fill must follow one another.
            Op::Bound
        } else {
            Op::Other
        }
    }

    fn moved(self, field: u32) -> Register {
        if self.bit(26) { self.register_or_sp(field) } else { self.register(field) }
    }

    fn transfer(self, direction: Direction, size: u8) -> Transfer {
        Transfer {
            direction,
            first: self.moved(0),
            second: None,
            is_vector: self.bit(26),
            size,
            base: self.register_or_sp(5),
            offset: 0,
            indexing: Indexing::Offset,
        }
    }

    fn direction(self) -> Direction {
        if self.bit(22) { Direction::Load } else { Direction::Store }
    }

    fn literal(self, address: FileAddress) -> Op {
        let load = match (self.bit(26), self.bits(30, 2)) {
            (true, 3) => return Op::Invalid,
            (false, 2) => self.transfer(Direction::LoadSigned { wide: true }, 4),
            (false, 3) => self.transfer(Direction::Prefetch, 8),
            (_, size) => self.transfer(Direction::Load, 4 << size),
        };
        Op::Literal { load, target: address.offset(4 * self.signed_bits(5, 19)) }
    }

    fn pair(self) -> Op {
        let (direction, size) = match (self.bit(26), self.bits(30, 2)) {
            (_, 3) => return Op::Other,
            (true, size) => (self.direction(), 4 << size),
            (false, 1) if self.bit(22) => (Direction::LoadSigned { wide: true }, 4),
            // It also stores a tag.
            (false, 1) => return Op::Other,
            (false, size) => (self.direction(), 4 << (size / 2)),
        };
        let all = [Indexing::Offset, Indexing::After, Indexing::Offset, Indexing::Before];
        Op::Transfer(Transfer {
            second: Some(self.moved(10)),
            offset: self.signed_bits(15, 7) * i64::from(size),
            indexing: all[self.bits(23, 2) as usize],
            ..self.transfer(direction, size)
        })
    }

    fn single(self) -> Op {
        let size = 1 << self.bits(30, 2);
        let (direction, size) = match (self.bit(26), self.bit(23)) {
            (_, false) => (self.direction(), size),
            (true, true) => (self.direction(), 16),
            (false, true) if size == 8 => (Direction::Prefetch, size),
            (false, true) => (Direction::LoadSigned { wide: !self.bit(22) }, size),
        };
        let (offset, indexing) = match (self.bit(24), self.bit(21), self.bits(10, 2)) {
            (true, ..) => (i64::from(self.bits(10, 12)) * i64::from(size), Indexing::Offset),
            (_, false, 1) => (self.signed_bits(12, 9), Indexing::After),
            (_, false, 3) => (self.signed_bits(12, 9), Indexing::Before),
            (_, false, _) => (self.signed_bits(12, 9), Indexing::Offset),
            (_, true, 2) => (0, Indexing::Register(self.register(16))),
            // Atomic operations, and loads through signed pointers.
            _ => return Op::Other,
        };
        Op::Transfer(Transfer { offset, indexing, ..self.transfer(direction, size) })
    }

    /// Exclusive loads and stores, and those that acquire or release.
    fn ordered(self) -> Op {
        let transfer = self.transfer(self.direction(), 1 << self.bits(30, 2));
        let status = self.register(16);
        match (self.bit(23), self.bit(21)) {
            (true, false) => Op::Transfer(transfer),
            (false, false) => Op::Exclusive { transfer, status },
            (false, true) if self.bit(31) => {
                let second = Some(self.register(10));
                Op::Exclusive { transfer: Transfer { second, ..transfer }, status }
            }
            // Compare and swap.
            _ => Op::Other,
        }
    }
}
