//! Named values, and which reads of a plan hold their bytes.

use serde::{Deserialize, Serialize};

use crate::{Plan, Shape};

/// Where one run of a value's bytes comes from.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Piece {
    /// Some bytes of a read.
    Read {
        /// The index of the read in the plan.
        read: usize,
        /// The first of its bytes to take.
        offset: u32,
        /// How many to take.
        size: u32,
    },
    /// Bytes that the compiler knew.
    Const(Box<[u8]>),
    /// Bytes that were optimised out. Only the members that touch them are unavailable.
    Missing {
        /// How many.
        size: u32,
    },
}

impl Piece {
    /// How many bytes of the value it stands for.
    pub fn size(&self) -> u32 {
        match self {
            Piece::Read { size, .. } | Piece::Missing { size } => *size,
            Piece::Const(bytes) => bytes.len() as u32,
        }
    }
}

/// Where a value's bytes come from.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Source {
    /// The value's bytes, lowest first.
    Pieces(Vec<Piece>),
    /// All of the read with this index, however long it turns out.
    Whole(usize),
    /// The value cannot be known, and why.
    Unavailable(Box<str>),
}

/// A value that is shown.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Field {
    /// The name that it is shown under. Empty for a result.
    pub name: Box<str>,
    /// How its bytes become a value.
    pub shape: Shape,
    /// Where its bytes come from.
    pub source: Source,
}

/// A plan, and how to read what it writes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Capture {
    /// What the site reads.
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
