//! Calling conventions: where parameters and results are, from their types alone.

mod arm64;
pub(crate) mod go;
mod itanium;
pub(crate) mod rust;
mod x86_64;

use callscope_model::{Architecture, Expr, Location, Reg, Storage, TypeId, TypeSource};

/// Why a value has no location: the debug info does not tell how it, or one before it, is passed.
pub(crate) const UNCERTAIN: &str = "how it is passed is not certain";

/// Where a function's parameters are at its first instruction, and its result at its `ret`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Locations {
    /// One for each parameter.
    pub parameters: Vec<Location>,
    /// Has no pieces if there is no result.
    pub result: Location,
}

/// The conventions that a C or C++ function may follow. Debug info does not say which it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Variant {
    /// The system's own.
    Usual,
    /// The same, in code that is built for wider vector registers.
    WideVectors,
    /// Another system's, which an attribute in the source asks for.
    Foreign,
}

/// Where the parameters and the result of an ordinary C or C++ function are.
pub fn locate(
    architecture: Architecture,
    types: &dyn TypeSource,
    parameters: &[TypeId],
    result: TypeId,
) -> Locations {
    locate_by(architecture, Variant::Usual, types, parameters, result)
}

pub(crate) fn locate_by(
    architecture: Architecture,
    variant: Variant,
    types: &dyn TypeSource,
    parameters: &[TypeId],
    result: TypeId,
) -> Locations {
    match architecture {
        Architecture::Arm64 => arm64::locate(types, parameters, result),
        Architecture::X86_64 => x86_64::locate(variant, types, parameters, result),
    }
}

pub(crate) fn register(register: Reg) -> Storage {
    Storage::Value(Expr::Reg(register))
}

pub(crate) fn in_memory(address: Expr) -> Location {
    Location::Whole(Storage::Memory(address))
}

pub(crate) fn unavailable(why: &str) -> Location {
    Location::Unavailable(why.into())
}

/// The places that hold some part of a value.
pub(crate) fn storages(location: &Location) -> impl Iterator<Item = &Storage> + Clone {
    let (whole, pieces) = match location {
        Location::Whole(storage) => (Some(storage), &[][..]),
        Location::Pieces(pieces) => (None, &pieces[..]),
        Location::Unavailable(_) => (None, &[][..]),
    };
    let all = whole.into_iter().chain(pieces.iter().map(|(storage, _)| storage));
    all.filter(|storage| **storage != Storage::Missing)
}

/// The location with only the parts that `keep` accepts. `None` if that leaves nothing.
pub(crate) fn retain(location: &Location, keep: impl Fn(&Storage) -> bool) -> Option<Location> {
    let kept = |storage: &Storage| if keep(storage) { storage.clone() } else { Storage::Missing };
    let location = match location {
        Location::Whole(storage) => Location::Whole(kept(storage)),
        Location::Pieces(pieces) => {
            Location::Pieces(pieces.iter().map(|(storage, size)| (kept(storage), *size)).collect())
        }
        Location::Unavailable(_) => return None,
    };
    let is_empty = storages(&location).next().is_none();
    (!is_empty).then_some(location)
}
