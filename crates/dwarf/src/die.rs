//! One debugging information entry, with its references followed.

use std::ops::Range;
use std::sync::Arc;

use callscope_elf::Bytes;
use callscope_model::{FileAddress, TypeId};
use gimli::{AttributeValue, DebuggingInformationEntry, DwAt, DwTag, EntriesRaw, UnitOffset};

use crate::part::text;
use crate::ranges::live;
use crate::units::{DieId, Unit, Units};

/// No real chain of abstract origins and specifications is this long; a cycle is.
const MAX_ORIGINS: usize = 8;
/// Entries can share one range list, so its length needs a bound of its own.
const MAX_RANGES: usize = 1 << 14;

/// Stands for a type whose reference leads nowhere. No unit has this index.
const BROKEN_TYPE: TypeId = TypeId(TypeId::VOID.0 - 1);

#[derive(Clone)]
pub(crate) struct Die<'a> {
    pub units: &'a Units,
    pub unit: &'a Unit,
    entry: DebuggingInformationEntry<Bytes>,
    /// Where its attributes end, and its children start if it has any.
    end: UnitOffset,
}

impl Units {
    pub fn die(&self, id: DieId) -> Option<Die<'_>> {
        Die::read(self, self.get(id.unit)?, id.offset())
    }
}

impl<'a> Die<'a> {
    /// `None` at the end of a list of children, and where there is damage.
    pub fn read(units: &'a Units, unit: &'a Unit, offset: UnitOffset) -> Option<Die<'a>> {
        let mut entries = units.check(unit.part.raw.entries_raw(Some(offset)))?;
        let mut entry = DebuggingInformationEntry::null();
        let is_entry = units.check(entries.read_entry(&mut entry))?;
        is_entry.then(|| Die { units, unit, entry, end: entries.next_offset() })
    }

    pub fn id(&self) -> DieId {
        DieId::new(self.unit.index, self.entry.offset())
    }

    pub fn tag(&self) -> DwTag {
        self.entry.tag()
    }

    pub fn has(&self, name: DwAt) -> bool {
        self.entry.has_attr(name)
    }

    pub fn value(&self, name: DwAt) -> Option<AttributeValue<Bytes>> {
        self.entry.attr_value(name)
    }

    /// An attribute as its form gives it, whatever its name.
    pub fn raw_value(&self, name: DwAt) -> Option<AttributeValue<Bytes>> {
        self.entry.attr_value_raw(name)
    }

    /// A constant. Only the signed form is extended by its sign.
    pub fn constant(&self, name: DwAt) -> Option<i128> {
        match self.raw_value(name)? {
            AttributeValue::Sdata(value) => Some(value.into()),
            AttributeValue::Data16(value) => Some(value as i128),
            other => other.udata_value().map(i128::from),
        }
    }

    pub fn number(&self, name: DwAt) -> Option<u64> {
        self.constant(name)?.try_into().ok()
    }

    pub fn flag(&self, name: DwAt) -> bool {
        match self.raw_value(name) {
            Some(AttributeValue::Flag(set)) => set,
            other => other.and_then(|value| value.udata_value()).is_some_and(|value| value != 0),
        }
    }

    pub fn text(&self, name: DwAt) -> Option<String> {
        self.units.check(self.unit.part.reader().attr_string(self.value(name)?)).as_ref().map(text)
    }

    pub fn address(&self, name: DwAt) -> Option<FileAddress> {
        self.units.check(self.unit.part.reader().attr_address(self.value(name)?))?.map(FileAddress)
    }

    pub fn file(&self, name: DwAt) -> Option<Arc<str>> {
        self.unit.file(self.number(name)?)
    }

    pub fn line(&self, name: DwAt) -> Option<u32> {
        self.number(name)?.try_into().ok().filter(|line| *line != 0)
    }

    pub fn reference(&self, name: DwAt) -> Option<DieId> {
        self.units.resolve(self.unit, &self.value(name)?)
    }

    pub fn follow(&self, name: DwAt) -> Option<Die<'a>> {
        self.at(self.reference(name)?)
    }

    /// Another entry. Its own unit is tried first, as that may be one that is not kept.
    pub fn at(&self, id: DieId) -> Option<Die<'a>> {
        let unit = if id.unit == self.unit.index { self.unit } else { self.units.get(id.unit)? };
        Die::read(self.units, unit, id.offset())
    }

    pub fn type_id(&self) -> TypeId {
        match self.reference(gimli::DW_AT_type) {
            Some(id) => id.into(),
            None if self.has(gimli::DW_AT_type) => BROKEN_TYPE,
            None => TypeId::VOID,
        }
    }

    /// In the order given, which starts with the part that is entered.
    pub fn ranges(&self) -> Vec<Range<FileAddress>> {
        let Some(mut ranges) = self.units.check(self.unit.part.reader().die_ranges(&self.entry))
        else {
            return Vec::new();
        };
        let all = std::iter::from_fn(|| self.units.check(ranges.next())?);
        all.take(MAX_RANGES).filter_map(live).collect()
    }

    /// This entry, then the abstract origins and declarations that it inherits attributes from.
    pub fn lineage(self) -> Lineage<'a> {
        let mut dies = vec![self];
        while dies.len() < MAX_ORIGINS
            && let Some(last) = dies.last()
        {
            let origin = last.follow(gimli::DW_AT_abstract_origin);
            let Some(next) = origin.or_else(|| last.follow(gimli::DW_AT_specification)) else {
                break;
            };
            dies.push(next);
        }
        Lineage(dies)
    }

    pub fn children(&self) -> impl Iterator<Item = Die<'a>> + use<'a> {
        let first = self.entry.has_children().then(|| Die::read(self.units, self.unit, self.end));
        std::iter::successors(first.flatten(), Die::next_sibling)
    }

    fn next_sibling(&self) -> Option<Die<'a>> {
        let offset = match self.value(gimli::DW_AT_sibling) {
            _ if !self.entry.has_children() => self.end,
            Some(AttributeValue::UnitRef(sibling)) if sibling > self.end => sibling,
            _ => {
                let mut walk = Walk::new(self.units, self.unit, self.entry.offset())?;
                walk.by_ref().for_each(drop);
                walk.entries.next_offset()
            }
        };
        // Some compilers leave out the terminators at the very end of a unit.
        offset.is_in_bounds(&self.unit.part.raw.header).then_some(())?;
        Die::read(self.units, self.unit, offset)
    }

    /// This entry and everything below it, in order.
    pub fn walk(&self) -> impl Iterator<Item = Step<'a>> + use<'a> {
        Walk::new(self.units, self.unit, self.entry.offset()).into_iter().flatten()
    }
}

