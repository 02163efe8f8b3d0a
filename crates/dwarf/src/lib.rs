//! Reads functions, types, variables and lines from DWARF.
//!
//! Work follows the question: an address leads to one unit, and only that unit is indexed. The
//! queries that start from a name read every unit, and say so. A query that meets damage gives
//! what it can, and the first damage met is kept for [`Dwarf::damage`].
//!
//! Internal to callscope: no stable API.

mod body;
mod cfi;
mod counters;
mod die;
mod effects;
mod entry_value;
mod error;
mod expression;
mod flow;
mod index;
mod line_table;
mod location;
mod location_list;
mod loops;
mod memo;
mod misdescribed;
mod once_per_run;
mod operand;
mod points;
mod producer;
mod ranges;
mod scope;
mod sections;
mod source;
mod split;
mod subprogram;
mod types;
mod units;
mod unwind;

use std::sync::Arc;

use callscope_elf::Elf;
use callscope_model::FileAddress;

use crate::die::DieId;
use crate::memo::Memo;

pub use body::Body;
pub use cfi::Cfi;
pub use effects::Effects;
pub use error::Error;
pub use points::{Early, MergedTurns, NoCode, Point};
pub use producer::{Compiler, Language};
pub use scope::{Global, Variable};
pub use subprogram::Subprogram;
pub use unwind::{Snapshot, unwind, unwind_record};

/// A test of a function's name or a file's path, which several threads run at once.
pub type Matcher<'a> = dyn Fn(&str) -> bool + Sync + 'a;

/// The debug info of one object. Its addresses are that object's file addresses.
pub struct Dwarf {
    elf: Arc<Elf>,
    units: units::Units,
    cfi: Cfi,
    types: types::TypeCache,
    last_layout: points::LastLayout,
    /// The functions that entry values have been sought in.
    callers: Memo<DieId, Option<Arc<Subprogram>>>,
    /// By entry address: whether no chain of tail calls leads from a function back to it.
    never_reentered: Memo<FileAddress, bool>,
    /// By function.
    loops: Memo<DieId, Arc<loops::Loops>>,
    /// By a loop's head: whether any variable gets a new location inside the loop.
    described_loops: Memo<FileAddress, bool>,
}

impl Dwarf {
    /// `None` if no DWARF is found. This decompresses sections and may download a debug file.
    pub fn load(elf: &Arc<Elf>) -> Result<Option<Dwarf>, Error> {
        let file = elf.debug_file().unwrap_or(elf);
        if !file.has_dwarf() {
            return Ok(None);
        }
        Ok(Some(Dwarf {
            elf: Arc::clone(elf),
            units: units::Units::read(elf, file)?,
            cfi: Cfi::new(elf),
            types: types::TypeCache::default(),
            last_layout: points::LastLayout::default(),
            callers: Memo::default(),
            never_reentered: Memo::default(),
            loops: Memo::default(),
            described_loops: Memo::default(),
        }))
    }

    /// The object that is described, which need not be the file that holds the description.
    pub fn elf(&self) -> &Arc<Elf> {
        &self.elf
    }

    pub fn cfi(&self) -> &Cfi {
        &self.cfi
    }

    /// The first damaged or missing part that a query has met.
    pub fn damage(&self) -> Option<&Error> {
        self.units.damage()
    }
}
