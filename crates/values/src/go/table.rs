//! The table of functions that Go's runtime keeps for itself, in its layout since Go 1.18.

use callscope_elf::Elf;

const MAGIC_1_18: u32 = 0xffff_fff0;
const MAGIC_1_20: u32 = 0xffff_fff1;
const FLAG_ASSEMBLY: u8 = 4;

pub(super) struct FunctionTable<'a> {
    /// The address that entry offsets count from.
    text: u64,
    /// Pairs of an entry offset and the offset of its record in `records`, then the end of the code.
    index: &'a [[u8; 8]],
    records: &'a [u8],
    flags_offset: usize,
}

impl<'a> FunctionTable<'a> {
    pub(super) fn read(elf: &'a Elf) -> Option<FunctionTable<'a>> {
        let symbol = |name| elf.symbols_named(name).next().map(|symbol| symbol.address);
        let sections = [".gopclntab", ".data.rel.ro.gopclntab"];
        let table = sections.iter().find_map(|name| Some(elf.section(name)?.data));
        let table = table.or_else(|| elf.bytes_from(symbol("runtime.pclntab")?))?;
        let word = |index: usize| Some(u64::from_le_bytes(*table.get(8 * index..)?.first_chunk()?));
        let flags_offset = match number(table, 0)? {
            MAGIC_1_18 => 37,
            MAGIC_1_20 => 41,
            _ => return None,
        };
        let text = symbol("runtime.text")
            .or(word(3).filter(|start| *start != 0))
            .or_else(|| Some(elf.section(".text")?.address))?;
        let records = table.get(usize::try_from(word(8)?).ok()?..)?;
        let index = records.as_chunks().0.get(..=usize::try_from(word(1)?).ok()?)?;
        Some(FunctionTable { text, index, records, flags_offset })
    }

    /// The size of the function's arguments, results and spill space in its caller's frame. `None`
    /// if it is not Go's own code, as are the C functions of a program that uses cgo.
    pub(super) fn arguments_size(&self, address: u64) -> Option<u32> {
        number(self.record(address)?, 8)
    }

    pub(super) fn holds(&self, address: u64) -> bool {
        // C functions that Go's linker links are listed too, but with no table of stack sizes.
        self.record(address).and_then(|record| number(record, 16)).is_some_and(|sizes| sizes != 0)
    }

    pub(super) fn is_assembly(&self, address: u64) -> bool {
        let flags = self.record(address).and_then(|record| record.get(self.flags_offset));
        flags.is_none_or(|flags| flags & FLAG_ASSEMBLY != 0)
    }

    fn record(&self, address: u64) -> Option<&'a [u8]> {
        let offset = u32::try_from(address.checked_sub(self.text)?).ok()?;
        let after = self.index.partition_point(|pair| number(pair, 0) <= Some(offset));
        let pair = self.index.get(after.checked_sub(1).filter(|_| after < self.index.len())?)?;
        self.records.get(number(pair, 4)? as usize..)
    }
}

fn number(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}
