//! A kernel module that is probed before it is known where it will be loaded.

use std::ops::Range;
use std::sync::Arc;

/// One build of such a module. Its targets have made-up addresses, and their plans find its memory
/// through [`crate::Expr::Section`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModuleBuild {
    /// What the kernel calls the module.
    pub name: Arc<str>,
    /// The first four bytes of its build id.
    pub id: u32,
    /// All of the made-up addresses. No other build has any of them.
    pub addresses: Range<u64>,
    /// The functions that the kernel can find by name, in the order of their addresses.
    pub functions: Vec<(u64, Box<str>)>,
    /// Those that plans can refer to. The first holds the module's own description.
    pub sections: Vec<ModuleSection>,
    /// How many entries its symbol table has. A stripped copy has fewer.
    pub symbol_count: u32,
}

/// A section of a module, and a symbol that gives away where the kernel has put it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModuleSection {
    /// Such as `.data`.
    pub name: Box<str>,
    /// Its made-up addresses.
    pub addresses: Range<u64>,
    /// The index of the symbol in the module's table.
    pub symbol: u32,
    /// The made-up address of that symbol.
    pub anchor: u64,
}

impl ModuleBuild {
    /// The most sections that a build may list.
    pub const MAX_SECTIONS: usize = 32;

    /// Writes one of its made-up code addresses as the kernel reads it: `MODULE:SYMBOL+OFFSET`.
    pub fn name_of(&self, address: u64) -> Option<String> {
        let section = self.sections.iter().find(|section| section.addresses.contains(&address));
        let before = self.functions.partition_point(|(start, _)| *start <= address);
        let (start, symbol) = &self.functions[before.checked_sub(1)?];
        // Sections move apart, so an offset must not lead from one into the next.
        if section.is_some_and(|section| *start < section.addresses.start) {
            return None;
        }
        Some(format!("{}:{symbol}+{}", self.name, address - start))
    }
}
