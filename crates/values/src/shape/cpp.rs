//! The short forms of the C++ standard library's types, in libstdc++ and libc++.

use callscope_model::{Aggregate, Member, Shape, Type};

use super::{Shaper, at, bare, byte_offset, field};
use crate::types::{find_nested, is_named, peek, size_of};

/// Whether this is libstdc++'s `std::string`. Clang leaves its definition to the library's own
/// debug info, but its layout is part of the ABI: a pointer, a length and 16 more bytes.
pub(crate) fn is_string(class: &Aggregate) -> bool {
    const NAME: &str =
        "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char>";
    let rest = class.name.as_deref().and_then(|name| name.strip_prefix(NAME));
    rest.is_some_and(|rest| rest.trim_start() == ">")
}

pub(super) fn library_type(shaper: &mut Shaper<'_>, class: &Aggregate) -> Option<Shape> {
    if is_string(class) {
        return Some(shaper.text(0, 8));
    }
    let (template, arguments) = class.name.as_deref()?.strip_prefix("std::")?.split_once('<')?;
    // A class nested in a template is not that template.
    if !closes_at_end(arguments) {
        return None;
    }
    let of_char = ["char,", "char8_t,"].iter().any(|start| arguments.starts_with(start));
    match template.trim_start_matches("__cxx11::").trim_start_matches("__1::") {
        "basic_string" if of_char && template.starts_with("__1::") => libcxx_string(shaper, class),
        "basic_string" | "basic_string_view" if of_char => {
            let (pointer, _) = shaper.nested(class, &["_M_p", "_M_str", "__data_"])?;
            match shaper.nested(class, &["_M_string_length", "_M_len", "__size_"]) {
                Some((length, _)) => Some(shaper.text(pointer, length)),
                // The string of the old ABI keeps its length before its text.
                None => shaper.only(class, &["_M_p"]),
            }
        }
        "vector" if !arguments.starts_with("bool,") => {
            let (start, pointer) = shaper.nested(class, &["_M_start", "__begin_"])?;
            let (end, _) = shaper.nested(class, &["_M_finish", "__end_"])?;
            Some(shaper.slice(shaper.pointee(pointer)?, start, end, true))
        }
        "span" | "initializer_list" => {
            let (start, pointer) =
                shaper.nested(class, &["_M_ptr", "_M_array", "__data_", "__begin_"])?;
            let (length, _) = shaper.nested(class, &["_M_extent_value", "_M_len", "__size_"])?;
            Some(shaper.slice(shaper.pointee(pointer)?, start, length, false))
        }
        "optional" => optional(shaper, class),
        "unique_ptr" | "shared_ptr" | "weak_ptr" => smart_pointer(shaper, class),
        "array" => shaper.only(class, &["_M_elems", "__elems_"]),
        "complex" => shaper.only(class, &["_M_value"]),
        "tuple" => tuple(shaper, class),
        "atomic" => shaper.only(class, &["_M_i", "_M_p", "__a_value"]),
        "map" | "multimap" | "set" | "multiset" | "list" | "unordered_map" | "unordered_set"
        | "unordered_multimap" | "unordered_multiset" => {
            let size = shaper.only(class, &["_M_node_count", "_M_element_count", "_M_size"])?;
            Some(Shape::Struct([Member { name: "size".into(), ..field(0, size) }].into()))
        }
        _ => None,
    }
}

/// Whether the `<` before `arguments` is closed only by their last character.
fn closes_at_end(arguments: &str) -> bool {
    let mut depth = 1;
    let close = arguments.bytes().position(|byte| {
        depth += i32::from(byte == b'<') - i32::from(byte == b'>');
        depth == 0
    });
    close.is_some_and(|close| close + 1 == arguments.len())
}

/// A short string holds twice its length in its first byte, and its text after that. In a long one
/// that byte is odd.
fn libcxx_string(shaper: &Shaper<'_>, class: &Aggregate) -> Option<Shape> {
    const SHORT_CAPACITY: u32 = 22;
    if class.size.is_some_and(|size| size != 24) {
        return None;
    }
    let short = |length| bare(Some(2 * length), Some(at(1, Shape::CharArray { size: length })));
    let arms = (0..=SHORT_CAPACITY).map(short).chain([bare(None, Some(shaper.text(16, 8)))]);
    Some(Shape::Variant { tag_offset: 0, tag_size: 1, arms: arms.collect() })
}

fn optional(shaper: &mut Shaper<'_>, class: &Aggregate) -> Option<Shape> {
    let (tag_offset, _) = shaper.nested(class, &["_M_engaged", "__engaged_"])?;
    let value = shaper.only(class, &["_M_value", "__val_"])?;
    let arms = [bare(Some(0), None), bare(None, Some(value))];
    Some(Shape::Variant { tag_offset, tag_size: 1, arms: arms.into() })
}

/// Libstdc++ gives each element a base class of its own, the last element's first.
fn tuple(shaper: &mut Shaper<'_>, class: &Aggregate) -> Option<Shape> {
    let mut elements = shaper.members(class);
    elements.reverse();
    let are_heads = elements.iter().all(|element| element.name.ends_with("_M_head_impl"));
    (are_heads && !elements.is_empty()).then(|| Shape::Tuple(elements.into()))
}

fn smart_pointer(shaper: &Shaper<'_>, class: &Aggregate) -> Option<Shape> {
    if class.size == Some(8) {
        return Some(Shape::Pointer);
    }
    // A deleter may be a pointer too, but to a function.
    let pointer = find_nested(shaper.types, class, |member| {
        is_named(member, &["_M_ptr", "_M_head_impl", "__ptr_", "__value_"])
            && size_of(shaper.types, member.ty) == Some(8)
            && shaper
                .pointee(member.ty)
                .is_some_and(|target| !matches!(*peek(shaper.types, target), Type::Function { .. }))
    })?;
    Some(at(byte_offset(&pointer)?, Shape::Pointer))
}
