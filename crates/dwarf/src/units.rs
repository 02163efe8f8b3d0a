//! The units of one object. Each is parsed when it is first needed.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use callscope_elf::{Bytes, Elf};
use callscope_model::{FileAddress, TypeId};
use callscope_names::NameIndex;
use gimli::{AttributeValue, DebugInfoOffset, DebugTypeSignature, UnitOffset, UnitType};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::Error;
use crate::line_table::LineTable;
use crate::outline::Outline;
use crate::part::{Part, text};
use crate::producer::{self, Compiler, Language};
use crate::ranges::{find_range, live, sorted};
use crate::sections::{Sections, load_sections, section};
use crate::split::SplitFiles;

/// Names an entry of the debug info, within one object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DieId {
    pub(crate) unit: u32,
    offset: u32,
}

impl DieId {
    pub(crate) fn new(unit: u32, offset: UnitOffset) -> DieId {
        DieId { unit, offset: offset.0 as u32 }
    }

    pub(crate) fn offset(self) -> UnitOffset {
        UnitOffset(self.offset as usize)
    }
}

impl From<DieId> for TypeId {
    fn from(id: DieId) -> TypeId {
        TypeId(u64::from(id.unit) << 32 | u64::from(id.offset))
    }
}

impl From<TypeId> for DieId {
    fn from(id: TypeId) -> DieId {
        DieId { unit: (id.0 >> 32) as u32, offset: id.0 as u32 }
    }
}

pub(crate) struct Unit {
    pub index: u32,
    /// Where the entries are.
    pub part: Part,
    /// With split DWARF, what stayed in the object: the line table and the address ranges.
    skeleton: Option<Part>,
    pub language: Language,
    pub compiler: Compiler,
    pub compiler_version: Option<u32>,
    /// `None` if the compiler did not record its flags.
    pub optimised: Option<bool>,
    pub has_views: bool,
    pub is_from_gcc_lto: bool,
    pub outline: OnceLock<Outline>,
    /// The path of each file that it lists, made when it is first wanted.
    files: OnceLock<Vec<OnceLock<Option<Arc<str>>>>>,
    lines: OnceLock<LineTable>,
}

impl Unit {
    /// The part that has the line table.
    pub fn linked_part(&self) -> &Part {
        self.skeleton.as_ref().unwrap_or(&self.part)
    }

    pub fn lines(&self, units: &Units) -> &LineTable {
        self.lines.get_or_init(|| LineTable::read(self.linked_part(), |cause| units.damaged(cause)))
    }

    /// One more than the highest index of a file.
    pub fn file_limit(&self) -> usize {
        self.linked_part().file_limit()
    }

    pub fn file(&self, index: u64) -> Option<Arc<str>> {
        let files = self.files.get_or_init(|| vec![OnceLock::new(); self.file_limit()]);
        files.get(index as usize)?.get_or_init(|| self.linked_part().file_path(index)).clone()
    }

    /// The file that the unit was compiled from.
    pub fn path(&self) -> Option<Arc<str>> {
        Some(self.linked_part().full_path(None, text(self.part.raw.name.as_ref()?)))
    }
}

struct Slot {
    sections: Arc<Sections>,
    header: gimli::UnitHeader<Bytes>,
    unit: OnceLock<Option<Box<Unit>>>,
    names: OnceLock<NameIndex>,
}

/// Address ranges with the index of their unit, sorted.
type AddressMap = Vec<(Range<FileAddress>, u32)>;

pub(crate) struct Units {
    path: PathBuf,
    /// The units of `.debug_info`, then of `.debug_types`, then of a dwz supplement.
    slots: Vec<Slot>,
    own: Range<usize>,
    supplement: Range<usize>,
    signatures: FxHashMap<DebugTypeSignature, DieId>,
    listed: OnceLock<AddressMap>,
    unlisted: OnceLock<AddressMap>,
    split: SplitFiles,
    /// `.debug_loc` and `.debug_loclists`, which hold the lists of views as well.
    location_sections: [Bytes; 2],
    damage: OnceLock<Error>,
}

