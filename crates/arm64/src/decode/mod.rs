//! Decodes the instructions that must be understood: those that branch or depend on their own
//! address, those that move data, and those that stubs are made of.

mod memory;
mod operands;
mod register_ops;

use callscope_model::FileAddress;

pub(crate) use memory::{Direction, Indexing, Transfer};
pub(crate) use operands::{Operands, general};
pub(crate) use register_ops::{Operation, Shift};

use crate::INSTRUCTION;

/// A general register's number, [`SP`] or [`ZERO`].
pub(crate) type Register = u8;
pub(crate) const FRAME: Register = 29;
pub(crate) const LINK: Register = 30;
pub(crate) const SP: Register = 31;
/// Machine code gives it the number of [`SP`], and each instruction has only one of the two.
pub(crate) const ZERO: Register = 63;

/// System registers, by the 15 bits that name them.
pub(crate) const THREAD_POINTER: u32 = 0x5e82;
pub(crate) const COUNTER: u32 = 0x5f02;
pub(crate) const FLAGS: u32 = 0x5a10;

/// Hints, by their numbers.
pub(crate) const NOP: u32 = 0;
pub(crate) const YIELD: u32 = 1;
pub(crate) const STRIP_LINK: u32 = 7;

/// An instruction. One that is not `wide` works on the low halves, and clears the upper one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Op {
    Constant {
        to: Register,
        value: u64,
    },
    /// Replaces 16 bits.
    Insert {
        to: Register,
        wide: bool,
        value: u64,
        shift: u32,
    },
    /// `adr`, or `adrp` if it gives a page.
    Address {
        to: Register,
        target: FileAddress,
        is_page: bool,
    },
    AddConstant {
        to: Register,
        from: Register,
        wide: bool,
        value: i64,
        sets_flags: bool,
    },
    /// `value` is the mask of an `and`, `orr` or `eor`.
    Mask {
        op: Operation,
        to: Register,
        from: Register,
        wide: bool,
        value: u64,
        sets_flags: bool,
    },
    /// The right operand is shifted or extended first.
    Compute {
        op: Operation,
        to: Register,
        left: Register,
        right: Register,
        shift: Shift,
        wide: bool,
        sets_flags: bool,
    },
    /// `ubfm` or `sbfm`: the shifts, extensions and extractions by a constant.
    Bitfield {
        to: Register,
        from: Register,
        wide: bool,
        signed: bool,
        rotation: u32,
        top: u32,
    },
    Multiply {
        to: Register,
        factors: [Register; 2],
        addend: Register,
        wide: bool,
        subtracts: bool,
    },
    Transfer(Transfer),
    /// A load from an address relative to the instruction's own. Its base is meaningless.
    Literal {
        load: Transfer,
        target: FileAddress,
    },
    /// A store gives its outcome in `status`.
    Exclusive {
        transfer: Transfer,
        status: Register,
    },
    Jump {
        target: FileAddress,
        links: bool,
    },
    Branch {
        test: Test,
        target: FileAddress,
    },
    Indirect {
        to: Register,
        kind: Indirect,
        is_signed: bool,
    },
    ReadSystem {
        to: Register,
        which: u32,
    },
    WriteSystem {
        from: Register,
        which: u32,
    },
    Hint(u32),
    SystemCall,
    /// `brk`, with its number.
    Breakpoint(u32),
    /// `udf`, which is also what zeros are.
    Trap,
    /// No instruction has this encoding.
    Invalid,
    /// One of SVE or SME.
    Scalable,
    /// It works only where it is: one of the three parts of a copy, for example.
    Bound,
    /// It does the same at any address, and goes on to the next instruction.
    Other,
}

