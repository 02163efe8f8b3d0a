//! Named values, and which reads of a plan hold their bytes.

use crate::{Plan, Shape};

/// Where one run of a value's bytes comes from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Piece {
    /// `size` bytes of the read with this index, from `offset` on.
    Read {
        read: usize,
        offset: u32,
        size: u32,
    },
    Const(Box<[u8]>),
    /// Bytes that were optimised out. Only the members that touch them are unavailable.
    Missing {
        size: u32,
    },
}

impl Piece {
    pub fn size(&self) -> u32 {
        match self {
            Piece::Read { size, .. } | Piece::Missing { size } => *size,
            Piece::Const(bytes) => bytes.len() as u32,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// The value's bytes, lowest first.
    Pieces(Vec<Piece>),
    /// All of the read with this index, however long it turns out.
    Whole(usize),
    /// The value cannot be known, and why.
    Unavailable(Box<str>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Field {
    pub name: Box<str>,
    pub shape: Shape,
    pub source: Source,
}

/// A plan, and how to read what it writes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Capture {
    pub plan: Plan,
    /// Parameters and captures, in the order shown.
    pub args: Vec<Field>,
    /// At a return: the result. `None` for void, and where there is no type information.
    pub value: Option<Field>,
    /// At a return: a `Word` read that must be non-zero for the call to be shown at all.
    pub keep_if: Option<usize>,
}

impl Capture {
    /// Whether any of its values is shown as the name of a function.
    pub fn names_code(&self) -> bool {
        self.args.iter().chain(&self.value).any(|field| field.shape.names_code())
    }
}