impl Units {
    /// Reads the unit headers of `file`, which describes `object`.
    pub fn read(object: &Arc<Elf>, file: &Arc<Elf>) -> Result<Units, Error> {
        let mut sections = load_sections(file, |id| Some(id.name()))?;
        if let Some(name) = file.supplement_name() {
            let missing = || Error::MissingPart { path: file.path().into(), part: name.into() };
            let supplement = file.supplement().ok_or_else(missing)?;
            sections.set_sup(load_sections(&supplement, |id| Some(id.name()))?);
        }
        let sections = Arc::new(sections);
        let mut units = Units {
            path: file.path().into(),
            slots: Vec::new(),
            own: 0..0,
            supplement: 0..0,
            signatures: FxHashMap::default(),
            listed: OnceLock::new(),
            unlisted: OnceLock::new(),
            split: SplitFiles::new(object),
            location_sections: [
                section(file, Some(".debug_loc"))?,
                section(file, Some(".debug_loclists"))?,
            ],
            damage: OnceLock::new(),
        };
        units.own = units.add(&sections, sections.units());
        units.add(&sections, sections.type_units());
        if let Some(supplement) = &sections.sup {
            units.supplement = units.add(supplement, supplement.units());
        }
        match units.damage.take() {
            Some(error) if units.own.is_empty() => return Err(error),
            Some(error) => units.report(error),
            None => {}
        }
        Ok(units)
    }

    fn add(
        &mut self,
        sections: &Arc<Sections>,
        headers: impl Iterator<Item = gimli::Result<gimli::UnitHeader<Bytes>>>,
    ) -> Range<usize> {
        let start = self.slots.len();
        for header in headers {
            let Some(header) = self.check(header) else { break };
            if let UnitType::Type { type_signature, type_offset } = header.type_() {
                let id = DieId::new(self.slots.len() as u32, type_offset);
                self.signatures.insert(type_signature, id);
            }
            let sections = Arc::clone(sections);
            self.slots.push(Slot {
                sections,
                header,
                unit: OnceLock::new(),
                names: OnceLock::new(),
            });
        }
        start..self.slots.len()
    }

    /// The pairs of views that go with the entries of a location list, from their offset on.
    pub fn view_list(&self, unit: &Unit, offset: usize) -> Option<Bytes> {
        let section = &self.location_sections[usize::from(unit.part.raw.header.version() >= 5)];
        (unit.skeleton.is_none() && offset <= section.len()).then(|| section.range_from(offset..))
    }

    /// The size of all the units, in bytes.
    pub fn size(&self) -> usize {
        self.slots.iter().map(|slot| slot.header.length_including_self()).sum()
    }

    pub fn largest(&self) -> Option<&Unit> {
        let size = |index: &usize| self.slots[*index].header.length_including_self();
        self.get(self.own.clone().max_by_key(size)? as u32)
    }

    pub fn damage(&self) -> Option<&Error> {
        self.damage.get()
    }

    fn report(&self, error: Error) {
        self.damage.get_or_init(|| error);
    }

    fn damaged(&self, cause: gimli::Error) {
        self.report(Error::Damaged { path: self.path.clone(), cause });
    }

    /// Notes a failure as damage.
    pub fn check<T>(&self, result: gimli::Result<T>) -> Option<T> {
        result.map_err(|cause| self.damaged(cause)).ok()
    }

    pub fn get(&self, index: u32) -> Option<&Unit> {
        let slot = self.slots.get(index as usize)?;
        slot.unit.get_or_init(|| self.parse(index).map(Box::new)).as_deref()
    }

    /// Looks at a unit without keeping it, so that reading them all takes little memory.
    pub fn visit<T>(&self, index: u32, look: impl FnOnce(&Unit) -> T) -> Option<T> {
        match self.slots.get(index as usize)?.unit.get() {
            Some(kept) => kept.as_deref().map(look),
            None => self.parse(index).as_ref().map(look),
        }
    }

    pub fn all(&self) -> impl IndexedParallelIterator<Item = u32> {
        (0..self.slots.len() as u32).into_par_iter()
    }

    /// The units that can have code.
    pub fn with_code(&self) -> impl IndexedParallelIterator<Item = u32> {
        (0..self.own.end as u32).into_par_iter()
    }

    /// Where a unit's index of names is kept, even if the unit itself is not.
    pub fn name_index(&self, index: u32) -> &OnceLock<NameIndex> {
        &self.slots[index as usize].names
    }

    fn parse_part(&self, index: u32) -> Option<Part> {
        let slot = &self.slots[index as usize];
        let raw = self.check(slot.sections.unit(slot.header.clone()))?;
        Some(Part { sections: Arc::clone(&slot.sections), raw })
    }

