//! Base types whose encoding is not the whole story: their width in bits, and their byte order.

use callscope_model::{Encoding, Type, TypeId};
use gimli::constants as c;

use super::{aliases, encoding};
use crate::die::Die;
use crate::producer::Compiler;

/// GCC and clang give complex integers the first of the codes that DWARF leaves to vendors.
const COMPLEX_INTEGER: u64 = 0x80;
/// From this version on, clang fills the unused bits of a `_BitInt` of up to 32 bits according to its
/// sign. A wider one can have zeros there although it is negative.
const CLANG_EXTENDS_BIT_INTS: u32 = 19;
/// In an id: the type, but with bits that cannot be read. No entry has so large an offset.
const OPAQUE: u64 = 1 << 31;

/// What the bits of a base type of `size` bytes mean.
pub(super) fn full_encoding(die: &Die, size: u64) -> Option<Encoding> {
    if die.number(c::DW_AT_encoding)? == COMPLEX_INTEGER {
        return if is_big_endian(die) { None } else { Some(Encoding::ComplexInteger) };
    }
    let plain = encoding(die)?;
    let signed = matches!(plain, Encoding::Signed | Encoding::SignedChar);
    let name = die.text(c::DW_AT_name)?;
    let is_bit_int = name.contains("_BitInt");
    if is_big_endian(die) && size > 1 {
        return match plain {
            Encoding::Float if size <= 8 => Some(Encoding::BigEndianFloat),
            Encoding::Float | Encoding::Complex => None,
            _ if is_bit_int => Some(Encoding::Opaque),
            _ => Some(Encoding::BigEndianInteger { signed }),
        };
    }
    if !is_bit_int {
        return Some(plain);
    }
    let is_extended = die.unit.compiler == Compiler::Clang
        && die.unit.compiler_version >= Some(CLANG_EXTENDS_BIT_INTS)
        && size <= 4;
    let in_name = || name.split_once('(')?.1.strip_suffix(')')?.parse().ok();
    let bits = match die.number(c::DW_AT_bit_size).or_else(in_name) {
        Some(bits) => bits,
        None if is_extended => 8 * size,
        None => return Some(Encoding::Opaque),
    };
    Some(u8::try_from(bits).map_or(Encoding::Opaque, |bits| Encoding::BitPrecise { bits, signed }))
}

pub(super) fn is_big_endian(die: &Die) -> bool {
    die.number(c::DW_AT_endianity) == Some(c::DW_END_big.0.into())
}

/// What a member's type is made of, once typedefs, qualifiers and array dimensions are taken off.
pub(super) fn innermost_type<'a>(member: &Die<'a>) -> Option<Die<'a>> {
    let ty = aliases(member.follow(c::DW_AT_type)?).last()?;
    if ty.tag() == c::DW_TAG_array_type {
        aliases(ty.follow(c::DW_AT_type)?).last()
    } else {
        Some(ty)
    }
}

/// The id of a type that is like this one, but whose value is unavailable.
pub(super) fn opaque_id(id: TypeId) -> TypeId {
    TypeId(id.0 | OPAQUE)
}

/// The id that [`opaque_id`] made this one from, if it did.
pub(super) fn behind_opaque(id: TypeId) -> Option<TypeId> {
    // The ids of no entry, such as that of `void`, have all of their high bits set.
    let is_entry = id.0 >> 32 != u64::from(u32::MAX);
    if is_entry && id.0 & OPAQUE != 0 { Some(TypeId(id.0 & !OPAQUE)) } else { None }
}

/// The type for an [`opaque_id`].
pub(super) fn opaque(ty: Type) -> Type {
    let number = |name, size| Type::Base { name, size, encoding: Encoding::Opaque };
    match ty {
        Type::Typedef { name, target } => Type::Typedef { name, target: opaque_id(target) },
        Type::Qualified { qualifier, target } => {
            Type::Qualified { qualifier, target: opaque_id(target) }
        }
        Type::Array { element, counts, vector } => {
            Type::Array { element: opaque_id(element), counts, vector }
        }
        Type::Base { name, size, .. } => number(name, size),
        Type::Enum { name, size, .. } => number(name.unwrap_or_else(|| "enum".into()), size),
        other => other,
    }
}
