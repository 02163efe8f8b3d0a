//! Structs, classes, unions and Rust's enums.

use callscope_model::{Aggregate, TypeMember, VariantPart};
use gimli::constants as c;
use gimli::{AttributeValue, Operation};

use super::passing::{self, Passing};
use super::{number, stripped_type, type_name};
use crate::die::Die;
use crate::producer::Language;

pub(super) fn convert(die: &Die) -> Aggregate {
    let passing = passing::of(die);
    let mut aggregate = Aggregate {
        name: type_name(die),
        is_union: die.tag() == c::DW_TAG_union_type,
        size: if die.flag(c::DW_AT_declaration) { None } else { die.number(c::DW_AT_byte_size) },
        alignment: die.number(c::DW_AT_alignment),
        by_reference: match passing {
            Passing::ByReference => Some(true),
            Passing::ByValue => Some(false),
            Passing::LikeItsMembers | Passing::Undecided => None,
        },
        may_pass_by_reference: passing == Passing::Undecided,
        ..Aggregate::default()
    };
    let is_big_endian = is_big_endian(die);
    for child in die.children() {
        match child.tag() {
            c::DW_TAG_member if is_big_endian => {
                aggregate.members.extend(big_endian_member(&child))
            }
            c::DW_TAG_member | c::DW_TAG_inheritance => aggregate.members.extend(member(&child)),
            c::DW_TAG_variant_part => aggregate.variants = Some(variants(&child)),
            c::DW_TAG_template_type_parameter => aggregate.type_arguments.push(child.type_id()),
            c::DW_TAG_GNU_template_parameter_pack => {
                let types =
                    child.children().filter(|c| c.tag() == c::DW_TAG_template_type_parameter);
                aggregate.type_arguments.extend(types.map(|argument| argument.type_id()));
            }
            _ => {}
        }
    }
    aggregate
}

/// GCC's `scalar_storage_order`, which only C has, applies to a whole struct but shows only in the
/// types of its members.
fn is_big_endian(aggregate: &Die) -> bool {
    if aggregate.unit.language == Language::Cpp || aggregate.unit.compiler.is_llvm() {
        return false;
    }
    let members = aggregate.children().filter(|child| child.tag() == c::DW_TAG_member);
    members.filter_map(|it| number::innermost_type(&it)).any(|ty| number::is_big_endian(&ty))
}

/// A bitfield is described as if it were little-endian, and before GCC 14 so is an enum.
fn big_endian_member(die: &Die) -> Option<TypeMember> {
    let mut member = member(die)?;
    let is_unmarked_enum = number::innermost_type(die)
        .is_some_and(|ty| ty.tag() == c::DW_TAG_enumeration_type && !number::is_big_endian(&ty));
    if member.bit_size.is_some() || is_unmarked_enum {
        member.ty = number::opaque_id(member.ty);
    }
    Some(member)
}

/// `None` for what has no fixed place in the object: static members and virtual bases.
fn member(die: &Die) -> Option<TypeMember> {
    if die.flag(c::DW_AT_declaration) {
        return None;
    }
    let bit_size = die.number(c::DW_AT_bit_size);
    let bit_offset = match die.number(c::DW_AT_data_bit_offset) {
        Some(offset) => offset,
        None => byte_offset(die)?.checked_mul(8)?.checked_add_signed(offset_in_word(die)?)?,
    };
    Some(TypeMember {
        name: die.text(c::DW_AT_name).map(String::into_boxed_str),
        ty: die.type_id(),
        bit_offset,
        bit_size: bit_size.map(u32::try_from).transpose().ok()?,
        is_base: die.tag() == c::DW_TAG_inheritance,
    })
}

fn byte_offset(die: &Die) -> Option<u64> {
    match die.value(c::DW_AT_data_member_location) {
        None => Some(0),
        Some(AttributeValue::Exprloc(expression)) => {
            let mut operations = expression.operations(die.unit.part.raw.encoding());
            match (operations.next(), operations.next()) {
                (Ok(Some(Operation::PlusConstant { value })), Ok(None)) => Some(value),
                _ => None,
            }
        }
        Some(constant) => constant.udata_value(),
    }
}

/// The older encoding of a bitfield counts from the most significant bit of a containing word.
fn offset_in_word(die: &Die) -> Option<i64> {
    let Some(from_top) = die.constant(c::DW_AT_bit_offset) else { return Some(0) };
    let size_of = |die: &Die| die.number(c::DW_AT_byte_size);
    let word = size_of(die).or_else(|| size_of(&stripped_type(die)?))?;
    let bits = i128::from(word) * 8 - i128::from(die.number(c::DW_AT_bit_size)?);
    (bits - i128::from(from_top as i64)).try_into().ok()
}

fn variants(part: &Die) -> VariantPart {
    let case = |variant: Die| {
        let wide = || match variant.raw_value(c::DW_AT_discr_value)? {
            AttributeValue::Block(bytes) => Some(u128::from_le_bytes(*bytes.first_chunk()?)),
            _ => None,
        };
        let value = variant.constant(c::DW_AT_discr_value).map(|value| value as u128).or_else(wide);
        let payload = variant.children().find(|child| child.tag() == c::DW_TAG_member)?;
        Some((value, member(&payload)?))
    };
    VariantPart {
        tag: part.follow(c::DW_AT_discr).as_ref().and_then(member),
        cases: part.children().filter(|c| c.tag() == c::DW_TAG_variant).filter_map(case).collect(),
    }
}
