//! The table of functions that Go's runtime keeps for itself, in its layout since Go 1.18.
//!
//! The runtime needs it for tracebacks, so it is there even in a stripped program. It counts from
//! the start of Go's code, which is not that of `.text` if the program has C code too. A table that
//! was placed wrongly would put probes inside instructions, so it is checked against the code.

mod goroutine;

use callscope_model::FileAddress;

use crate::bytes::{Strings, part};
use crate::{Bytes, Elf, Symbol};

/// A magic number and two zeros. The sizes of an instruction and of a pointer follow.
const HEADER_1_18: [u8; 6] = [0xf0, 0xff, 0xff, 0xff, 0, 0];
const HEADER_1_20: [u8; 6] = [0xf1, 0xff, 0xff, 0xff, 0, 0];
const FLAG_ASSEMBLY: u8 = 4;

/// The words of the table's header.
const COUNT: u64 = 1;
const NAMES: u64 = 4;
const AFTER_NAMES: u64 = 5;
const RECORDS: u64 = 8;

/// The word of the runtime's `moduledata` that has the address of the first function. Its first
/// word points to the table.
const MODULE_FIRST_FUNCTION: u64 = 20;

/// About how many functions are looked at to confirm a table.
const SAMPLE_SIZE: usize = 256;

/// The functions of a Go program, as its runtime knows them.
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
    /// `None` if it is no Go program of 1.18 or later, or if its table does not fit its code.
    pub fn go_table(&self) -> Option<GoTable> {
        GoTable::read(self, self.symbols())
    }
}

impl GoTable {
    pub(crate) fn read(elf: &Elf, symbols: &[Symbol]) -> Option<GoTable> {
        if !elf.is_go() {
            return None;
        }
        let symbol = |name| Some(symbols.iter().find(|symbol| symbol.name == name)?.address);
        let sections = [".gopclntab", ".data.rel.ro.gopclntab"];
        let start = sections.iter().find_map(|name| Some(elf.section(name)?.address));
        let starts = match start.or_else(|| symbol("runtime.pclntab")) {
            Some(start) => vec![start],
            // The system's linker may have merged the table into another section.
            None => [HEADER_1_20, HEADER_1_18]
                .map(|magic| {
                    elf.find_in_data(&[&magic[..], &[elf.abi().instruction_unit, 8]].concat())
                })
                .concat(),
        };
        let text = symbol("runtime.text");
        let table = starts.into_iter().find_map(|start| GoTable::at(elf, start, text));
        if table.is_none() {
            log::info!("{} has no table of Go functions that fits its code", elf.name());
        }
        table
    }

    /// `text` is the start of Go's code, if a symbol gives it.
    fn at(elf: &Elf, start: FileAddress, text: Option<FileAddress>) -> Option<GoTable> {
        let bytes = elf.shared_from(start)?;
        let word = |index: u64| elf.word_at(start.checked_add(8 * index)?);
        let flags_offset = match *bytes.first_chunk()? {
            HEADER_1_18 => 37,
            HEADER_1_20 => 41,
            _ => return None,
        };
        let records = part(&bytes, word(RECORDS)?, u64::MAX)?;
        let index = part(&records, 0, word(COUNT)?.checked_add(1)?.checked_mul(8)?)?;
        let names = part(&bytes, word(NAMES)?, word(AFTER_NAMES)?.checked_sub(word(NAMES)?)?)?;
        let mut table = GoTable { text: FileAddress::ZERO, index, records, names, flags_offset };
        let texts = match text {
            Some(text) => vec![text],
            None => elf.words_pointing_to(start).filter_map(|it| table.text_in(elf, it)).collect(),
        };
        for text in texts {
            table.text = text;
            if table.fits_code(elf) {
                return Some(table);
            }
        }
        None
    }

    /// The start of Go's code according to the `moduledata` at this address, if that is one.
    fn text_in(&self, elf: &Elf, module: FileAddress) -> Option<FileAddress> {
        let word = |index: u64| elf.pointer_at(module.checked_add(8 * index)?);
        let first_offset = u64::from(number(self.pairs().first()?, 0)?);
        let end_offset = u64::from(number(self.pairs().last()?, 0)?);
        let text = FileAddress(word(MODULE_FIRST_FUNCTION)?.0.checked_sub(first_offset)?);
        if word(MODULE_FIRST_FUNCTION + 1)?.beyond(text)? != end_offset {
            return None;
        }
        Some(text)
    }

    /// About three in four of a Go program's functions begin with a stack check. With a wrong start,
    /// fewer than one in ten of the table's addresses would.
    fn fits_code(&self, elf: &Elf) -> bool {
        let step = self.pairs().len().div_ceil(SAMPLE_SIZE).max(1);
        let sample = self.pairs().iter().step_by(step).filter_map(|pair| self.address_of(pair));
        let entries: Vec<FileAddress> = sample.filter(|entry| self.holds(*entry)).collect();
        let checks_stack = |entry: &&FileAddress| {
            let code = elf.bytes_from(**entry).unwrap_or_default();
            elf.abi().go_stack_checks.iter().any(|check| code.starts_with(check))
        };
        3 * entries.iter().filter(checks_stack).count() > entries.len()
    }

    /// A symbol for each function.
    pub(crate) fn symbols(&self) -> impl Iterator<Item = Symbol> {
        let names = Strings::copy(&self.names);
        self.pairs().windows(2).filter_map(move |pairs| {
            let name = names.name_at(number(self.record_of(&pairs[0])?, 4)?)?;
            let address = self.address_of(&pairs[0])?;
            Some(Symbol::inferred(name, address, self.address_of(&pairs[1])?.beyond(address)?))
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

    /// Whether the function at this address was written in assembly, or is not in the table.
    pub fn is_assembly(&self, address: FileAddress) -> bool {
        let flags = self.record(address).and_then(|record| record.get(self.flags_offset));
        flags.is_none_or(|flags| flags & FLAG_ASSEMBLY != 0)
    }

    fn pairs(&self) -> &[[u8; 8]] {
        self.index.as_chunks().0
    }

    fn address_of(&self, pair: &[u8; 8]) -> Option<FileAddress> {
        self.text.checked_add(number(pair, 0)?.into())
    }

    fn record(&self, address: FileAddress) -> Option<&[u8]> {
        let offset = u32::try_from(address.beyond(self.text)?).ok()?;
        let pairs = self.pairs();
        let after = pairs.partition_point(|pair| number(pair, 0) <= Some(offset));
        // The last pair only marks the end of the code.
        if after == pairs.len() {
            return None;
        }
        self.record_of(&pairs[after.checked_sub(1)?])
    }

    fn record_of(&self, pair: &[u8; 8]) -> Option<&[u8]> {
        self.records.get(number(pair, 4)? as usize..)
    }
}

fn number(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}
