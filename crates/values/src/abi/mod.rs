//! Calling conventions: where parameters and results are, from their types alone.

pub(crate) mod go;
pub(crate) mod microsoft;
pub(crate) mod rust;
pub mod sysv;

use callscope_arch::x86_64;
use callscope_model::{Expr, Location, Reg, Storage};

/// Where a function's parameters are at its first instruction, and its result at its `ret`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Locations {
    pub parameters: Vec<Location>,
    pub result: Location,
}

pub(crate) fn register(register: Reg) -> Storage {
    Storage::Value(Expr::Reg(register))
}

/// The address of a byte of the arguments on the stack, which start above the return address.
pub(crate) fn stack_argument(offset: u64) -> Expr {
    Expr::Reg(x86_64::RSP).offset(offset.wrapping_add(8) as i64)
}

pub(crate) fn in_memory(address: Expr) -> Location {
    Location::Whole(Storage::Memory(address))
}

pub(crate) fn unavailable(why: &str) -> Location {
    Location::Unavailable(why.into())
}

/// A location from its runs, in the simplest form.
pub(crate) fn from_pieces(pieces: Vec<(Storage, u32)>) -> Location {
    match <[_; 1]>::try_from(pieces) {
        Ok([(storage, _)]) => Location::Whole(storage),
        Err(pieces) => Location::Pieces(pieces),
    }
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
