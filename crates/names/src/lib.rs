//! Source names from symbol names, and an index that finds a table's entries by name.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod index;
mod source;

pub use index::NameIndex;
pub use source::{is_mangled, source_name, split_suffix};
