//! A summary of one unit, which `index` makes in one pass over it.

use std::ops::Range;

use callscope_model::FileAddress;
use gimli::UnitOffset;

use crate::ranges::find_range;

/// Where a unit's functions are, and what encloses what.
#[derive(Default)]
pub(crate) struct Outline {
    pub functions: Vec<(Range<FileAddress>, UnitOffset)>,
    /// Every function that it defines, with code or without.
    pub definitions: Vec<UnitOffset>,
    /// From each of these offsets on, entries are directly in this namespace, type or function.
    pub enclosures: Vec<(UnitOffset, Option<UnitOffset>)>,
    pub has_location_lists: bool,
    /// False if the unit only names its functions, as with `-g1`.
    pub has_types: bool,
}

impl Outline {
    /// A function comes once for each of its ranges.
    pub fn functions(&self) -> impl Iterator<Item = UnitOffset> {
        self.functions.iter().map(|(_, offset)| *offset)
    }

    pub fn function_at(&self, address: FileAddress) -> Option<UnitOffset> {
        find_range(&self.functions, address).copied()
    }

    pub fn enclosure(&self, offset: UnitOffset) -> Option<UnitOffset> {
        self.enclosures[..self.enclosures.partition_point(|(from, _)| *from <= offset)].last()?.1
    }
}
