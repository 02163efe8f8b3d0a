//! Values that are one number: integers, and the names that stand for them.

use std::fmt::Write;

use super::float;
use crate::{Names, Shape, Value};

/// The value of a shape that needs nothing but its own bits. `None` for any other shape.
#[inline(always)]
pub(super) fn decode(shape: &Shape, bits: u128) -> Option<Value> {
    let unsigned = |size: u8| extend(bits, 8 * u32::from(size), false);
    let number = |size: u8, signed| extend(bits, 8 * u32::from(size), signed);
    let integer = |size, signed| match number(size, signed) {
        value if signed => Value::Signed(value as i128),
        value => Value::Unsigned(value),
    };
    Some(match *shape {
        Shape::Int { size, signed } => integer(size, signed),
        Shape::BitInt { bits: width, signed: true } => {
            Value::Signed(extend(bits, width.into(), true) as i128)
        }
        Shape::BitInt { bits: width, signed: false } => {
            Value::Unsigned(extend(bits, width.into(), false))
        }
        Shape::NotNegative { size } if number(size, true) as i128 >= 0 => integer(size, false),
        Shape::NotNegative { .. } => {
            Value::Unavailable("the debug info does not say whether it has a sign".to_owned())
        }
        Shape::Hex { size } => Value::Hex(unsigned(size) as u64),
        Shape::Octal { size } => Value::Octal(unsigned(size) as u64),
        Shape::Char { size, signed } => Value::Char(number(size, signed) as i64),
        Shape::Bool { size } => Value::Bool(unsigned(size) != 0),
        Shape::Float(format) => float::decode(format, bits),
        Shape::Pointer => pointer(bits as u64),
        Shape::Enum { size, signed, ref names } => {
            match name_of(names, number(size, signed) as u64) {
                Some(name) => Value::Name(name.to_owned()),
                None => integer(size, signed),
            }
        }
        Shape::Flags { size, choice_mask, ref names } => {
            flags(unsigned(size) as u64, choice_mask, names)
        }
        _ => return None,
    })
}

/// The size of a shape that [`decode`] takes.
#[inline]
pub(super) fn size(shape: &Shape) -> Option<u8> {
    match *shape {
        Shape::Int { size, .. }
        | Shape::NotNegative { size }
        | Shape::Hex { size }
        | Shape::Octal { size }
        | Shape::Char { size, .. }
        | Shape::Bool { size }
        | Shape::Enum { size, .. }
        | Shape::Flags { size, .. } => Some(size),
        Shape::BitInt { bits, .. } => Some(bits.div_ceil(8)),
        Shape::Float(format) => Some(format.size()),
        Shape::Pointer => Some(8),
        _ => None,
    }
}

pub(super) fn is_signed(shape: &Shape) -> bool {
    matches!(
        shape,
        Shape::Int { signed: true, .. }
            | Shape::BitInt { signed: true, .. }
            | Shape::Char { signed: true, .. }
            | Shape::Enum { signed: true, .. }
    )
}

/// Extends the low `width` bits to 128.
#[inline]
pub(super) fn extend(bits: u128, width: u32, signed: bool) -> u128 {
    let spare = 128 - width.clamp(1, 128);
    if signed { ((bits << spare) as i128 >> spare) as u128 } else { bits << spare >> spare }
}

#[inline]
pub(super) fn pointer(address: u64) -> Value {
    if address == 0 { Value::Null } else { Value::Pointer(address) }
}

fn name_of(names: &Names, value: u64) -> Option<&str> {
    names.iter().find(|(known, _)| *known == value).map(|(_, name)| &**name)
}

fn flags(value: u64, choice_mask: u64, names: &Names) -> Value {
    let has_choice = choice_mask != 0 || value == 0;
    let choice = if has_choice { name_of(names, value & choice_mask) } else { None };
    let mut rest = if choice.is_some() { value & !choice_mask } else { value };
    let mut shown = Vec::from_iter(choice);
    for (bits, name) in names.iter() {
        if *bits != 0 && bits & choice_mask == 0 && rest & bits == *bits {
            shown.push(name);
            rest &= !bits;
        }
    }
    if shown.is_empty() {
        return if value == 0 { Value::Unsigned(0) } else { Value::Hex(value) };
    }
    let mut text = shown.join("|");
    if rest != 0 {
        // Writing to a string cannot fail.
        let _ = write!(text, "|{rest:#x}");
    }
    Value::Name(text)
}
