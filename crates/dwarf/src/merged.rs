//! Functions that a linker or a compiler has folded into one piece of code.
//!
//! Their symbols share an address, as aliases do. But each has a definition of its own in the debug
//! info, though all but one may have lost their addresses there.

use std::sync::Arc;

use callscope_elf::Symbol;
use callscope_model::TypeId;
use callscope_names::split_suffix;
use gimli::constants as c;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use crate::die::Die;
use crate::dwarf::{Definitions, Dwarf};
use crate::function::Variable;
use crate::subprogram::{parameters_of, signature};
use crate::units::Unit;

/// What the source says of one of the functions that share some code.
#[derive(Clone, Debug)]
pub struct Definition {
    /// The file that defines it.
    pub file: Option<Arc<str>>,
    /// The line of its name.
    pub line: Option<u32>,
    /// Only their names and types are of use: their locations may be lost.
    pub parameters: Vec<Variable>,
    /// The type of its result.
    pub result: TypeId,
}

impl Dwarf {
    /// The function that a symbol stands for, if others have the same address. `None` for a mere
    /// alias. The first call reads every unit.
    pub fn definition_of(&self, symbol: &Symbol) -> Option<Definition> {
        // Another thread may be at it already. Waiting for that inside rayon could deadlock.
        if self.shared_definitions.get().is_none() {
            let found = self.find_shared_definitions();
            self.shared_definitions.get_or_init(|| found);
        }
        let candidates = self.shared_definitions.get()?.get(split_suffix(&symbol.name).0)?;
        // A static function of the same name may have code elsewhere.
        let starting_at = |entry| candidates.iter().find(|(own, _)| *own == entry);
        let (_, id) = starting_at(Some(symbol.address)).or_else(|| starting_at(None))?;
        let function = self.units.die(*id)?.lineage();
        let (parameters, _) = signature(&function, function.root().unit.language);
        Some(Definition {
            file: function.declared_file(),
            line: function.declared_line(),
            parameters: parameters_of(&parameters),
            result: function.type_id(),
        })
    }

    fn find_shared_definitions(&self) -> Definitions {
        let by_address = self.elf.symbols().chunk_by(|a, b| a.address == b.address);
        let sharing = by_address.filter(|aliases| aliases.len() > 1).flatten();
        let wanted: FxHashSet<&str> =
            sharing.filter(|it| it.is_code()).map(|it| split_suffix(&it.name).0).collect();
        let in_unit = |unit: &Unit| {
            let offsets = unit.outline(&self.units).definitions.iter();
            let definitions = offsets.filter_map(|offset| Die::read(&self.units, unit, *offset));
            let named = |die: Die| {
                let function = die.lineage();
                let name = function.linkage_name().or_else(|| function.text(c::DW_AT_name))?;
                if !wanted.contains(name.as_str()) {
                    return None;
                }
                let entry = function.own().ranges().first().map(|range| range.start);
                Some((name, entry, function.own().id()))
            };
            definitions.filter_map(named).collect::<Vec<_>>()
        };
        let units = self.units.with_code().filter_map(|index| self.units.visit(index, in_unit));
        let mut definitions = Definitions::default();
        for (name, entry, id) in units.flatten_iter().collect::<Vec<_>>() {
            definitions.entry(name).or_default().push((entry, id));
        }
        definitions
    }
}
