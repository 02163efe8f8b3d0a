//! Relocatable files, such as kernel modules, whose sections have no addresses of their own.

use callscope_model::FileAddress;
use object::read::elf::SectionHeader as _;
use object::{LittleEndian as LE, elf};

use crate::arch::Relocation;
use crate::file::Cache;
use crate::symbols::array;
use crate::{Bytes, Elf, Storage};

/// Where sections go if nobody says. Not zero, which debug info uses for discarded code.
const FIRST_ADDRESS: u64 = 0x1_0000;
const SPACING: u64 = 0x1000;

impl Elf {
    /// Whether it is an object file or a kernel module, which has yet to be linked.
    pub fn is_relocatable(&self) -> bool {
        self.headers.kind == elf::ET_REL
    }

    /// Puts the sections of a relocatable file where `address_of` their name says. Symbols and
    /// debug info follow. The other sections get low addresses that do not overlap.
    #[must_use]
    pub fn with_section_addresses(mut self, address_of: impl Fn(&str) -> Option<u64>) -> Elf {
        if !self.is_relocatable() {
            return self;
        }
        let mut next = FIRST_ADDRESS;
        for section in &mut self.headers.sections {
            section.address = FileAddress::ZERO;
            if section.allocated {
                section.address = FileAddress(address_of(&section.name).unwrap_or(next));
                next = next.wrapping_add(section.size).wrapping_add(2 * SPACING) & !(SPACING - 1);
            }
        }
        self.cache = Cache::default();
        self
    }

    /// The address that a symbol of this file stands for.
    pub(crate) fn symbol_address(&self, symbol: &elf::Sym64<LE>) -> FileAddress {
        let section = symbol.st_shndx.get(LE);
        let base = match self.sections().get(usize::from(section.0)) {
            Some(header) if self.is_relocatable() && !section.is_reserved() => header.address,
            _ => FileAddress::ZERO,
        };
        base + symbol.st_value.get(LE)
    }

    /// Applies the relocations that a relocatable file has for one of its sections.
    pub(crate) fn relocated(&self, index: usize, contents: Bytes) -> Bytes {
        if !self.is_relocatable() {
            return contents;
        }
        let table = self.sections().iter().find(|section| {
            section.kind() == elf::SHT_RELA && section.raw.sh_info(LE) as usize == index
        });
        let tables = table.and_then(|table| {
            let symbols = self.sections().get(table.raw.sh_link(LE) as usize)?;
            Some((self.raw_contents(table)?, self.raw_contents(symbols)?))
        });
        let Some((relocations, symbols)) = tables else { return contents };
        let symbols = array::<elf::Sym64<LE>>(&symbols);
        let base = self.sections()[index].address;
        let mut bytes = contents.to_vec();
        for relocation in array::<elf::Rela64<LE>>(&relocations) {
            let Some(symbol) = symbols.get(relocation.r_sym(LE, false) as usize) else { continue };
            let offset = relocation.r_offset.get(LE);
            let value = self.symbol_address(symbol).offset(relocation.r_addend.get(LE));
            let relative = value - (base + offset);
            let (value, size) = match self.kind_of(relocation) {
                Relocation::Absolute(size) => (value.0, size),
                Relocation::Distance(size) => (relative, size),
                Relocation::Branch
                    if let Some(top) = bytes.get((offset as usize).wrapping_add(3)) =>
                {
                    (u64::from(top & 0xfc) << 24 | relative >> 2 & 0x03ff_ffff, 4)
                }
                _ => continue,
            };
            if let Some(field) = bytes.get_mut(offset as usize..).and_then(|b| b.get_mut(..size)) {
                field.copy_from_slice(&value.to_le_bytes()[..size]);
            }
        }
        Storage::buffer(bytes)
    }
}
