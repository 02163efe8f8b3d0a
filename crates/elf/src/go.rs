//! The table of functions that Go's runtime keeps for itself, in its layout since Go 1.18.
//!
//! The runtime needs it for tracebacks, so it is there even in a stripped program.

use callscope_model::FileAddress;

use crate::bytes::part;
use crate::{Bytes, Elf, Name, Symbol};

const MAGIC_1_18: u32 = 0xffff_fff0;
const MAGIC_1_20: u32 = 0xffff_fff1;
const FLAG_ASSEMBLY: u8 = 4;

/// The words of the table's header.
const COUNT: u64 = 1;
const TEXT: u64 = 3;
const NAMES: u64 = 4;
const RECORDS: u64 = 8;

pub struct GoTable {
    /// The address that entry offsets count from.
    text: FileAddress,
    /// Pairs of an entry offset and the offset of its record, then the end of the code.
    index: Bytes,
    records: Bytes,
    names: Bytes,
    flags_offset: usize,
}

impl Elf {
    pub fn go_table(&self) -> Option<GoTable> {
        GoTable::read(self, self.symbols())
    }
}

impl GoTable {
    pub(crate) fn read(elf: &Elf, symbols: &[Symbol]) -> Option<GoTable> {
        let symbol = |name| Some(symbols.iter().find(|symbol| symbol.name == name)?.address);
        let sections = [".gopclntab", ".data.rel.ro.gopclntab"];
        let start = sections.iter().find_map(|name| Some(elf.section(name)?.address));
        let start = start.or_else(|| symbol("runtime.pclntab"))?;
        let table = elf.shared_from(start)?;
        let word = |index: u64| elf.word_at(start.checked_add(8 * index)?);
        let flags_offset = match number(&table, 0)? {
            MAGIC_1_18 => 37,
            MAGIC_1_20 => 41,
            _ => return None,
        };
        let text = symbol("runtime.text")
            .or_else(|| {
                elf.pointer_at(start.checked_add(8 * TEXT)?)
                    .filter(|text| *text != FileAddress::ZERO)
            })
            .or_else(|| Some(elf.section(".text")?.address))?;
        let records = part(&table, word(RECORDS)?, u64::MAX)?;
        let index = part(&records, 0, word(COUNT)?.checked_add(1)?.checked_mul(8)?)?;
        let names = part(&table, word(NAMES)?, u64::MAX)?;
        Some(GoTable { text, index, records, names, flags_offset })
    }

    /// A symbol for each function.
    pub(crate) fn symbols(&self) -> impl Iterator<Item = Symbol> {
        self.pairs().windows(2).filter_map(|pairs| {
            let (start, end) = (number(&pairs[0], 0)?, number(&pairs[1], 0)?);
            let name = Name::at(&self.names, number(self.record_of(&pairs[0])?, 4)?)?;
            let address = self.text.checked_add(start.into())?;
            Some(Symbol::inferred(name, address, end.checked_sub(start)?.into()))
        })
    }

    /// The size of the function's arguments, results and spill space in its caller's frame.
    pub fn arguments_size(&self, address: FileAddress) -> Option<u32> {
        number(self.record(address)?, 8)
    }

    /// Whether this is Go's own code, as the C functions of a program that uses cgo are not.
    pub fn holds(&self, address: FileAddress) -> bool {
        // C functions that Go's linker links are listed too, but with no table of stack sizes.
        self.record(address).and_then(|record| number(record, 16)).is_some_and(|sizes| sizes != 0)
    }

    pub fn is_assembly(&self, address: FileAddress) -> bool {
        let flags = self.record(address).and_then(|record| record.get(self.flags_offset));
        flags.is_none_or(|flags| flags & FLAG_ASSEMBLY != 0)
    }

    fn pairs(&self) -> &[[u8; 8]] {
        self.index.as_chunks().0
    }

    fn record(&self, address: FileAddress) -> Option<&[u8]> {
        let offset = u32::try_from(address.beyond(self.text)?).ok()?;
        let pairs = self.pairs();
        let after = pairs.partition_point(|pair| number(pair, 0) <= Some(offset));
        self.record_of(&pairs[after.checked_sub(1).filter(|_| after < pairs.len())?])
    }

    fn record_of(&self, pair: &[u8; 8]) -> Option<&[u8]> {
        self.records.get(number(pair, 4)? as usize..)
    }
}

fn number(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}
