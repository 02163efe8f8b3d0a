//! The symbols that a file defines, from every table that describes it.

use std::sync::OnceLock;

use callscope_model::FileAddress;
use callscope_names::NameIndex;
use object::read::elf::{SectionHeader as _, Sym};
use object::{LittleEndian as LE, Pod, elf};

use crate::bytes::Strings;
use crate::versions::HIDDEN_VERSION;
use crate::{Bytes, Elf, GoTable, Name};

/// What a symbol names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SymbolKind {
    /// Code.
    Function,
    /// The address is that of the resolver, which returns the real function.
    Ifunc,
    /// A variable or a constant.
    Data,
    /// The address is an offset in the object's thread-local block.
    Tls,
}

/// A name that the file defines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    /// Without a version.
    pub name: Name,
    /// Where the thing starts.
    pub address: FileAddress,
    /// In bytes. Zero if it is not known.
    pub size: u64,
    /// What the thing is.
    pub kind: SymbolKind,
    /// Other objects can bind to it.
    pub exported: bool,
    /// Not local to the file that it was compiled from.
    pub global: bool,
    /// False for an old version, kept for programs that were linked long ago.
    pub default_version: bool,
    /// Shared by the local symbols of one source file, and zero for the others.
    pub(crate) source: u32,
}

impl Symbol {
    /// Whether it is a function or an IFUNC's resolver.
    pub fn is_code(&self) -> bool {
        matches!(self.kind, SymbolKind::Function | SymbolKind::Ifunc)
    }

    /// A function that no symbol table lists.
    pub(crate) fn inferred(name: Name, address: FileAddress, size: u64) -> Symbol {
        Symbol {
            name,
            address,
            size,
            kind: SymbolKind::Function,
            exported: false,
            global: true,
            default_version: true,
            source: 0,
        }
    }

    /// Brings the entries for one name together, with the one that says the most first.
    fn identity(&self) -> impl Ord + '_ {
        (self.name.as_str(), !self.exported, !self.default_version)
    }

    /// Lowest for the alias that a programmer would write: `puts`, not `_IO_puts`.
    fn rank(&self) -> impl Ord + '_ {
        let underscores = self.name.bytes().take_while(|byte| *byte == b'_').count();
        let hidden = (self.kind == SymbolKind::Ifunc, !self.default_version, !self.exported);
        (hidden, underscores, !self.global, self.name.len(), self.name.as_str())
    }
}

#[derive(Default)]
pub(crate) struct SymbolTables {
    by_address: OnceLock<Vec<Symbol>>,
    by_name: OnceLock<NameIndex>,
}

impl Elf {
    /// Sorted by address, and among aliases best name first. Includes the symbols of a separate
    /// debug file, of MiniDebugInfo, and of a stripped Go program's own table.
    pub fn symbols(&self) -> &[Symbol] {
        self.cache.symbols.by_address.get_or_init(|| {
            if self.has_changed() {
                log::info!("{} was overwritten before its symbols were read", self.name());
                return Vec::new();
            }
            let mut symbols: Vec<Symbol> =
                self.dynamic_symbols().into_iter().map(|(symbol, _)| symbol).collect();
            if self.has_symbol_table() {
                self.add_static_symbols(&mut symbols);
            } else if let Some(file) = self.symbol_file() {
                file.add_static_symbols(&mut symbols);
            } else if let Some(table) = GoTable::read(self, &[]) {
                symbols.extend(table.symbols());
            }
            symbols.extend(self.inferred_main(&symbols));
            symbols.sort_by_cached_key(|symbol| symbol.address);
            for aliases in symbols.chunk_by_mut(|a, b| a.address == b.address) {
                aliases.sort_by(|a, b| a.identity().cmp(&b.identity()));
            }
            symbols.dedup_by(|a, b| a.address == b.address && a.name == b.name);
            for aliases in symbols.chunk_by_mut(|a, b| a.address == b.address) {
                aliases.sort_by(|a, b| a.rank().cmp(&b.rank()));
            }
            symbols
        })
    }

