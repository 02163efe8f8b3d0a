//! Reads ELF files and finds their debug info.
//!
//! Only x86-64 and arm64 files are accepted. Opening one checks its headers; every table is built when
//! it is first asked for, and a damaged entry is left out of its table.
//!
//! Internal to callscope: no stable API.
#![deny(missing_docs)]

mod arch;
mod bytes;
mod compression;
mod debug_file;
mod debuginfod;
mod dynamic;
mod error;
mod file;
mod frames;
mod functions;
mod go;
mod headers;
mod mapping;
mod markers;
mod relocatable;
mod relocations;
mod search;
mod symbols;
mod tls;
mod versions;

pub use bytes::{Bytes, Name, Storage};
pub use debug_file::DebugSearch;
pub use debuginfod::has_debug_servers;
pub use error::{Error, Problem};
pub use file::{Elf, Section, Stamp};
pub use functions::Code;
pub use go::GoTable;
pub use headers::{SectionHeader, Segment};
pub use markers::Marker;
pub use relocations::{Import, ImportKind};
pub use symbols::{Symbol, SymbolKind};
