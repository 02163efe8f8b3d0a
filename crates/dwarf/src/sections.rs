//! Loads a file's debug sections.

use callscope_elf::{Bytes, Elf, Storage};
use gimli::SectionId;

use crate::error::Error;

pub(crate) type Sections = gimli::Dwarf<Bytes>;

/// The sections that are read. The others are never decompressed.
const USED_SECTIONS: [SectionId; 13] = [
    SectionId::DebugInfo,
    SectionId::DebugLocLists,
    SectionId::DebugLoc,
    SectionId::DebugLine,
    SectionId::DebugStr,
    SectionId::DebugAbbrev,
    SectionId::DebugRngLists,
    SectionId::DebugRanges,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugLineStr,
    SectionId::DebugStrOffsets,
    SectionId::DebugTypes,
];

/// Loads and decompresses the sections that `name_of` has names for.
pub(crate) fn load_sections(
    file: &Elf,
    name_of: impl Fn(SectionId) -> Option<&'static str>,
) -> Result<Sections, Error> {
    let mut sections =
        Sections::load(|id| section(file, name_of(id).filter(|_| USED_SECTIONS.contains(&id))))?;
    sections.populate_abbreviations_cache(gimli::AbbreviationsCacheStrategy::Duplicates);
    Ok(sections)
}

/// A section, which is empty if it is absent. A `.dwo` file may have several of one name.
pub(crate) fn section(file: &Elf, name: Option<&str>) -> Result<Bytes, Error> {
    let parts = name.map_or(Ok(Vec::new()), |name| file.shared_sections(name))?;
    Ok(match parts.as_slice() {
        [whole] => whole.clone(),
        _ => Storage::buffer(parts.iter().flat_map(|part| part.bytes()).copied().collect()),
    })
}
