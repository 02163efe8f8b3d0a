//! Where a variable is at one instruction, whether DWARF or the ABI says so.

use crate::Expr;

/// Where some bytes of a value are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Storage {
    /// In memory, at this address.
    Memory(Expr),
    /// This is the value itself: a register, or something computed.
    Value(Expr),
    /// In the low bytes of a vector register.
    Vector(u8),
    /// In a register of the floating-point stack, counting from its top.
    FloatStack(u8),
    /// Known to the compiler.
    Const(Box<[u8]>),
    /// Optimised out.
    Missing,
}

/// Where the whole of a value is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// All in one place.
    Whole(Storage),
    /// Runs of the value's bytes, lowest first, each with its size.
    Pieces(Vec<(Storage, u32)>),
    /// The value cannot be known here, and why.
    Unavailable(Box<str>),
}

impl Location {
    /// A location from its runs, in the simplest form.
    pub fn from_pieces(pieces: Vec<(Storage, u32)>) -> Location {
        match <[_; 1]>::try_from(pieces) {
            Ok([(storage, _)]) => Location::Whole(storage),
            Err(pieces) => Location::Pieces(pieces),
        }
    }
}