    fn parse(&self, index: u32) -> Option<Unit> {
        let linked = self.parse_part(index)?;
        let split = self.split.find(&linked).map_err(|error| self.report(error)).ok().flatten();
        let (part, skeleton) = match split {
            Some(part) => (part, Some(linked)),
            None => (linked, None),
        };
        let mut entries = part.raw.entries();
        let root = self.check(entries.next_dfs())??;
        let producer = root.attr_value(gimli::DW_AT_producer);
        let producer = producer.and_then(|value| self.check(part.reader().attr_string(value)));
        let producer = producer.as_ref().map(text).unwrap_or_default();
        let language = match root.attr_value(gimli::DW_AT_language) {
            Some(AttributeValue::Language(code)) => Language::from_code(code),
            _ => Language::Other,
        };
        Some(Unit {
            index,
            part,
            skeleton,
            language,
            compiler: Compiler::from_producer(&producer),
            compiler_version: producer::major_version(&producer),
            optimised: producer::optimises(&producer),
            is_from_gcc_lto: producer.starts_with("GNU GIMPLE"),
            has_views: producer::has_views(&producer),
            outline: OnceLock::new(),
            files: OnceLock::new(),
            lines: OnceLock::new(),
        })
    }

    /// The entry that a reference in `from` refers to.
    pub fn resolve(&self, from: &Unit, reference: &AttributeValue<Bytes>) -> Option<DieId> {
        let in_supplement = self.supplement.contains(&(from.index as usize));
        match *reference {
            AttributeValue::UnitRef(offset) => Some(DieId::new(from.index, offset)),
            AttributeValue::DebugInfoRef(offset) if from.skeleton.is_some() => {
                Some(DieId::new(from.index, offset.to_unit_offset(&from.part.raw.header)?))
            }
            AttributeValue::DebugInfoRef(offset) if !in_supplement => self.at(&self.own, offset),
            AttributeValue::DebugInfoRef(offset) | AttributeValue::DebugInfoRefSup(offset) => {
                self.at(&self.supplement, offset)
            }
            AttributeValue::DebugTypesRef(signature) => self.signatures.get(&signature).copied(),
            _ => None,
        }
    }

    fn at(&self, among: &Range<usize>, offset: DebugInfoOffset) -> Option<DieId> {
        let slots = &self.slots[among.clone()];
        let index = slots.partition_point(|s| s.header.offset().0 <= offset.0).checked_sub(1)?;
        let within = UnitOffset(offset.0 - slots[index].header.offset().0);
        Some(DieId::new((among.start + index) as u32, within))
    }

    /// The unit that describes the code at an address.
    pub fn containing(&self, address: FileAddress) -> Option<&Unit> {
        let listed = self.listed.get_or_init(|| sorted(self.listed_ranges()));
        let unlisted = || self.unlisted.get_or_init(|| sorted(self.unlisted_ranges(listed)));
        self.get(*find_range(listed, address).or_else(|| find_range(unlisted(), address))?)
    }

    fn listed_ranges(&self) -> AddressMap {
        let Some(first) = self.slots.first() else { return Vec::new() };
        let mut map = Vec::new();
        for header in first.sections.debug_aranges.headers().map_while(|h| self.check(h)) {
            let Some(id) = self.at(&self.own, header.debug_info_offset()) else { continue };
            let ranges = header.entries().map_while(|entry| self.check(entry));
            map.extend(ranges.filter_map(|entry| Some((live(entry.range())?, id.unit))));
        }
        map
    }

    /// Clang and Go write no `.debug_aranges`, so their units have to be asked.
    fn unlisted_ranges(&self, listed: &AddressMap) -> AddressMap {
        let listed: FxHashSet<u32> = listed.iter().map(|(_, index)| *index).collect();
        let ranges_of = |index: u32| {
            let part = self.parse_part(index)?;
            let mut ranges = self.check(part.reader().unit_ranges())?;
            let ranges = std::iter::from_fn(|| self.check(ranges.next())?).filter_map(live);
            Some(ranges.map(|range| (range, index)).collect::<Vec<_>>())
        };
        let others = (0..self.own.end as u32).filter(|index| !listed.contains(index));
        others.filter_map(ranges_of).flatten().collect()
    }
}
