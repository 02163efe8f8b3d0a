//! What the loader writes into an object: its imports, and its pointers to itself.

use callscope_model::FileAddress;
use object::read::elf::{RelrIterator, Sym};
use object::{LittleEndian as LE, elf};

use crate::arch::Relocation;
use crate::symbols::array;
use crate::{Bytes, Elf, Name};

/// How an object uses an imported address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImportKind {
    /// The slot of a PLT stub.
    JumpSlot,
    /// A GOT slot that code uses directly.
    GlobalData,
    /// A pointer in the object's data.
    Absolute,
}

/// A word that the loader fills with a symbol's address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Import {
    /// The symbol's name, without a version.
    pub name: Name,
    /// Where the word is.
    pub slot: FileAddress,
    /// What the word is for.
    pub kind: ImportKind,
    /// The symbol is known to be a function.
    pub is_function: bool,
    /// This object defines the symbol too, though another may interpose.
    pub defined: bool,
}

#[derive(Default)]
pub(crate) struct Relocations {
    imports: Vec<Import>,
    irelative: Vec<(FileAddress, FileAddress)>,
}

impl Elf {
    /// Sorted by slot.
    pub fn imports(&self) -> &[Import] {
        &self.relocations().imports
    }

    /// Slots that are filled by calling an IFUNC resolver, each with that resolver. Sorted.
    pub fn irelative(&self) -> &[(FileAddress, FileAddress)] {
        &self.relocations().irelative
    }

    /// Relocated words that point into this object, each with its target. Sorted.
    pub fn pointers(&self) -> &[(FileAddress, FileAddress)] {
        self.cache.pointers.get_or_init(|| {
            let mut pointers = Vec::new();
            self.each_relocation(|relocation, symbol| {
                let addend = relocation.r_addend.get(LE) as u64;
                let target = match (self.kind_of(relocation), symbol) {
                    (Relocation::Relative, _) => FileAddress(addend),
                    (Relocation::Absolute(8), Some(symbol)) if !symbol.is_undefined(LE) => {
                        FileAddress(symbol.st_value(LE)) + addend
                    }
                    _ => return,
                };
                pointers.push((FileAddress(relocation.r_offset.get(LE)), target));
            });
            if let Some(table) = self.dynamic().table(self, elf::DT_RELR, elf::DT_RELRSZ) {
                let places = RelrIterator::<elf::FileHeader64<LE>>::new(LE, array(&table));
                pointers.extend(
                    places
                        .map(FileAddress)
                        .filter_map(|at| Some((at, FileAddress(self.word_at(at)?)))),
                );
            }
            pointers.sort_unstable();
            pointers
        })
    }

    /// The file address that the word at `address` holds once it is relocated.
    pub(crate) fn pointer_at(&self, address: FileAddress) -> Option<FileAddress> {
        let pointers = self.pointers();
        let relocated = pointers.binary_search_by_key(&address, |pointer| pointer.0).ok();
        relocated.map(|index| pointers[index].1).or_else(|| self.word_at(address).map(FileAddress))
    }

    fn relocations(&self) -> &Relocations {
        self.cache.relocations.get_or_init(|| {
            let mut found = Relocations::default();
            self.each_relocation(|relocation, symbol| {
                let slot = FileAddress(relocation.r_offset.get(LE));
                let addend = relocation.r_addend.get(LE);
                let kind = match self.kind_of(relocation) {
                    Relocation::Resolved => {
                        return found.irelative.push((slot, FileAddress(addend as u64)));
                    }
                    Relocation::JumpSlot => ImportKind::JumpSlot,
                    Relocation::GlobalData => ImportKind::GlobalData,
                    Relocation::Absolute(8) if addend == 0 => ImportKind::Absolute,
                    _ => return,
                };
                found.imports.extend(symbol.and_then(|symbol| self.import(symbol, slot, kind)));
            });
            // `DT_RELASZ` may take in the PLT's relocations too.
            found.imports.sort_by_key(|import| import.slot);
            found.imports.dedup_by_key(|import| import.slot);
            found.irelative.sort_unstable();
            found.irelative.dedup();
            found
        })
    }

    fn import(
        &self,
        symbol: &elf::Sym64<LE>,
        slot: FileAddress,
        kind: ImportKind,
    ) -> Option<Import> {
        Some(Import {
            name: self.dynamic().strings.name_at(symbol.st_name(LE))?,
            slot,
            kind,
            is_function: kind == ImportKind::JumpSlot
                || matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC),
            defined: !symbol.is_undefined(LE),
        })
    }

    pub(crate) fn each_relocation(
        &self,
        mut visit: impl FnMut(&elf::Rela64<LE>, Option<&elf::Sym64<LE>>),
    ) {
        let symbols = array(&self.dynamic().symbols);
        for table in self.relocation_tables() {
            for relocation in array::<elf::Rela64<LE>>(&table) {
                visit(relocation, symbols.get(relocation.r_sym(LE, false) as usize));
            }
        }
    }

    fn relocation_tables(&self) -> Vec<Bytes> {
        if self.dynamic_address().is_none() {
            // A static program applies its own IFUNC relocations.
            let table = self.sections().iter().find(|s| s.allocated && s.kind() == elf::SHT_RELA);
            return table.and_then(|table| self.raw_contents(table)).into_iter().collect();
        }
        let tags = [(elf::DT_RELA, elf::DT_RELASZ), (elf::DT_JMPREL, elf::DT_PLTRELSZ)];
        tags.into_iter().filter_map(|(at, size)| self.dynamic().table(self, at, size)).collect()
    }
}
