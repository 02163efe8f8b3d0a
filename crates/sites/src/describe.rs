//! Tells the code analysis what an ELF file's tables say.

use std::ops::Range;
use std::sync::Arc;

use callscope_elf::{Elf, Segment};
use callscope_model::FileAddress;
use callscope_x86::{Bounds, Description, Memory, Module};

const LARGEST_ALIGNMENT: u64 = 64;
const PAGE: u64 = 4096;
/// The type and the size of `GNU_PROPERTY_X86_FEATURE_1_AND`, as one word.
const X86_FEATURES: u64 = 4 << 32 | 0xc000_0002;
const FEATURE_IBT: u8 = 1;

struct Contents(Arc<Elf>);

impl Memory for Contents {
    fn bytes_from(&self, address: FileAddress) -> &[u8] {
        self.0.bytes_from(address).unwrap_or_default()
    }
}

pub(crate) fn module(elf: &Arc<Elf>) -> Module {
    let code = elf.code_ranges();
    let is_code = |address: &FileAddress| code.iter().any(|range| range.contains(address));

    let functions = elf.functions().iter().map(|function| Bounds {
        range: function.range.clone(),
        parent: function.cold_of.map(|parent| elf.functions()[parent].range.start),
    });
    let is_inner = |address| elf.function_at(address).is_none_or(|it| it.range.start != address);
    let symbols = elf.symbols().iter().filter(|symbol| symbol.exported || is_inner(symbol.address));
    let resolvers = elf.irelative().iter().map(|(_, resolver)| *resolver);
    let entries = (symbols.map(|symbol| symbol.address))
        .chain(resolvers)
        .chain(elf.landing_pads().iter().copied())
        .chain([elf.entry()]);

    let position_dependent = !elf.is_position_independent();
    let mut pointers: Vec<FileAddress> =
        elf.pointers().iter().map(|(_, to)| *to).filter(is_code).collect();
    if position_dependent {
        pointers.extend(data_words(elf, &code).filter(is_code));
    }
    let relocated = (elf.pointers().iter().chain(elf.irelative()).map(|(at, _)| *at))
        .chain(elf.imports().iter().map(|import| import.slot));

    let description = Description {
        extent: elf.extent(),
        functions: functions.collect(),
        entries: entries.filter(is_code).collect(),
        pointers,
        text_relocations: relocated.filter(is_code).collect(),
        position_dependent,
        tracks_indirect_branches: is_marked_for_ibt(elf),
        spare: section_gaps(elf, &code).chain(page_ends(elf)).collect(),
        code,
    };
    Module::new(Box::new(Contents(elf.clone())), description)
}

/// What alignment leaves between one section of code and the next.
fn section_gaps<'a>(
    elf: &'a Elf,
    code: &'a [Range<FileAddress>],
) -> impl Iterator<Item = Range<FileAddress>> + 'a {
    let gaps = code.array_windows().map(|[before, after]| before.end..after.start);
    gaps.filter(|gap| {
        let overlaps = |other: Range<FileAddress>| other.start < gap.end && gap.start < other.end;
        (1..LARGEST_ALIGNMENT).contains(&(gap.end - gap.start))
            && !elf.sections().iter().any(|section| section.allocated && overlaps(section.range()))
    })
}

/// The rest of the last page of each executable segment, where the linker left it empty.
fn page_ends(elf: &Elf) -> Vec<Range<FileAddress>> {
    let page_end = |[code, next]: &[Segment; 2]| {
        let start = code.address.checked_add(code.file_size)?;
        let end = FileAddress(start.0.checked_next_multiple_of(PAGE)?);
        let end_in_file = code.offset.checked_add(end - code.address)?;
        let is_empty =
            code.memory_size == code.file_size && next.address >= end && next.offset >= end_in_file;
        (code.executable && is_empty).then_some(start..end)
    };
    elf.segments().array_windows().filter_map(page_end).collect()
}

fn is_marked_for_ibt(elf: &Elf) -> bool {
    let words = elf.section(".note.gnu.property").map_or(&[][..], |it| it.data.as_chunks::<8>().0);
    let says_so = |[property, value]: &[[u8; 8]; 2]| {
        u64::from_le_bytes(*property) == X86_FEATURES && value[0] & FEATURE_IBT != 0
    };
    elf.sections().is_empty() || words.array_windows().any(says_so)
}

/// The aligned words outside the code. Without relocations, any of them may be a pointer.
fn data_words<'a>(
    elf: &'a Elf,
    code: &'a [Range<FileAddress>],
) -> impl Iterator<Item = FileAddress> + 'a {
    elf.segments().iter().flat_map(move |segment| {
        let start = FileAddress(segment.address.0.checked_next_multiple_of(8).unwrap_or(0));
        let words = elf.bytes_from(start).unwrap_or_default().as_chunks().0.iter().zip(0u64..);
        let is_data = move |index: u64| {
            let address = start + index * 8;
            !segment.executable || !code.iter().any(|range| range.contains(&address))
        };
        words
            .filter(move |(_, index)| is_data(*index))
            .map(|(word, _)| FileAddress(u64::from_le_bytes(*word)))
    })
}
