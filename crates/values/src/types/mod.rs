//! Questions about types that do not depend on where a value is.

mod spelling;

use std::sync::Arc;

use callscope_model::{Aggregate, Encoding, Type, TypeId, TypeMember, TypeSource};

pub use self::spelling::{declaration, signature, type_name};
use crate::shape::cpp;

/// Damaged debug info can hold cycles, so no walk over types goes deeper than this.
pub(crate) const MAX_DEPTH: usize = 32;
/// Nor does it visit more members than this.
pub(crate) const MAX_VISITS: usize = 4096;

/// The type without its typedefs and qualifiers.
pub fn strip(types: &dyn TypeSource, ty: TypeId) -> Arc<Type> {
    let ty = unaliased(types, ty);
    let declared = types.peek(ty);
    match &*declared {
        Type::Aggregate(class) if !cpp::is_string(class) => types.get(ty),
        _ => declared,
    }
}

/// As [`strip`], but without the slow search for the definition of a type that is only declared.
pub(crate) fn peek(types: &dyn TypeSource, ty: TypeId) -> Arc<Type> {
    types.peek(unaliased(types, ty))
}

/// Whether a variable of this type cannot be assigned to.
pub(crate) fn is_const(types: &dyn TypeSource, ty: TypeId) -> bool {
    matches!(&*types.peek(ty), Type::Qualified { qualifier, .. } if &**qualifier == "const")
}

/// The size of a `wchar_t`, a `char16_t` or a `char32_t`. In C they are typedefs of integers.
pub(crate) fn wide_character_size(types: &dyn TypeSource, mut ty: TypeId) -> Option<u8> {
    for _ in 0..MAX_DEPTH {
        ty = match &*types.peek(ty) {
            Type::Base { name, .. } | Type::Typedef { name, .. }
                if matches!(&**name, "wchar_t" | "char16_t" | "char32_t") =>
            {
                return match *peek(types, ty) {
                    Type::Base { encoding: Encoding::BigEndianInteger { .. }, .. } => None,
                    Type::Base { size: size @ (2 | 4), .. } => Some(size as u8),
                    _ => None,
                };
            }
            Type::Typedef { target, .. } | Type::Qualified { target, .. } => *target,
            _ => return None,
        };
    }
    None
}

fn unaliased(types: &dyn TypeSource, mut ty: TypeId) -> TypeId {
    for _ in 0..MAX_DEPTH {
        let (Type::Typedef { target, .. } | Type::Qualified { target, .. }) = *types.peek(ty)
        else {
            break;
        };
        ty = target;
    }
    ty
}

/// The size in bytes, or `None` for `void` and for incomplete types.
pub fn size_of(types: &dyn TypeSource, mut ty: TypeId) -> Option<u64> {
    let mut elements = 1u64;
    for _ in 0..MAX_DEPTH {
        let size = match &*strip(types, ty) {
            Type::Array { element, counts, vector } => {
                let count = element_count(counts)?;
                // A vector of three elements takes the room of four.
                let room = if *vector { count.checked_next_power_of_two()? } else { count };
                elements = elements.checked_mul(room)?;
                ty = *element;
                continue;
            }
            Type::Base { size, .. } | Type::Enum { size, .. } => Some(*size),
            Type::Pointer { .. } | Type::Reference(_) => Some(8),
            Type::Aggregate(class) if class.size.is_none() && cpp::is_string(class) => Some(32),
            Type::Aggregate(class) => class.size,
            Type::Unknown { size, .. } => *size,
            _ => None,
        };
        return size?.checked_mul(elements);
    }
    None
}

/// The elements of an array in all of its dimensions.
pub(crate) fn element_count(counts: &[Option<u64>]) -> Option<u64> {
    counts.iter().try_fold(1u64, |all, count| all.checked_mul((*count)?))
}

/// The alignment in bytes. Debug info does not mark packed structs: they are told by their layout.
pub(crate) fn align_of(types: &dyn TypeSource, ty: TypeId) -> u64 {
    fn align(types: &dyn TypeSource, ty: TypeId, depth: usize, visits: &mut usize) -> u64 {
        *visits += 1;
        let natural = match &*strip(types, ty) {
            _ if depth > MAX_DEPTH || *visits > MAX_VISITS => 1,
            Type::Base { size, encoding: Encoding::Complex | Encoding::ComplexInteger, .. } => {
                size / 2
            }
            // Unlike `__int128`, a wide `_BitInt` is aligned as a struct of words.
            Type::Base { name, size, .. } if name.contains("_BitInt") => (*size).min(8),
            Type::Array { element, vector: false, .. } => align(types, *element, depth + 1, visits),
            Type::Aggregate(Aggregate { alignment: Some(alignment), .. }) => *alignment,
            Type::Aggregate(aggregate) => {
                let mut widest = 1;
                for member in &aggregate.members {
                    let alignment = align(types, member.ty, depth + 1, visits);
                    if member.bit_size.is_none() && member.bit_offset / 8 % alignment != 0 {
                        return 1;
                    }
                    widest = widest.max(alignment);
                }
                if aggregate.size.is_some_and(|size| size % widest != 0) { 1 } else { widest }
            }
            Type::Unknown { size, .. } => size.unwrap_or(1).min(8),
            _ => size_of(types, ty).unwrap_or(1),
        };
        natural.clamp(1, 1 << 16)
    }
    align(types, ty, 0, &mut 0)
}

/// Finds a member by name, also in anonymous members and base classes. Its offset counts from the
/// start of `ty`.
pub fn find_member(types: &dyn TypeSource, ty: TypeId, name: &str) -> Option<TypeMember> {
    let Type::Aggregate(aggregate) = &*strip(types, ty) else { return None };
    search(types, aggregate, |member| member.name.is_none(), |member| is_named(member, &[name]))
}

/// Finds the least deeply nested member that is `wanted`, looking inside all members.
pub(crate) fn find_nested(
    types: &dyn TypeSource,
    aggregate: &Aggregate,
    wanted: impl Fn(&TypeMember) -> bool,
) -> Option<TypeMember> {
    search(types, aggregate, |_| true, wanted)
}

pub(crate) fn is_named(member: &TypeMember, names: &[&str]) -> bool {
    member.name.as_deref().is_some_and(|name| names.contains(&name))
}

/// Breadth first, so that a member hides those that it inherits.
fn search(
    types: &dyn TypeSource,
    aggregate: &Aggregate,
    looks_inside: impl Fn(&TypeMember) -> bool,
    wanted: impl Fn(&TypeMember) -> bool,
) -> Option<TypeMember> {
    let mut queue = aggregate.members.clone();
    for next in 0..MAX_VISITS {
        let member = queue.get(next)?;
        if wanted(member) {
            return Some(member.clone());
        }
        if looks_inside(member)
            && let Type::Aggregate(inner) = &*strip(types, member.ty)
        {
            let start = member.bit_offset;
            queue.extend(inner.members.iter().map(|nested| TypeMember {
                bit_offset: start.saturating_add(nested.bit_offset),
                ..nested.clone()
            }));
        }
    }
    None
}