/// An entry and those that it inherits from. It is never empty.
pub(crate) struct Lineage<'a>(Vec<Die<'a>>);

impl<'a> Lineage<'a> {
    pub fn own(&self) -> &Die<'a> {
        &self.0[0]
    }

    /// The entry that stands where the source declares the thing.
    pub fn root(&self) -> &Die<'a> {
        &self.0[self.0.len() - 1]
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Die<'a>> {
        self.0.iter()
    }

    /// The nearest entry that has this attribute.
    pub fn holder(&self, name: DwAt) -> Option<&Die<'a>> {
        self.iter().find(|die| die.has(name))
    }

    pub fn flag(&self, name: DwAt) -> bool {
        self.iter().any(|die| die.flag(name))
    }

    pub fn text(&self, name: DwAt) -> Option<String> {
        self.holder(name)?.text(name)
    }

    pub fn type_id(&self) -> TypeId {
        self.holder(gimli::DW_AT_type).map_or(TypeId::VOID, Die::type_id)
    }

    pub fn declared_file(&self) -> Option<Arc<str>> {
        self.holder(gimli::DW_AT_decl_file)?.file(gimli::DW_AT_decl_file)
    }

    pub fn declared_line(&self) -> Option<u32> {
        self.holder(gimli::DW_AT_decl_line)?.line(gimli::DW_AT_decl_line)
    }

    pub fn linkage_name(&self) -> Option<String> {
        self.text(gimli::DW_AT_linkage_name).or_else(|| self.text(gimli::DW_AT_MIPS_linkage_name))
    }
}

/// An entry that a walk has passed without decoding its attributes.
pub(crate) struct Step<'a> {
    pub offset: UnitOffset,
    /// Zero for the entry that the walk started at.
    pub depth: usize,
    pub abbreviation: &'a gimli::Abbreviation,
}

impl Step<'_> {
    pub fn tag(&self) -> DwTag {
        self.abbreviation.tag()
    }

    pub fn has(&self, name: DwAt) -> bool {
        self.abbreviation.attributes().iter().any(|attribute| attribute.name() == name)
    }
}

struct Walk<'a> {
    units: &'a Units,
    entries: EntriesRaw<'a, Bytes>,
    finished: bool,
}

impl<'a> Walk<'a> {
    fn new(units: &'a Units, unit: &'a Unit, start: UnitOffset) -> Option<Walk<'a>> {
        let entries = units.check(unit.part.raw.entries_raw(Some(start)))?;
        Some(Walk { units, entries, finished: false })
    }

    fn step(&mut self) -> gimli::Result<Option<Step<'a>>> {
        while !self.finished && !self.entries.is_empty() {
            let offset = self.entries.next_offset();
            let depth = self.entries.next_depth() as usize;
            let abbreviation = self.entries.read_abbreviation()?;
            self.finished = self.entries.next_depth() <= 0;
            if let Some(abbreviation) = abbreviation {
                self.entries.skip_attributes(abbreviation.attributes())?;
                return Ok(Some(Step { offset, depth, abbreviation }));
            }
        }
        Ok(None)
    }
}

impl<'a> Iterator for Walk<'a> {
    type Item = Step<'a>;

    fn next(&mut self) -> Option<Step<'a>> {
        let step = self.step();
        self.finished |= step.is_err();
        self.units.check(step)?
    }
}
