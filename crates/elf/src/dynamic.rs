//! The dynamic segment. It is read as the loader reads it, so no section table is needed.

use callscope_model::FileAddress;
use object::read::elf::{GnuHashTable, ProgramHeader};
use object::{LittleEndian as LE, elf};

use crate::bytes::{Strings, part};
use crate::symbols::array;
use crate::{Bytes, Elf};

pub(crate) struct Dynamic {
    entries: Vec<(elf::DynamicTag, u64)>,
    pub strings: Strings,
    /// From the first symbol to the end of its segment: the table's length is not recorded.
    pub symbols: Bytes,
}

impl Dynamic {
    fn read(file: &Elf) -> Dynamic {
        let segment = file.headers.program_header(elf::PT_DYNAMIC);
        let data = segment.and_then(|segment| segment.data(LE, &*file.data).ok());
        let entries = array::<elf::Dyn64<LE>>(data.unwrap_or_default())
            .iter()
            .map(|entry| (entry.d_tag.get(LE), entry.d_val.get(LE)))
            .take_while(|(tag, _)| *tag != elf::DT_NULL);
        let empty = file.data.range(0..0);
        let mut dynamic =
            Dynamic { entries: entries.collect(), strings: Strings::copy(&[]), symbols: empty };
        if let Some(strings) = dynamic.table(file, elf::DT_STRTAB, elf::DT_STRSZ) {
            dynamic.strings = Strings::copy(&strings);
        }
        if let Some(symbols) = dynamic.address(elf::DT_SYMTAB).and_then(|at| file.shared_from(at)) {
            dynamic.symbols = symbols;
        }
        dynamic
    }

    fn values(&self, tag: elf::DynamicTag) -> impl Iterator<Item = u64> {
        self.entries.iter().filter(move |entry| entry.0 == tag).map(|entry| entry.1)
    }

    pub fn address(&self, tag: elf::DynamicTag) -> Option<FileAddress> {
        self.value(tag).map(FileAddress)
    }

    pub fn value(&self, tag: elf::DynamicTag) -> Option<u64> {
        self.values(tag).next()
    }

    fn texts(&self, tag: elf::DynamicTag) -> impl Iterator<Item = &str> {
        self.values(tag).filter_map(|offset| self.strings.text_at(offset))
    }

    /// A table that one tag gives the address of, and another the size.
    pub fn table(
        &self,
        file: &Elf,
        address: elf::DynamicTag,
        size: elf::DynamicTag,
    ) -> Option<Bytes> {
        part(&file.shared_from(self.address(address)?)?, 0, self.value(size)?)
    }

    /// How many symbols there are, up to the last one that the file defines.
    pub fn symbol_count(&self, file: &Elf) -> Option<usize> {
        if let Some(section) = file.sections().iter().find(|s| s.kind() == elf::SHT_DYNSYM) {
            return Some(section.size as usize / size_of::<elf::Sym64<LE>>());
        }
        if let Some(hash) = self.address(elf::DT_HASH) {
            return Some((file.word_at(hash)? >> 32) as usize);
        }
        let data = file.bytes_from(self.address(elf::DT_GNU_HASH)?)?;
        let hash = GnuHashTable::<elf::FileHeader64<LE>>::parse(LE, data).ok()?;
        Some(hash.symbol_table_length(LE)? as usize)
    }
}

impl Elf {
    pub(crate) fn dynamic(&self) -> &Dynamic {
        self.cache.dynamic.get_or_init(|| Dynamic::read(self))
    }

    /// The name that programs ask for a library by.
    pub fn soname(&self) -> Option<&str> {
        self.dynamic().texts(elf::DT_SONAME).next()
    }

    /// The libraries that it is linked with, in order.
    pub fn needed(&self) -> impl Iterator<Item = &str> {
        self.dynamic().texts(elf::DT_NEEDED)
    }

    /// The folders of `DT_RUNPATH`, with `$ORIGIN` as written.
    pub fn runpath(&self) -> impl Iterator<Item = &str> {
        self.dynamic().texts(elf::DT_RUNPATH).flat_map(|folders| folders.split(':'))
    }

    /// The folders of `DT_RPATH`, with `$ORIGIN` as written.
    pub fn rpath(&self) -> impl Iterator<Item = &str> {
        self.dynamic().texts(elf::DT_RPATH).flat_map(|folders| folders.split(':'))
    }

    /// The address of the dynamic segment.
    pub fn dynamic_address(&self) -> Option<FileAddress> {
        Some(FileAddress(self.headers.program_header(elf::PT_DYNAMIC)?.p_vaddr(LE)))
    }
}
