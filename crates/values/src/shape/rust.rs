//! Rust's enums, tuples, references and standard containers.

use callscope_model::{Aggregate, Arm, Member, Shape, Type, TypeMember, VariantPart};

use super::{MAX_PARTS, Shaper, at, byte_offset, field};
use crate::types::{size_of, strip};

const BOX: &str = "alloc::boxed::Box<";

/// Whether a pointer type with this name always points to a value.
pub(super) fn is_reference(name: &str) -> bool {
    name.starts_with('&') || name.starts_with(BOX)
}

pub(super) fn special_type(shaper: &mut Shaper<'_>, aggregate: &Aggregate) -> Option<Shape> {
    if let Some(variants) = &aggregate.variants {
        return enumeration(shaper, variants);
    }
    let name = aggregate.name.as_deref()?;
    if is_reference(name) {
        return wide_reference(shaper, aggregate, name);
    }
    match name.split('<').next()? {
        "alloc::string::String" | "std::path::PathBuf" | "std::ffi::os_str::OsString" => {
            let (pointer, length) = vector_parts(shaper, aggregate)?;
            Some(shaper.text(pointer, length))
        }
        "alloc::vec::Vec" => {
            let (pointer, length) = vector_parts(shaper, aggregate)?;
            Some(shaper.slice(*aggregate.type_arguments.first()?, pointer, length, false))
        }
        _ if aggregate.is_union => None,
        _ if is_positional(aggregate) && name.starts_with('(') => {
            Some(Shape::Tuple(shaper.members(aggregate).into()))
        }
        _ if is_positional(aggregate) || is_wrapper(shaper, aggregate, name) => {
            Some(fields(shaper, aggregate))
        }
        _ => None,
    }
}

fn enumeration(shaper: &mut Shaper<'_>, variants: &VariantPart) -> Option<Shape> {
    let (tag_offset, tag_size) = match &variants.tag {
        Some(tag) => (byte_offset(tag)?, size_of(shaper.types, tag.ty)?.clamp(1, 16) as u8),
        None => (0, 0),
    };
    let mask = u128::MAX.checked_shr(128 - 8 * u32::from(tag_size)).unwrap_or(0);
    let arm = |(tag, case): &(Option<u128>, TypeMember)| {
        let Type::Aggregate(body) = &*strip(shaper.types, case.ty) else { return None };
        let payload = if body.members.is_empty() { None } else { Some(fields(shaper, body)) };
        Some(Arm {
            tag: if tag_size == 0 { None } else { tag.map(|tag| tag & mask) },
            name: case.name.as_deref()?.into(),
            payload: payload.zip(byte_offset(case)).map(|(shape, offset)| at(offset, shape)),
        })
    };
    // Leaving a case out would show its values as the default case.
    if variants.cases.len() > MAX_PARTS {
        return Some(super::unavailable("too complex to show"));
    }
    let arms = variants.cases.iter().map(arm).collect::<Option<_>>()?;
    Some(Shape::Variant { tag_offset, tag_size, arms })
}

/// A reference that holds a length too. Those to trait objects show as their address.
fn wide_reference(shaper: &mut Shaper<'_>, aggregate: &Aggregate, name: &str) -> Option<Shape> {
    let Some((pointer, pointer_type)) = shaper.nested(aggregate, &["data_ptr"]) else {
        return Some(at(shaper.nested(aggregate, &["pointer"])?.0, Shape::Pointer));
    };
    let (length, _) = shaper.nested(aggregate, &["length"])?;
    let referent = ["&mut ", "&", BOX].iter().find_map(|sign| name.strip_prefix(sign))?;
    Some(match referent.split(',').next()? {
        "str" | "std::path::Path" | "std::ffi::os_str::OsStr" => shaper.text(pointer, length),
        "core::ffi::c_str::CStr" if !shaper.in_union => at(pointer, Shape::CString),
        _ if referent.starts_with('[') => {
            shaper.slice(shaper.pointee(pointer_type)?, pointer, length, false)
        }
        _ => at(pointer, Shape::Pointer),
    })
}

/// The offsets of a `Vec`'s pointer and length, which move between releases.
fn vector_parts(shaper: &Shaper<'_>, vector: &Aggregate) -> Option<(u32, u32)> {
    Some((shaper.nested(vector, &["ptr"])?.0, shaper.nested(vector, &["len"])?.0))
}

fn is_positional(aggregate: &Aggregate) -> bool {
    aggregate.members.first().is_some_and(|first| first.name.as_deref() == Some("__0"))
}

/// `Cell`, `NonNull`, `Rc` and the like: one field that matters.
fn is_wrapper(shaper: &Shaper<'_>, aggregate: &Aggregate, name: &str) -> bool {
    let sized = aggregate.members.iter().filter(|m| size_of(shaper.types, m.ty) != Some(0));
    ["core::", "alloc::"].iter().any(|library| name.starts_with(library)) && sized.count() == 1
}

/// Named fields as an object, several unnamed ones as a list, and a lone one as itself.
fn fields(shaper: &mut Shaper<'_>, body: &Aggregate) -> Shape {
    let is_wrapper = body.name.as_deref().is_some_and(|name| is_wrapper(shaper, body, name));
    if !is_positional(body) && !is_wrapper {
        return Shape::Struct(shaper.members(body).into());
    }
    let shown = |member: &&TypeMember| !is_wrapper || size_of(shaper.types, member.ty) != Some(0);
    let shown: Vec<&TypeMember> = body.members.iter().filter(shown).take(MAX_PARTS).collect();
    let place = |member: &TypeMember| Some(field(byte_offset(member)?, shaper.shape(member.ty)));
    match <[Member; 1]>::try_from(shown.into_iter().filter_map(place).collect::<Vec<_>>()) {
        Ok([only]) => at(only.bit_offset / 8, only.shape),
        Err(members) => Shape::Tuple(members.into()),
    }
}
