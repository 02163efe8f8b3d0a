//! Maps from ranges of code.

use std::ops::Range;

use callscope_model::FileAddress;

/// A range, unless it is empty or the linker has discarded its code and left it at 0 or 1.
pub(crate) fn live(range: gimli::Range) -> Option<Range<FileAddress>> {
    (range.begin > 1 && range.begin < range.end)
        .then_some(FileAddress(range.begin)..FileAddress(range.end))
}

pub(crate) fn sorted<T>(mut map: Vec<(Range<FileAddress>, T)>) -> Vec<(Range<FileAddress>, T)> {
    map.sort_by_key(|(range, _)| range.start);
    map
}

/// Looks an address up among [`sorted`] ranges.
pub(crate) fn find_range<T>(map: &[(Range<FileAddress>, T)], address: FileAddress) -> Option<&T> {
    let (range, value) = map[..map.partition_point(|(range, _)| range.start <= address)].last()?;
    range.contains(&address).then_some(value)
}