    /// In order of address.
    pub fn symbols_named(&self, name: &str) -> impl Iterator<Item = &Symbol> + use<'_> {
        let symbols = self.symbols();
        let names = || symbols.iter().map(|symbol| symbol.name.as_str()).enumerate().collect();
        let index = self.cache.symbols.by_name.get_or_init(names);
        let candidates = index.candidates(name).map(|at| &symbols[at]);
        candidates.filter(|symbol| symbol.name == name).collect::<Vec<_>>().into_iter()
    }

    /// The symbols that have exactly this address, best name first.
    pub fn symbols_at(&self, address: FileAddress) -> &[Symbol] {
        let symbols = self.symbols();
        let rest = &symbols[symbols.partition_point(|symbol| symbol.address < address)..];
        &rest[..rest.partition_point(|symbol| symbol.address == address)]
    }

    /// False if the file has been stripped.
    pub fn has_symbol_table(&self) -> bool {
        self.sections().iter().any(|section| section.kind() == elf::SHT_SYMTAB)
    }

    /// Each with the index of its version, or zero.
    pub(crate) fn dynamic_symbols(&self) -> Vec<(Symbol, u16)> {
        let dynamic = self.dynamic();
        let versions = dynamic.address(elf::DT_VERSYM).and_then(|at| self.bytes_from(at));
        let (versions, _) = versions.unwrap_or_default().as_chunks();
        let entries = array(&dynamic.symbols).iter().take(dynamic.symbol_count(self).unwrap_or(0));
        let symbols = entries.enumerate().filter_map(|(index, entry)| {
            let symbol = self.symbol(entry, &dynamic.strings)?;
            let version = versions.get(index).map_or(0, |bytes| u16::from_le_bytes(*bytes));
            let default_version = version & HIDDEN_VERSION == 0;
            Some((Symbol { exported: symbol.global, default_version, ..symbol }, version))
        });
        symbols.collect()
    }

    /// The symbols that have neither a type nor a size, with their addresses. Linker scripts mark
    /// the bounds of tables with them.
    pub fn labels(&self) -> Vec<(Name, FileAddress)> {
        let Some((entries, strings)) = self.symbol_table() else { return Vec::new() };
        let is_label = |entry: &&elf::Sym64<LE>| {
            entry.st_type() == elf::STT_NOTYPE && entry.st_size(LE) == 0 && !entry.is_undefined(LE)
        };
        let label = |entry: &elf::Sym64<LE>| {
            Some((strings.name_at(entry.st_name(LE))?, self.symbol_address(entry)))
        };
        array(&entries).iter().filter(is_label).filter_map(label).collect()
    }

    /// For each entry of `.symtab`, in order: the index of its section, and its address.
    pub fn symbol_homes(&self) -> Vec<(usize, FileAddress)> {
        let Some((entries, _)) = self.symbol_table() else { return Vec::new() };
        let home =
            |entry: &elf::Sym64<LE>| (entry.st_shndx(LE).0.into(), self.symbol_address(entry));
        array(&entries).iter().map(home).collect()
    }

    /// The entries of `.symtab`, and their strings.
    fn symbol_table(&self) -> Option<(Bytes, Strings)> {
        let table = self.sections().iter().find(|section| section.kind() == elf::SHT_SYMTAB)?;
        let strings = self.sections().get(table.raw.sh_link(LE) as usize)?;
        Some((self.raw_contents(table)?, Strings::copy(&self.raw_contents(strings)?)))
    }

    fn add_static_symbols(&self, symbols: &mut Vec<Symbol>) {
        let Some((entries, strings)) = self.symbol_table() else { return };
        let entries = array::<elf::Sym64<LE>>(&entries);
        symbols.reserve(entries.len());
        let mut source = 0;
        symbols.extend(entries.iter().filter_map(|entry| {
            source += u32::from(entry.st_type() == elf::STT_FILE);
            let symbol = self.symbol(entry, &strings)?;
            Some(Symbol { source: if symbol.global { 0 } else { source }, ..symbol })
        }));
    }

    fn symbol(&self, entry: &elf::Sym64<LE>, strings: &Strings) -> Option<Symbol> {
        let section = entry.st_shndx(LE);
        if section == elf::SHN_UNDEF || section == elf::SHN_ABS {
            return None;
        }
        let global = entry.st_bind() != elf::STB_LOCAL;
        let size = entry.st_size(LE);
        let address = self.symbol_address(entry);
        let kind = match entry.st_type() {
            elf::STT_FUNC => SymbolKind::Function,
            elf::STT_GNU_IFUNC => SymbolKind::Ifunc,
            elf::STT_OBJECT => SymbolKind::Data,
            elf::STT_TLS => SymbolKind::Tls,
            // Assembly often leaves out `.type`. Without a size as well, it is a mere label.
            elf::STT_NOTYPE if size > 0 => {
                let home = self.sections().get(usize::from(section.0))?;
                if home.executable { SymbolKind::Function } else { SymbolKind::Data }
            }
            _ => return None,
        };
        let name = strings.name_at(entry.st_name(LE))?;
        Some(Symbol { kind, global, ..Symbol::inferred(name, address, size) })
    }
}

/// As many whole entries as there are in `bytes`.
pub(crate) fn array<T: Pod>(bytes: &[u8]) -> &[T] {
    object::slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |(array, _)| array)
}
