//! Tells the code analysis what an ELF file's tables say.

use std::ops::Range;
use std::sync::Arc;

use callscope_arch::Linux;
use callscope_code::module::{Bounds, Description, Memory};
use callscope_elf::{Elf, Segment};
use callscope_model::FileAddress;

use crate::callees::pointer_at;
use crate::machine::AnyModule;

const LARGEST_ALIGNMENT: u64 = 64;
const PAGE: u64 = 4096;
/// The type and the size of `GNU_PROPERTY_X86_FEATURE_1_AND`, as one word.
const X86_FEATURES: u64 = 4 << 32 | 0xc000_0002;
const FEATURE_IBT: u8 = 1;

/// The size and the alignment of `struct rseq_cs`, and the offsets of its `start_ip`,
/// `post_commit_offset` and `abort_ip`.
const RSEQ_SIZE: u64 = 32;
const RSEQ_FIELDS: [u64; 3] = [8, 16, 24];

#[rustfmt::skip]
const NEVER_RETURN: [&str; 12] = [
    "abort", "exit", "_exit", "__assert_fail", "__stack_chk_fail", "__chk_fail", "longjmp",
    "__longjmp_chk", "_Unwind_Resume", "__cxa_throw", "__cxa_rethrow", "_ZSt9terminatev",
];

struct Contents(Arc<Elf>);

impl Memory for Contents {
    fn bytes_from(&self, address: FileAddress) -> &[u8] {
        self.0.bytes_from(address).unwrap_or_default()
    }
}

pub(crate) fn module(elf: &Arc<Elf>) -> AnyModule {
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
    let mut pointers = elf.pointers().to_vec();
    if position_dependent {
        pointers.extend(data_words(elf, &code).filter(|(_, to)| is_code(to)));
    }
    pointers.retain(|(_, to)| is_code(to));
    let relocated = (elf.pointers().iter().chain(elf.irelative()).map(|(at, _)| *at))
        .chain(elf.imports().iter().map(|import| import.slot));

    let description = Description {
        extent: elf.extent(),
        functions: functions.chain(crate::unlisted::functions(elf, &code)).collect(),
        entries: entries.filter(is_code).collect(),
        restartable: restartable_sequences(elf, &pointers),
        sealed: crate::sealed::sealed_ranges(elf),
        never_return: never_return(elf),
        pointers: pointers.into_iter().map(|(_, to)| to).collect(),
        text_relocations: relocated.filter(is_code).collect(),
        offset_table: offset_table(elf),
        position_dependent,
        tracks_indirect_branches: is_marked_for_ibt(elf),
        spare: section_gaps(elf, &code).chain(page_ends(elf)).collect(),
        code,
    };
    AnyModule::new(elf.architecture(), Box::new(Contents(elf.clone())), description)
}

/// The code that the descriptors of restartable sequences refer to. `pointers` are the code
/// addresses that data holds, each after its own address.
fn restartable_sequences(
    elf: &Elf,
    pointers: &[(FileAddress, FileAddress)],
) -> Vec<Range<FileAddress>> {
    let [start_at, length_at, abort_at] = RSEQ_FIELDS;
    let section = elf.sections().iter().find(|section| &*section.name == "__rseq_cs");
    let signature = Linux::of(elf.architecture()).rseq_signature.to_le_bytes();
    let mut ranges = Vec::new();
    for &(at, abort) in pointers.iter().filter(|(at, _)| at.0 % RSEQ_SIZE == abort_at) {
        let descriptor = at - abort_at;
        if (section.is_some_and(|section| section.range().contains(&descriptor))
            || elf.bytes_at(abort - 4, 4) == Some(&signature))
            && let Some(start) = pointer_at(elf, descriptor + start_at)
            && let Some(length) =
                elf.bytes_from(descriptor + length_at).and_then(<[u8]>::first_chunk)
        {
            // A thread that is preempted after arming a sequence, and not inside it, is disarmed.
            // So the instruction before the sequence must stay too.
            ranges.push(start - 1..start.saturating_add(u64::from_le_bytes(*length)));
            ranges.push(abort - 4..abort);
        }
    }
    ranges
}

fn offset_table(elf: &Elf) -> Option<FileAddress> {
    let start_of = |name| elf.sections().iter().find(|it| &*it.name == name).map(|it| it.address);
    start_of(".got.plt").or_else(|| start_of(".got"))
}

fn never_return(elf: &Elf) -> Vec<FileAddress> {
    let own = NEVER_RETURN.iter().flat_map(|name| elf.symbols_named(name)).map(|it| it.address);
    let imports = elf.imports().iter().filter(|it| NEVER_RETURN.contains(&it.name.as_str()));
    own.chain(imports.map(|import| import.slot)).collect()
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

/// The aligned words outside the code, each after its address. Without relocations, any of them may be a pointer.
fn data_words<'a>(
    elf: &'a Elf,
    code: &'a [Range<FileAddress>],
) -> impl Iterator<Item = (FileAddress, FileAddress)> + 'a {
    elf.segments().iter().flat_map(move |segment| {
        let start = FileAddress(segment.address.0.checked_next_multiple_of(8).unwrap_or(0));
        let words = elf.bytes_from(start).unwrap_or_default().as_chunks().0.iter().zip(0u64..);
        let is_data = move |index: u64| {
            let address = start + index * 8;
            !segment.executable || !code.iter().any(|range| range.contains(&address))
        };
        words
            .filter(move |(_, index)| is_data(*index))
            .map(move |(word, index)| (start + index * 8, FileAddress(u64::from_le_bytes(*word))))
    })
}
