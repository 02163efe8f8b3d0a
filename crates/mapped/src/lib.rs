//! The objects that a process has mapped, and their files. Both engines for user code start here.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod objects;

use callscope_elf::Elf;
use callscope_model::Symbol;

pub use objects::{Files, MappedObject};

/// The named functions of a file, with which a stream can name code addresses.
pub fn code_symbols(elf: &Elf) -> Vec<Symbol> {
    let named =
        elf.functions().iter().filter_map(|code| Some((code, elf.symbols().get(code.symbol?)?)));
    let symbol = |(code, symbol): (&callscope_elf::Code, &callscope_elf::Symbol)| Symbol {
        address: code.range.start.0,
        size: (code.range.end - code.range.start) as u32,
        name: symbol.name.as_str().into(),
    };
    named.map(symbol).collect()
}
