//! How definitions and steps become bytes.
//!
//! Integers are LEB128, lists and text have their length in front, and an enum has a fixed tag. A
//! value that is shared in memory is stored once, in a pool, and referred to by its number there.
//!
//! [`schema`] gives every tag and field, and says how to add one. Only the newest version is
//! written. [`version_1`] reads what was stored differently before.

mod basic;
mod decoder;
mod encoder;
mod macros;
mod schema;
#[cfg(test)]
mod tests;
mod version_1;

pub use self::Flaw::Malformed;
pub use self::decoder::Decoder;
pub use self::encoder::{Encoder, put_number};
pub(crate) use self::macros::{enums, get_added, put_added, structs};

/// A version of the file format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    One = 1,
    /// Items have their length in front, and any value can gain fields.
    Two = 2,
}

impl Version {
    /// The version that is written.
    pub const NEWEST: Version = Version::Two;
}

/// Why some bytes cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// No writer would have written them.
    Malformed,
    /// They have a tag that a later release added.
    Unknown,
    /// They need more memory than their [`Allowance`](crate::allowance::Allowance).
    TooLarge,
}

pub type Result<T> = std::result::Result<T, Flaw>;

/// A value that has a stored form.
pub trait Wire: Sized {
    fn put(&self, out: &mut Encoder);
    fn get(input: &mut Decoder<'_>) -> Result<Self>;
}

/// An enum that is stored as a tag and then its fields.
pub trait Tagged: Wire {
    /// The tags that this release knows.
    const TAGS: &[u8];
}
