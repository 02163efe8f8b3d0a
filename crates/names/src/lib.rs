//! Source names from symbol names, the names of errors, and an index that finds a table's entries by name.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod errno;
mod index;
mod source;

pub use errno::{errno_name, errnos};
pub use index::NameIndex;
pub use source::{is_mangled, source_name, split_suffix};