/// When a conditional branch is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Test {
    /// A bit for each value of N, Z, C and V at which it is.
    Flags(u16),
    /// If any of these bits is set, or with `if_clear` if none is.
    Bits { register: Register, mask: u64, if_clear: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Indirect {
    Jump,
    Call,
    Return,
}

/// The 32 bits of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Word(pub u32);

impl Word {
    /// The first of some bytes.
    pub fn of(bytes: &[u8]) -> Option<Word> {
        Some(Word(u32::from_le_bytes(*bytes.first_chunk()?)))
    }

    pub fn bits(self, lowest: u32, count: u32) -> u32 {
        self.0 >> lowest & ((1 << count) - 1)
    }

    pub fn bit(self, number: u32) -> bool {
        self.bits(number, 1) == 1
    }

    pub fn signed_bits(self, lowest: u32, count: u32) -> i64 {
        ((self.0 << (32 - lowest - count)).cast_signed() >> (32 - count)).into()
    }

    pub fn is(self, mask: u32, value: u32) -> bool {
        self.0 & mask == value
    }

    /// The register in a field where 31 is the stack pointer.
    pub fn register_or_sp(self, lowest: u32) -> Register {
        self.bits(lowest, 5) as Register
    }

    /// The register in a field where 31 is zero.
    pub fn register(self, lowest: u32) -> Register {
        let number = self.register_or_sp(lowest);
        if number == SP { ZERO } else { number }
    }

    /// Whether an indirect branch may land on it, where that is checked: `bti`, `paciasp` or
    /// `pacibsp`.
    pub fn is_landing_pad(self) -> bool {
        self.is(0xffff_ff3f, 0xd503_241f) || self.is(0xffff_ffbf, 0xd503_233f)
    }

    /// What it does if it is at `address`.
    pub fn decode(self, address: FileAddress) -> Op {
        match self.bits(25, 4) {
            0b0000 if self.0 >> 16 == 0 => Op::Trap,
            0b0000 if self.bit(31) => Op::Scalable,
            0b0000 | 0b0001 | 0b0011 => Op::Invalid,
            0b0010 => Op::Scalable,
            0b1000 | 0b1001 => self.with_constant(address),
            0b1010 | 0b1011 => self.control(address),
            0b0101 | 0b1101 => self.with_registers(),
            0b0111 | 0b1111 => Op::Other,
            _ => self.with_memory(address),
        }
    }

    fn control(self, address: FileAddress) -> Op {
        let target = |lowest, count| address.offset(4 * self.signed_bits(lowest, count));
        let test = |mask| Test::Bits { register: self.register(0), mask, if_clear: !self.bit(24) };
        if self.is(0x7c00_0000, 0x1400_0000) {
            Op::Jump { target: target(0, 26), links: self.bit(31) }
        } else if self.is(0xff00_0000, 0x5400_0000) {
            Op::Branch { test: Test::Flags(truth_table(self.bits(0, 4))), target: target(5, 19) }
        } else if self.is(0x7e00_0000, 0x3400_0000) {
            let mask = if self.bit(31) { u64::MAX } else { u32::MAX.into() };
            Op::Branch { test: test(mask), target: target(5, 19) }
        } else if self.is(0x7e00_0000, 0x3600_0000) {
            let number = self.bits(31, 1) << 5 | self.bits(19, 5);
            Op::Branch { test: test(1 << number), target: target(5, 14) }
        } else if self.is(0xfe9f_f000, 0xd61f_0000) || self.is(0xffdf_f800, 0xd71f_0800) {
            self.indirect()
        } else {
            self.system()
        }
    }

    fn indirect(self) -> Op {
        let is_signed = self.bit(11);
        let (kind, to) = match self.bits(21, 2) {
            0 => (Indirect::Jump, self.register(5)),
            1 => (Indirect::Call, self.register(5)),
            2 => (Indirect::Return, if is_signed { LINK } else { self.register(5) }),
            _ => return Op::Invalid,
        };
        Op::Indirect { to, kind, is_signed }
    }

    fn system(self) -> Op {
        const START_STREAMING: u32 = 0xd503_417f;
        let which = self.bits(5, 15);
        match self.0 {
            _ if self.is(0xffff_f01f, 0xd503_201f) => Op::Hint(self.bits(5, 7)),
            _ if self.is(0xffff_f9ff, START_STREAMING) => Op::Scalable,
            _ if self.is(0xfff0_0000, 0xd530_0000) => {
                Op::ReadSystem { to: self.register(0), which }
            }
            _ if self.is(0xfff0_0000, 0xd510_0000) => {
                Op::WriteSystem { from: self.register(0), which }
            }
            _ if self.is(0xffc0_0000, 0xd500_0000) => Op::Other,
            _ if self.is(0xffe0_001f, 0xd400_0001) => Op::SystemCall,
            _ if self.is(0xffe0_001f, 0xd420_0000) => Op::Breakpoint(self.bits(5, 16)),
            // Calls of a hypervisor, returns from exceptions, and branches newer than this code.
            _ => Op::Bound,
        }
    }
}

impl Op {
    /// Whether the next instruction can run after this one. A call is taken to return.
    pub fn falls_through(&self) -> bool {
        match *self {
            Op::Jump { links, .. } => links,
            Op::Indirect { kind, .. } => kind == Indirect::Call,
            // Debuggers use these, and the kernel's warnings. Compilers trap with others.
            Op::Breakpoint(number) => matches!(number, 0 | 0x800 | 0xf000),
            Op::Trap | Op::Invalid => false,
            _ => true,
        }
    }

    pub fn is_call(&self) -> bool {
        matches!(self, Op::Jump { links: true, .. } | Op::Indirect { kind: Indirect::Call, .. })
    }

    /// Where it may jump, if it says so itself and is no call.
    pub fn jump_target(&self) -> Option<FileAddress> {
        match *self {
            Op::Jump { target, links: false } | Op::Branch { target, .. } => Some(target),
            _ => None,
        }
    }

    /// The register that it copies, and where to, if it does nothing else.
    pub fn as_copy(&self) -> Option<(Register, Register)> {
        match *self {
            Op::Compute {
                op: Operation::Or, to, left: ZERO, right, shift: Shift::Left(0), ..
            } => Some((right, to)),
            Op::AddConstant { to, from, value: 0, sets_flags: false, .. } => Some((from, to)),
            _ => None,
        }
    }
}

/// For one of the 16 conditions, a bit for each value of the flags at which it holds.
fn truth_table(condition: u32) -> u16 {
    let mut table = 0;
    for flags in 0..16 {
        let [n, z, c, v] = [3, 2, 1, 0].map(|bit| flags >> bit & 1 == 1);
        let holds = [z, c, n, v, c && !z, n == v, n == v && !z, true][condition as usize / 2];
        let is_negated = condition % 2 == 1 && condition != 15;
        table |= u16::from(holds != is_negated) << flags;
    }
    table
}

/// The instructions of `bytes`, each after its address.
pub(crate) fn words(bytes: &[u8], start: FileAddress) -> impl Iterator<Item = (FileAddress, Word)> {
    let all = bytes.as_chunks().0.iter().zip(0..);
    all.map(move |(word, index)| (start + index * INSTRUCTION, Word(u32::from_le_bytes(*word))))
}
