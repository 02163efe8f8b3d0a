//! The handle on one object's debug info, and what it remembers between queries.

use std::sync::{Arc, OnceLock};

use callscope_arch::Registers;
use callscope_elf::Elf;
use callscope_model::{FileAddress, Type, TypeId};
use rustc_hash::FxHashMap;

use crate::cfi::Cfi;
use crate::error::Error;
use crate::function::{CallSite, Subprogram};
use crate::memo::Memo;
use crate::units::{DieId, Units};

/// A test of a function's name or a file's path, which several threads run at once.
pub type Matcher<'a> = dyn Fn(&str) -> bool + Sync + 'a;

/// The debug info of one object. Its addresses are that object's file addresses.
pub struct Dwarf {
    pub(crate) elf: Arc<Elf>,
    pub(crate) registers: &'static Registers,
    pub(crate) units: Units,
    pub(crate) cfi: Cfi,
    pub(crate) types: TypeCache,
    /// By unit: the direct calls that it makes, sorted.
    pub(crate) call_sites: Memo<u32, Arc<[CallSite]>>,
    /// The functions that entry values have been sought in.
    pub(crate) callers: Memo<DieId, Option<Arc<Subprogram>>>,
    /// By entry address: whether no chain of tail calls leads from a function back to it.
    pub(crate) never_reentered: Memo<FileAddress, bool>,
    /// By symbol, for those that share an address.
    pub(crate) shared_definitions: OnceLock<Definitions>,
}

/// The definitions of each name, each with its entry if it has code.
pub(crate) type Definitions = FxHashMap<String, Vec<(Option<FileAddress>, DieId)>>;

#[derive(Default)]
pub(crate) struct TypeCache {
    pub types: Memo<TypeId, Arc<Type>>,
    /// By qualified name, as many units declare the same type.
    pub definitions: Memo<Box<str>, Option<DieId>>,
}

impl Dwarf {
    /// `None` if no DWARF is found. This decompresses sections and may download a debug file.
    pub fn load(elf: &Arc<Elf>) -> Result<Option<Dwarf>, Error> {
        let file = elf.debug_file().unwrap_or(elf);
        if !file.has_dwarf() || file.has_changed() {
            return Ok(None);
        }
        log::info!("reading the debug info of {} from {}", elf.name(), file.path().display());
        Ok(Some(Dwarf {
            elf: Arc::clone(elf),
            registers: Registers::of(elf.architecture()),
            units: Units::read(elf, file)?,
            cfi: Cfi::new(elf),
            types: TypeCache::default(),
            call_sites: Memo::default(),
            callers: Memo::default(),
            never_reentered: Memo::default(),
            shared_definitions: OnceLock::new(),
        }))
    }

    /// The object that is described, which need not be the file that holds the description.
    pub fn elf(&self) -> &Arc<Elf> {
        &self.elf
    }

    /// Its unwind tables.
    pub fn cfi(&self) -> &Cfi {
        &self.cfi
    }

    /// Reads the line table of the largest unit. Where that is most of the program, as after LTO,
    /// every query would otherwise wait for it.
    pub fn prepare_largest_unit(&self) {
        if let Some(unit) = self.units.largest() {
            unit.lines(&self.units);
        }
    }

    /// The first damaged or missing part that a query has met.
    pub fn damage(&self) -> Option<&Error> {
        self.units.damage()
    }
}
