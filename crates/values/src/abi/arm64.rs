//! AAPCS64, the convention of C and C++ on arm64.

use callscope_arch::arm64::{ARGUMENTS, REGISTERS};
use callscope_model::{Encoding, Expr, Location, Storage, Type, TypeId, TypeSource};

use super::itanium::passes_by_reference;
use super::{Locations, UNCERTAIN, in_memory, register, unavailable};
use crate::types::{MAX_DEPTH, MAX_VISITS, align_of, element_count, size_of, strip};

/// The most floats or short vectors that one value has in registers.
const MOST_ALIKE: u64 = 4;

pub(super) fn locate(types: &dyn TypeSource, parameters: &[TypeId], result: TypeId) -> Locations {
    let result = match passing(types, result) {
        Passing::Unknown => unavailable(UNCERTAIN),
        // The register with the result's address need not outlast the call.
        Passing::Reference => {
            REGISTERS.on_entry(REGISTERS.result_address).map_or(unavailable(UNCERTAIN), in_memory)
        }
        other => Free::default().take(other),
    };
    let mut free = Free::default();
    let parameters = parameters.iter().map(|ty| free.take(passing(types, *ty))).collect();
    Locations { parameters, result }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Passing {
    /// In general registers.
    Words {
        size: u64,
        alignment: u64,
    },
    /// Each member in a vector register.
    Alike {
        members: Alike,
        alignment: u64,
    },
    /// By the address of a copy.
    Reference,
    Unknown,
}

/// Members of one floating-point or short vector type, with nothing between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Alike {
    count: u64,
    /// Of each.
    size: u64,
    are_vectors: bool,
}

fn passing(types: &dyn TypeSource, ty: TypeId) -> Passing {
    let stripped = strip(types, ty);
    if *stripped == Type::Void {
        return Passing::Words { size: 0, alignment: 1 };
    }
    let size = match (passes_by_reference(types, ty), size_of(types, ty)) {
        (Some(true), _) => return Passing::Reference,
        (None, _) | (_, None) => return Passing::Unknown,
        (_, Some(size)) => size,
    };
    let members = alike(types, ty, 0, &mut 0).filter(|it| (1..=MOST_ALIKE).contains(&it.count));
    if members.is_none() && size > 16 {
        return Passing::Reference;
    }
    let alignment = match &*stripped {
        Type::Aggregate(aggregate) if aggregate.variants.is_some() => return Passing::Unknown,
        Type::Aggregate(aggregate) if aggregate.alignment >= Some(16) => {
            // Only the members' alignment counts, and debug info does not say whose this is.
            if aggregate.members.iter().all(|member| align_of(types, member.ty) < 16) {
                return Passing::Unknown;
            }
            16
        }
        // Compilers disagree about the smallest vectors.
        Type::Array { vector: true, .. } if size < 8 => return Passing::Unknown,
        Type::Unknown { name, .. } if !name.contains("member") => return Passing::Unknown,
        // Unlike on x86-64, a `_BitInt` of two words is aligned as `__int128` is.
        Type::Base { encoding, .. } if size == 16 && *encoding != Encoding::Complex => 16,
        _ => align_of(types, ty),
    };
    match members {
        Some(members) => Passing::Alike { members, alignment },
        None => Passing::Words { size, alignment },
    }
}

/// `None` if the type has members of any other kind, or padding. An empty class has a count of 0.
fn alike(types: &dyn TypeSource, ty: TypeId, depth: usize, visits: &mut usize) -> Option<Alike> {
    *visits += 1;
    let size = size_of(types, ty)?;
    let floats = |count| Some(Alike { count, size: size / count, are_vectors: false });
    let found = match &*strip(types, ty) {
        _ if depth > MAX_DEPTH || *visits > MAX_VISITS => return None,
        Type::Base { encoding: Encoding::Float | Encoding::BigEndianFloat, .. } => floats(1)?,
        Type::Base { encoding: Encoding::Complex, .. } => floats(2)?,
        Type::Array { vector: true, .. } if size == 8 || size == 16 => {
            Alike { count: 1, size, are_vectors: true }
        }
        Type::Array { element, counts, vector: false } => {
            let one = alike(types, *element, depth + 1, visits)?;
            let elements = element_count(counts).filter(|elements| *elements > 0)?;
            Alike { count: one.count.checked_mul(elements)?, ..one }
        }
        Type::Aggregate(aggregate) => {
            let mut all = Alike { count: 0, size: 0, are_vectors: false };
            for member in &aggregate.members {
                let one = alike(types, member.ty, depth + 1, visits)?;
                if one.count == 0 {
                    continue;
                }
                if all.count > 0 && (all.size, all.are_vectors) != (one.size, one.are_vectors) {
                    return None;
                }
                let count = if aggregate.is_union {
                    all.count.max(one.count)
                } else {
                    all.count + one.count
                };
                all = Alike { count, ..one };
            }
            all
        }
        _ => return None,
    };
    (found.count == 0 || found.count.checked_mul(found.size) == Some(size)).then_some(found)
}

/// What the parameters so far have left.
#[derive(Default)]
struct Free {
    general: usize,
    vector: u64,
    stack: u64,
    is_uncertain: bool,
}

impl Free {
    fn take(&mut self, passing: Passing) -> Location {
        self.is_uncertain |= passing == Passing::Unknown;
        match passing {
            Passing::Words { size, alignment } if !self.is_uncertain => self.words(size, alignment),
            Passing::Alike { members, alignment } if !self.is_uncertain => {
                self.vectors(members, alignment)
            }
            Passing::Reference if !self.is_uncertain => {
                self.general += 1;
                in_memory(match ARGUMENTS.get(self.general - 1) {
                    Some(pointer) => Expr::Reg(*pointer),
                    None => self.on_stack(8, 8).load(8),
                })
            }
            _ => unavailable(UNCERTAIN),
        }
    }

    /// Once a value has not fitted, no later one goes in registers of that kind.
    fn words(&mut self, size: u64, alignment: u64) -> Location {
        if size == 0 {
            return Location::Pieces(Vec::new());
        }
        let first = self.general.next_multiple_of(if alignment >= 16 { 2 } else { 1 });
        self.general = first + size.div_ceil(8) as usize;
        match ARGUMENTS.get(first..self.general) {
            Some(all) => Location::from_pieces(all.iter().map(|it| (register(*it), 8)).collect()),
            None => in_memory(self.on_stack(size, alignment)),
        }
    }

    fn vectors(&mut self, Alike { count, size, .. }: Alike, alignment: u64) -> Location {
        let numbers = self.vector..self.vector + count;
        self.vector = numbers.end;
        if numbers.end > REGISTERS.vector_arguments.into() {
            return in_memory(self.on_stack(count * size, alignment));
        }
        Location::from_pieces(numbers.map(|it| (Storage::Vector(it as u8), size as u32)).collect())
    }

    fn on_stack(&mut self, size: u64, alignment: u64) -> Expr {
        let start = self.stack.next_multiple_of(alignment.clamp(8, 16));
        self.stack = start + size;
        REGISTERS.stack_argument(start)
    }
}
