//! The short forms of the C++ standard library's types, in libstdc++ and libc++.

use callscope_model::{Aggregate, Member, Shape, Type, TypeId};

use super::{Shaper, at, bare, byte_offset, field, text_in};
use crate::follow::{MAX_ELEMENTS, MAX_SLICE_BYTES};
use crate::types::{find_nested, is_named, peek, size_of};

/// The types that strings are made of, with their sizes.
const CHARACTERS: [(&str, u8); 5] =
    [("char", 1), ("char8_t", 1), ("char16_t", 2), ("char32_t", 4), ("wchar_t", 4)];

/// Whether this is libstdc++'s `std::string` or one of its wide kin. Clang leaves their definitions
/// to the library's own debug info, but the layout is part of the ABI: a pointer, a length and 16
/// more bytes.
pub(crate) fn is_string(class: &Aggregate) -> bool {
    string_unit(class).is_some()
}

/// The size of a character, for a class that [`is_string`].
fn string_unit(class: &Aggregate) -> Option<u8> {
    let arguments = class.name.as_deref()?.strip_prefix("std::__cxx11::basic_string<")?;
    let (character, unit) = first_character(arguments)?;
    let usual = format!("{character}, std::char_traits<{character}>, std::allocator<{character}>");
    if arguments.strip_prefix(&usual)?.trim_start() == ">" { Some(unit) } else { None }
}

/// The first of a template's arguments and its size, if it is a character.
fn first_character(arguments: &str) -> Option<(&'static str, u8)> {
    let first = arguments.split([',', '>']).next()?;
    CHARACTERS.into_iter().find(|(name, _)| *name == first)
}

pub(super) fn library_type(shaper: &mut Shaper<'_>, class: &Aggregate) -> Option<Shape> {
    if let Some(unit) = string_unit(class) {
        return Some(shaper.text_of(unit, 0, 8));
    }
    let (template, arguments) = class.name.as_deref()?.strip_prefix("std::")?.split_once('<')?;
    // A class nested in a template is not that template.
    if !closes_at_end(arguments) {
        return None;
    }
    match template.trim_start_matches("__cxx11::").trim_start_matches("__1::") {
        "basic_string" if template.starts_with("__1::") => {
            libcxx_string(shaper, class, first_character(arguments)?.1)
        }
        "basic_string" | "basic_string_view" => {
            let (_, unit) = first_character(arguments)?;
            let (pointer, _) = shaper.nested(class, &["_M_p", "_M_str", "__data_"])?;
            match shaper.nested(class, &["_M_string_length", "_M_len", "__size_"]) {
                Some((length, _)) => Some(shaper.text_of(unit, pointer, length)),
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
            let element = shaper.pointee(pointer)?;
            match shaper.nested(class, &["_M_extent_value", "_M_len", "__size_"]) {
                Some((length, _)) => Some(shaper.slice(element, start, length, false)),
                None => Some(at(start, fixed_span(shaper, element, arguments)?)),
            }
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

/// `span<T, N>` is a pointer alone. Its length is the last of its template's arguments.
fn fixed_span(shaper: &mut Shaper<'_>, element: TypeId, arguments: &str) -> Option<Shape> {
    let last = arguments.rsplit(',').next()?.trim_start();
    let count: u32 = last.trim_end_matches(['>', 'U', 'L']).parse().ok()?;
    let stride = u32::try_from(size_of(shaper.types, element)?).ok()?;
    if count == 0 {
        return Some(Shape::Tuple([].into()));
    }
    let shown = MAX_SLICE_BYTES.checked_div(stride)?.min(MAX_ELEMENTS).min(count);
    let Some(element) = shaper.behind(element) else { return Some(Shape::Pointer) };
    let elements = Shape::Array { count: Some(count), stride, element };
    Some(Shape::Deref { size: shown * stride, target: elements.into() })
}

/// A short string holds twice its length in its first byte, and its text from the second unit on.
/// In a long one that byte is odd. An allocator that has a state comes after those 24 bytes.
fn libcxx_string(shaper: &Shaper<'_>, class: &Aggregate, unit: u8) -> Option<Shape> {
    const SIZE: u32 = 24;
    if class.size.is_some_and(|size| size < SIZE.into()) {
        return None;
    }
    let unit_size = u32::from(unit);
    // One unit holds the length, and another the NUL.
    let short_capacity = SIZE / unit_size - 2;
    let short = |length| {
        let text = text_in(unit, Shape::CharArray { size: length * unit_size });
        bare(Some(2 * length), Some(at(unit_size, text)))
    };
    let long = bare(None, Some(shaper.text_of(unit, 16, 8)));
    let arms = (0..=short_capacity).map(short).chain([long]);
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
    if !are_heads || elements.is_empty() {
        return None;
    }
    Some(Shape::Tuple(elements.into()))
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
