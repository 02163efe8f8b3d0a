//! The objects of one process, and where a call from one of them can end up.

use callscope_elf::{ImportKind, SymbolKind};
use callscope_model::{FileAddress, Target};
use rustc_hash::FxHashSet;

use crate::analysis::{Analysis, calls};
use crate::callees::{ifunc_implementations, pointer_at};

const VDSO: &str = "linux-vdso.so.1";

/// A file address in one of a process's objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Location {
    pub object: usize,
    pub address: FileAddress,
}

pub(crate) struct Process<'a> {
    pub objects: Vec<(&'a Analysis, &'a [Target])>,
    probed: FxHashSet<Location>,
}

impl<'a> Process<'a> {
    pub fn new(objects: Vec<(&'a Analysis, &'a [Target])>) -> Process<'a> {
        let entries = objects.iter().enumerate().flat_map(|(object, (_, targets))| {
            calls(targets).map(move |(_, call)| Location { object, address: call.entry })
        });
        Process { probed: entries.collect(), objects }
    }

    pub fn analysis(&self, object: usize) -> &'a Analysis {
        self.objects[object].0
    }

    pub fn program(&self) -> Option<usize> {
        self.objects.iter().position(|(analysis, _)| analysis.elf.is_program())
    }

    /// Whether a target follows the calls of the function that starts here.
    pub fn is_probed(&self, function: &Location) -> bool {
        self.probed.contains(function)
    }

    /// Every function that the loader might bind `name` to, in the order of the objects. Which one
    /// it picks depends on versions, scopes and the processor, so all are taken.
    pub fn definitions(&self, name: &str) -> Vec<Location> {
        let mut found = Vec::new();
        for object in (0..self.objects.len()).filter(|object| !self.is_vdso(*object)) {
            for symbol in self.analysis(object).elf.symbols_named(name).filter(|it| it.exported) {
                let at = Location { object, address: symbol.address };
                match symbol.kind {
                    SymbolKind::Function => found.push(at),
                    SymbolKind::Ifunc => found.extend(self.implementations(at)),
                    SymbolKind::Data | SymbolKind::Tls => {}
                }
            }
        }
        found
    }

    /// What an IFUNC resolver can return. The C library's may choose a function of the vDSO.
    pub fn implementations(&self, resolver: Location) -> Vec<Location> {
        let analysis = self.analysis(resolver.object);
        let own = ifunc_implementations(&analysis.elf, resolver.address).into_iter();
        let mut found: Vec<Location> =
            own.map(|address| Location { address, ..resolver }).collect();
        for object in (0..self.objects.len()).filter(|object| self.is_vdso(*object)) {
            for alias in analysis.elf.symbols_at(resolver.address) {
                // arm64's vDSO has only the longer names.
                for name in [alias.name.to_string(), format!("__kernel_{}", &*alias.name)] {
                    let functions = self.analysis(object).global_functions(&name);
                    found.extend(functions.map(|address| Location { object, address }));
                }
            }
        }
        found
    }

    /// What a jump through a word of data can reach. `None` if the program may store anything there.
    pub fn through_slot(&self, slot: Location) -> Option<Vec<Location>> {
        let analysis = self.analysis(slot.object);
        let elf = &analysis.elf;
        let at = |address| Location { address, ..slot };
        if let Ok(index) = elf.irelative().binary_search_by_key(&slot.address, |it| it.0) {
            return Some(self.implementations(at(elf.irelative()[index].1)));
        }
        if let Ok(index) = elf.imports().binary_search_by_key(&slot.address, |it| it.slot) {
            let import = &elf.imports()[index];
            return (import.kind != ImportKind::Absolute).then(|| self.definitions(&import.name));
        }
        let is_constant = analysis.is_in_got(slot.address);
        is_constant.then(|| pointer_at(elf, slot.address).map(at).into_iter().collect())
    }

    fn is_vdso(&self, object: usize) -> bool {
        self.analysis(object).elf.soname() == Some(VDSO)
    }
}
