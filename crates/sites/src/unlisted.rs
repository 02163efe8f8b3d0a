//! The functions of a static program that neither symbols nor unwind tables tell of, as musl's in
//! a stripped one.
//!
//! Taken as one piece, their code would be all but unpatchable: a single jump to an unknown place
//! in it could lead to any of its instructions.

use std::ops::Range;

use callscope_code::Control;
use callscope_code::module::Bounds;
use callscope_elf::Elf;
use callscope_model::FileAddress;

/// A shorter stretch of code outside any function is left as it is.
const SMALLEST_GAP: u64 = 256;

/// Each runs from an instruction that is called, or whose address is taken, to the next such.
pub(crate) fn functions(elf: &Elf, code: &[Range<FileAddress>]) -> Vec<Bounds> {
    if !elf.is_program() || elf.interpreter().is_some() {
        return Vec::new();
    }
    let gaps: Vec<_> = code.iter().flat_map(|section| gaps_in(elf, section)).collect();
    if gaps.is_empty() {
        return Vec::new();
    }
    let bytes = |range: &Range<FileAddress>| {
        elf.bytes_at(range.start, range.end - range.start).unwrap_or_default()
    };
    let processor = crate::processor(elf.architecture());
    let listed = elf.functions().iter().map(|function| &function.range);
    let mut named: Vec<FileAddress> = listed
        .chain(&gaps)
        .flat_map(|range| processor.called_or_taken(bytes(range), range.start))
        .collect();
    named.sort_unstable();

    let mut found = Vec::new();
    for gap in &gaps {
        let instructions: Vec<_> = processor.decode(bytes(gap), gap.start).collect();
        if instructions.iter().any(|instruction| instruction.control == Control::Invalid) {
            continue;
        }
        let mut bounds: Vec<_> = instructions.iter().map(|it| it.address).collect();
        bounds.retain(|start| named.binary_search(start).is_ok());
        bounds.push(gap.end);
        let ranges = bounds.array_windows().map(|[start, end]| *start..*end);
        found.extend(ranges.map(|range| Bounds { range, parent: None }));
    }
    found
}

fn gaps_in(elf: &Elf, section: &Range<FileAddress>) -> Vec<Range<FileAddress>> {
    let listed = elf.functions().iter().map(|function| function.range.clone());
    let listed = listed.filter(|range| section.contains(&range.start));
    let mut gaps = Vec::new();
    let mut start = section.start;
    for next in listed.chain(std::iter::once(section.end..section.end)) {
        if next.start.beyond(start).is_some_and(|size| size >= SMALLEST_GAP) {
            gaps.push(start..next.start);
        }
        start = start.max(next.end);
    }
    gaps
}
