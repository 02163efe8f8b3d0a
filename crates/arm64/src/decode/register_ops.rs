//! Decodes the instructions that compute in general registers.

use callscope_model::FileAddress;

use super::{Op, Word};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Add,
    Subtract,
    And,
    AndNot,
    Or,
    OrNot,
    Xor,
    XorNot,
    DivideUnsigned,
    DivideSigned,
    ShiftLeft,
    ShiftRight,
    ShiftSigned,
}

/// What is done to an operand first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shift {
    Left(u32),
    Right(u32),
    Signed(u32),
    Rotate(u32),
    /// And then shifted left.
    Extend(Extension, u32),
}

/// Keeps the low bytes of a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extension {
    pub size: u8,
    pub signed: bool,
}

impl Word {
    pub(super) fn with_constant(self, address: FileAddress) -> Op {
        let wide = self.bit(31);
        let variant = self.bits(29, 2);
        let destination =
            |sets_flags| if sets_flags { self.register(0) } else { self.register_or_sp(0) };
        match self.bits(23, 3) {
            0b000 | 0b001 => {
                let distance = self.signed_bits(5, 19) << 2 | i64::from(variant);
                let page = FileAddress(address.0 & !0xfff).offset(distance << 12);
                let target = if wide { page } else { address.offset(distance) };
                Op::Address { to: self.register(0), target, is_page: wide }
            }
            0b010 => {
                let amount = i64::from(self.bits(10, 12) << (12 * self.bits(22, 1)));
                let sets_flags = self.bit(29);
                Op::AddConstant {
                    to: destination(sets_flags),
                    from: self.register_or_sp(5),
                    wide,
                    value: if self.bit(30) { -amount } else { amount },
                    sets_flags,
                }
            }
            0b100 => {
                let Some(value) = self.mask(wide) else { return Op::Invalid };
                let op = [Operation::And, Operation::Or, Operation::Xor][variant as usize % 3];
                let sets_flags = variant == 3;
                let to = destination(sets_flags);
                Op::Mask { op, to, from: self.register(5), wide, value, sets_flags }
            }
            0b101 => self.move_wide(wide, variant),
            0b110 if variant.is_multiple_of(2) && self.bit(22) == wide => Op::Bitfield {
                to: self.register(0),
                from: self.register(5),
                wide,
                signed: variant == 0,
                rotation: self.bits(16, 6),
                top: self.bits(10, 6),
            },
            _ => Op::Other,
        }
    }

    fn move_wide(self, wide: bool, variant: u32) -> Op {
        let to = self.register(0);
        let value = u64::from(self.bits(5, 16));
        let shift = 16 * self.bits(21, 2);
        match variant {
            _ if shift >= 32 && !wide => Op::Invalid,
            0 if wide => Op::Constant { to, value: !(value << shift) },
            0 => Op::Constant { to, value: !(value << shift) & u64::from(u32::MAX) },
            2 => Op::Constant { to, value: value << shift },
            3 => Op::Insert { to, wide, value, shift },
            _ => Op::Invalid,
        }
    }

    /// A mask is a run of ones, rotated within an element that is repeated to fill the register.
    fn mask(self, wide: bool) -> Option<u64> {
        let size = 1 << (self.bits(22, 1) << 6 | !self.bits(10, 6) & 0x3f).checked_ilog2()?;
        let ones = self.bits(10, 6) % size + 1;
        if ones == size || size == 64 && !wide {
            return None;
        }
        let mut mask = (1_u64 << ones) - 1;
        for doubling in size.ilog2()..6 {
            mask |= mask << (1 << doubling);
        }
        let mask = mask.rotate_right(self.bits(16, 6) % size);
        Some(if wide { mask } else { mask & u64::from(u32::MAX) })
    }

    pub(super) fn with_registers(self) -> Op {
        use Operation::*;
        let wide = self.bit(31);
        let [mut to, mut left, right] = [0, 5, 16].map(|field| self.register(field));
        let shifts = [Shift::Left, Shift::Right, Shift::Signed, Shift::Rotate];
        let mut shift = shifts[self.bits(22, 2) as usize](self.bits(10, 6));
        let mut sets_flags = self.bit(29);
        let sum = if self.bit(30) { Subtract } else { Add };
        let op = if self.is(0x1f00_0000, 0x0a00_0000) {
            sets_flags = self.bits(29, 2) == 3;
            let all = [[And, AndNot], [Or, OrNot], [Xor, XorNot]];
            all[self.bits(29, 2) as usize % 3][self.bits(21, 1) as usize]
        } else if self.is(0x1f20_0000, 0x0b00_0000) {
            sum
        } else if self.is(0x1fe0_0000, 0x0b20_0000) {
            let extension = Extension { size: 1 << self.bits(13, 2), signed: self.bit(15) };
            shift = Shift::Extend(extension, self.bits(10, 3));
            left = self.register_or_sp(5);
            to = if sets_flags { to } else { self.register_or_sp(0) };
            sum
        } else if self.is(0x7fe0_0000, 0x1ac0_0000) {
            shift = Shift::Left(0);
            match self.bits(10, 6) {
                2 => DivideUnsigned,
                3 => DivideSigned,
                8 => ShiftLeft,
                9 => ShiftRight,
                10 => ShiftSigned,
                _ => return Op::Other,
            }
        } else if self.is(0x7fe0_0000, 0x1b00_0000) {
            let addend = self.register(10);
            return Op::Multiply {
                to,
                factors: [left, right],
                addend,
                wide,
                subtracts: self.bit(15),
            };
        } else {
            return Op::Other;
        };
        Op::Compute { op, to, left, right, shift, wide, sets_flags }
    }
}
