//! The encodings of the few instructions that generated code is made of. All work on 64 bits.

use crate::decode::{Direction, Indexing, Operation, Register, Shift};

// These take a distance from `with_distance`.
pub const JUMP: u32 = 0x1400_0000;
pub const CALL: u32 = 0x9400_0000;

pub const RETURN: u32 = 0xd65f_03c0;
pub const SYSTEM_CALL: u32 = 0xd400_0001;

fn field(register: Register, lowest: u32) -> u32 {
    u32::from(register % 32) << lowest
}

fn registers(first: Register, second: Register) -> u32 {
    field(first, 0) | field(second, 5)
}

/// Gives a jump, a call or a branch its distance in bytes. `None` if it cannot reach that far.
pub fn with_distance(word: u32, distance: i64) -> Option<u32> {
    let (lowest, bits) = match word >> 25 & 0x3f {
        0b01_1010 => (5, 19),
        0b01_1011 => (5, 14),
        _ => (0, 26),
    };
    let count = distance / 4;
    let fits = (-1 << (bits - 1)..1 << (bits - 1)).contains(&count);
    fits.then_some(word | (count as u32 & ((1 << bits) - 1)) << lowest)
}

/// `cbz` or `cbnz`.
pub fn branch_on_zero(register: Register, if_zero: bool) -> u32 {
    0xb400_0000 | u32::from(!if_zero) << 24 | field(register, 0)
}

/// `tbz` or `tbnz`.
pub fn branch_on_bit(register: Register, bit: u32, if_set: bool) -> u32 {
    0x3600_0000 | (bit / 32) << 31 | u32::from(if_set) << 24 | (bit % 32) << 19 | field(register, 0)
}

/// `br`
pub fn jump_to(register: Register) -> u32 {
    0xd61f_0000 | field(register, 5)
}

/// `adrp`
pub fn page_address(to: Register, pages: i64) -> u32 {
    assert!((-1 << 20..1 << 20).contains(&pages), "a thunk lies within 4 GiB of its module");
    let pages = pages as u32;
    0x9000_0000 | (pages & 3) << 29 | (pages >> 2 & 0x7ffff) << 5 | field(to, 0)
}

/// `movz`, or `movk` if it `keeps` the other bits.
pub fn move_wide(to: Register, value: u16, shift: u32, keeps: bool) -> u32 {
    0xd280_0000 | u32::from(keeps) << 29 | (shift / 16) << 21 | u32::from(value) << 5 | field(to, 0)
}

/// `add` or `sub`, of up to 4095 or that many times 4096.
pub fn add_constant(to: Register, from: Register, value: i64) -> u32 {
    let size = value.unsigned_abs() as u32;
    let amount = if size < 0x1000 { size } else { 0x1000 | size >> 12 };
    assert!(size < 0x1000 || size & !0xff_f000 == 0, "{value} does not fit in an addition");
    0x9100_0000 | u32::from(value < 0) << 30 | amount << 10 | registers(to, from)
}

/// Only additions and the bitwise operations can shift their right operand.
pub fn compute(op: Operation, to: Register, left: Register, right: Register, shift: Shift) -> u32 {
    let opcode = match op {
        Operation::Add => 0x8b00_0000,
        Operation::Subtract => 0xcb00_0000,
        Operation::And => 0x8a00_0000,
        Operation::AndNot => 0x8a20_0000,
        Operation::Or => 0xaa00_0000,
        Operation::OrNot => 0xaa20_0000,
        Operation::Xor => 0xca00_0000,
        Operation::XorNot => 0xca20_0000,
        Operation::DivideUnsigned => 0x9ac0_0800,
        Operation::DivideSigned => 0x9ac0_0c00,
        Operation::ShiftLeft => 0x9ac0_2000,
        Operation::ShiftRight => 0x9ac0_2400,
        Operation::ShiftSigned => 0x9ac0_2800,
    };
    let shift = match shift {
        Shift::Left(amount) => amount << 10,
        Shift::Right(amount) => 1 << 22 | amount << 10,
        other => unreachable!("no generated code has {other:?}"),
    };
    opcode | shift | field(right, 16) | registers(to, left)
}

/// `ubfm` or `sbfm`.
pub fn bitfield(to: Register, from: Register, rotation: u32, top: u32, signed: bool) -> u32 {
    0x9340_0000 | u32::from(!signed) << 30 | rotation << 16 | top << 10 | registers(to, from)
}

/// `madd` or `msub`.
pub fn multiply(
    to: Register,
    [left, right]: [Register; 2],
    addend: Register,
    subtracts: bool,
) -> u32 {
    0x9b00_0000
        | field(right, 16)
        | u32::from(subtracts) << 15
        | field(addend, 10)
        | registers(to, left)
}

/// A load or a store at a multiple of `size` from `base`, below 4096 times that.
pub fn transfer(
    direction: Direction,
    size: u8,
    value: Register,
    base: Register,
    offset: u64,
) -> u32 {
    let variant = match direction {
        Direction::Store => 0,
        Direction::Load => 1,
        Direction::LoadSigned { wide } => 3 - u32::from(wide),
        Direction::Prefetch => unreachable!("no generated code prefetches"),
    };
    0x3900_0000 | size.ilog2() << 30 | variant << 22 | scaled(offset, size) | registers(value, base)
}

/// Stores the low 8 or 16 bytes of a vector register.
pub fn store_vector(size: u8, vector: u8, base: Register, offset: u64) -> u32 {
    let opcode = if size == 16 { 0x3d80_0000 } else { 0xfd00_0000 };
    opcode | scaled(offset, size) | registers(vector, base)
}

fn scaled(offset: u64, size: u8) -> u32 {
    let count = offset / u64::from(size);
    assert!(count < 0x1000 && offset.is_multiple_of(size.into()), "{offset} is no fit offset");
    (count as u32) << 10
}

/// `ldp` or `stp`.
pub fn pair(
    is_load: bool,
    [first, second]: [Register; 2],
    base: Register,
    offset: i64,
    indexing: Indexing,
) -> u32 {
    let mode = match indexing {
        Indexing::After => 1,
        Indexing::Before => 3,
        _ => 2,
    };
    assert!((-512..512).contains(&offset) && offset % 8 == 0, "{offset} is no fit offset");
    let offset = (offset / 8) as u32 & 0x7f;
    0xa800_0000
        | mode << 23
        | u32::from(is_load) << 22
        | offset << 15
        | field(second, 10)
        | registers(first, base)
}

/// `ldar`
pub fn load_acquire(to: Register, address: Register) -> u32 {
    0xc8df_fc00 | registers(to, address)
}

/// `stlr`
pub fn store_release(from: Register, address: Register) -> u32 {
    0xc89f_fc00 | registers(from, address)
}

/// `ldaxr`
pub fn load_exclusive(to: Register, address: Register) -> u32 {
    0xc85f_fc00 | registers(to, address)
}

/// `stxr`, which leaves zero in `status` if it has stored.
pub fn store_exclusive(status: Register, from: Register, address: Register) -> u32 {
    0xc800_7c00 | field(status, 16) | registers(from, address)
}

/// `mrs`
pub fn read_system(to: Register, which: u32) -> u32 {
    0xd530_0000 | which << 5 | field(to, 0)
}

pub fn hint(number: u32) -> u32 {
    0xd503_201f | number << 5
}
