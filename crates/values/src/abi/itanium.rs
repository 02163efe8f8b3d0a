//! The Itanium C++ ABI's rule for passing classes, which holds on every processor.

use callscope_model::{Aggregate, Type, TypeId, TypeSource};

use crate::shape::cpp;
use crate::types::{MAX_DEPTH, MAX_VISITS, strip};

/// Whether C++ passes the type by hidden reference. `None` if its definition is missing.
pub(super) fn passes_by_reference(types: &dyn TypeSource, ty: TypeId) -> Option<bool> {
    is_non_trivial(types, ty, 0, &mut 0)
}

fn is_non_trivial(
    types: &dyn TypeSource,
    ty: TypeId,
    depth: usize,
    visits: &mut usize,
) -> Option<bool> {
    *visits += 1;
    match &*strip(types, ty) {
        _ if depth > MAX_DEPTH || *visits > MAX_VISITS => None,
        Type::Array { element, .. } => is_non_trivial(types, *element, depth + 1, visits),
        Type::Aggregate(class) if cpp::is_string(class) => Some(true),
        Type::Aggregate(Aggregate { by_reference: Some(said), .. }) => Some(*said),
        Type::Aggregate(class) => {
            let mut answer = class.size.map(|_| false);
            for member in &class.members {
                match is_non_trivial(types, member.ty, depth + 1, visits) {
                    Some(true) => return Some(true),
                    Some(false) => {}
                    None => answer = None,
                }
            }
            answer
        }
        _ => Some(false),
    }
}
