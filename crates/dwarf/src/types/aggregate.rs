//! Structs, classes, unions and Rust's enums.

use callscope_model::{Aggregate, TypeMember, VariantPart};
use gimli::constants as c;
use gimli::{AttributeValue, DwCc, Operation};

use super::{stripped_type, type_name};
use crate::die::Die;
use crate::producer::Language;

pub(super) fn convert(die: &Die) -> Aggregate {
    let mut aggregate = Aggregate {
        name: type_name(die),
        is_union: die.tag() == c::DW_TAG_union_type,
        size: die.number(c::DW_AT_byte_size).filter(|_| !die.flag(c::DW_AT_declaration)),
        alignment: die.number(c::DW_AT_alignment),
        by_reference: passes_by_reference(die),
        ..Aggregate::default()
    };
    for child in die.children() {
        match child.tag() {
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

/// The Itanium C++ ABI's "non-trivial for the purposes of calls", as far as the class itself says.
fn passes_by_reference(class: &Die) -> Option<bool> {
    match class.number(c::DW_AT_calling_convention).map(|code| DwCc(code as u8)) {
        Some(c::DW_CC_pass_by_reference) => return Some(true),
        Some(c::DW_CC_pass_by_value) => return Some(false),
        _ if !matches!(class.unit.language, Language::Cpp | Language::Other) => return None,
        _ => {}
    }
    let (mut deleted, mut usable) = (false, false);
    for child in class.children() {
        if child.number(c::DW_AT_virtuality).is_some_and(|kind| kind != 0) {
            return Some(true);
        }
        let Some(kind) = special_member(class, &child) else { continue };
        let is_trivial = child.flag(c::DW_AT_artificial)
            || child.number(c::DW_AT_defaulted) == Some(c::DW_DEFAULTED_in_class.0.into());
        match kind {
            // Declaring it deletes the copy constructor, and no move constructor is implied.
            Special::MoveAssignment => deleted |= !child.flag(c::DW_AT_artificial),
            _ if child.flag(c::DW_AT_deleted) => deleted |= kind == Special::CopyOrMove,
            _ if is_trivial => usable |= kind == Special::CopyOrMove,
            _ => return Some(true),
        }
    }
    (deleted && !usable).then_some(true)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Special {
    Destructor,
    /// A copy or move constructor.
    CopyOrMove,
    MoveAssignment,
}

fn special_member(class: &Die, member: &Die) -> Option<Special> {
    let name = (member.tag() == c::DW_TAG_subprogram).then(|| member.text(c::DW_AT_name))??;
    if name.starts_with('~') {
        return Some(Special::Destructor);
    }
    // An instance of a constructor template has arguments in its name, and never counts.
    let class_name = class.text(c::DW_AT_name)?;
    let is_constructor = class_name.split('<').next() == Some(&name);
    if !is_constructor && name != "operator=" {
        return None;
    }
    let mut parameters = member.children().filter(|child| {
        child.tag() == c::DW_TAG_formal_parameter && !child.flag(c::DW_AT_artificial)
    });
    let reference = stripped_type(&parameters.next()?).filter(|_| parameters.next().is_none())?;
    if type_name(&stripped_type(&reference)?) != type_name(class) {
        return None;
    }
    match (reference.tag(), is_constructor) {
        (c::DW_TAG_reference_type | c::DW_TAG_rvalue_reference_type, true) => {
            Some(Special::CopyOrMove)
        }
        (c::DW_TAG_rvalue_reference_type, false) => Some(Special::MoveAssignment),
        _ => None,
    }
}
