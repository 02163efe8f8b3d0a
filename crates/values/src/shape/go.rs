//! Go's strings, slices, function values and interfaces.

use callscope_model::{Aggregate, Shape, Type};

use super::{Shaper, at, bare};
use crate::types::strip;

pub(super) fn built_in_type(shaper: &mut Shaper<'_>, aggregate: &Aggregate) -> Option<Shape> {
    if is_interface(aggregate) {
        let arms = [bare(Some(0), None), bare(None, Some(at(8, Shape::Pointer)))];
        return Some(Shape::Variant { tag_offset: 0, tag_size: 8, arms: arms.into() });
    }
    let [data, length, rest @ ..] = &aggregate.members[..] else { return None };
    // C has no 8-byte `int`.
    let is_go = length.name.as_deref() == Some("len")
        && matches!(&*strip(shaper.types, length.ty), Type::Base { name, size: 8, .. } if &**name == "int");
    if !is_go {
        return None;
    }
    match (data.name.as_deref()?, rest) {
        ("str", []) => Some(shaper.text(0, 8)),
        ("array", [capacity]) if capacity.name.as_deref() == Some("cap") => {
            Some(shaper.slice(shaper.pointee(data.ty)?, 0, 8, false))
        }
        _ => None,
    }
}

/// Whether this is a Go interface. That is two words: one that leads to the dynamic type, or is zero
/// for `nil`, and the data.
pub fn is_interface(aggregate: &Aggregate) -> bool {
    matches!(aggregate.name.as_deref(), Some("runtime.iface" | "runtime.eface"))
}

pub(super) fn is_function(name: &str) -> bool {
    name.starts_with("func(")
}

/// A function value points to a closure, which starts with the address of the code.
pub(super) fn closure() -> Shape {
    Shape::Deref { size: 8, target: Shape::FunctionPointer.into() }
}
