//! Indexes of one unit, and the lookups by name that they serve.

use callscope_names::NameIndex;
use gimli::UnitOffset;
use gimli::constants as c;
use rayon::prelude::*;

use crate::die::{Die, Lineage, Step};
use crate::outline::Outline;
use crate::producer::Language;
use crate::ranges::sorted;
use crate::units::{DieId, Unit, Units};

/// Names nest no deeper than this.
const MAX_NESTING: usize = 32;

pub(crate) fn is_aggregate(tag: gimli::DwTag) -> bool {
    matches!(tag, c::DW_TAG_structure_type | c::DW_TAG_class_type | c::DW_TAG_union_type)
}

fn encloses(step: &Step) -> bool {
    let tag = step.tag();
    step.abbreviation.has_children()
        && (is_aggregate(tag)
            || matches!(
                tag,
                c::DW_TAG_namespace | c::DW_TAG_subprogram | c::DW_TAG_enumeration_type
            ))
}

fn is_location_list(attribute: &gimli::AttributeSpecification) -> bool {
    attribute.name() == c::DW_AT_location
        && matches!(attribute.form(), c::DW_FORM_sec_offset | c::DW_FORM_loclistx)
}

impl Outline {
    fn build(root: &Die) -> Outline {
        let mut outline = Outline::default();
        let nests = root.unit.language != Language::C;
        let mut open: Vec<(usize, UnitOffset)> = Vec::new();
        for step in root.walk() {
            if open.last().is_some_and(|(depth, _)| *depth >= step.depth) {
                open.truncate(open.partition_point(|(depth, _)| *depth < step.depth));
                outline.enclosures.push((step.offset, open.last().map(|(_, offset)| *offset)));
            }
            if nests && encloses(&step) {
                open.push((step.depth, step.offset));
                outline.enclosures.push((UnitOffset(step.offset.0 + 1), Some(step.offset)));
            }
            outline.note(root, &step);
        }
        outline.functions = sorted(outline.functions);
        outline
    }

    fn note(&mut self, root: &Die, step: &Step) {
        if step.tag() == c::DW_TAG_subprogram && !step.has(c::DW_AT_declaration) {
            self.definitions.push(step.offset);
        }
        match step.tag() {
            c::DW_TAG_subprogram if step.has(c::DW_AT_low_pc) || step.has(c::DW_AT_ranges) => {
                let ranges = Die::read(root.units, root.unit, step.offset).map(|die| die.ranges());
                self.functions.extend(ranges.into_iter().flatten().map(|r| (r, step.offset)));
                self.has_types |= step.has(c::DW_AT_type) || step.has(c::DW_AT_prototyped);
            }
            c::DW_TAG_formal_parameter | c::DW_TAG_variable if !self.has_location_lists => {
                self.has_location_lists =
                    step.abbreviation.attributes().iter().any(is_location_list);
                self.has_types |= step.tag() == c::DW_TAG_formal_parameter;
            }
            c::DW_TAG_base_type | c::DW_TAG_formal_parameter => self.has_types = true,
            _ => {}
        }
    }
}

impl Unit {
    pub fn root<'a>(&'a self, units: &'a Units) -> Option<Die<'a>> {
        Die::read(units, self, self.part.raw.header.root_offset())
    }

    pub fn outline(&self, units: &Units) -> &Outline {
        self.outline
            .get_or_init(|| self.root(units).as_ref().map(Outline::build).unwrap_or_default())
    }
}

impl<'a> Lineage<'a> {
    /// The name with its namespaces and classes.
    pub fn qualified_name(&self) -> Option<String> {
        let mut name = self.text(c::DW_AT_name)?;
        for scope in std::iter::successors(self.enclosure(), Lineage::enclosure).take(MAX_NESTING) {
            let signed = || scope.own().follow(c::DW_AT_signature)?.text(c::DW_AT_name);
            let scope_name = scope.text(c::DW_AT_name).or_else(signed);
            let anonymous = match scope.own().tag() {
                c::DW_TAG_namespace => "(anonymous namespace)",
                _ => "{unnamed type}",
            };
            name = format!("{}::{name}", scope_name.as_deref().unwrap_or(anonymous));
        }
        Some(name)
    }

    /// The namespace, type or function that it is declared in.
    pub fn enclosure(&self) -> Option<Lineage<'a>> {
        let die = self.root();
        if matches!(die.unit.language, Language::C | Language::Go) {
            return None;
        }
        let offset = die.unit.outline(die.units).enclosure(die.id().offset())?;
        Some(Die::read(die.units, die.unit, offset)?.lineage())
    }
}

impl Unit {
    /// The offsets of the types and variables that it has outside its functions, by unqualified name.
    pub fn index_names(&self, units: &Units) -> NameIndex {
        let mut entries = Vec::new();
        let mut function_depth = None;
        for step in self.root(units).iter().flat_map(Die::walk) {
            function_depth = function_depth.filter(|depth| *depth < step.depth);
            let wanted = match step.tag() {
                _ if function_depth.is_some() => false,
                c::DW_TAG_subprogram => {
                    function_depth = Some(step.depth);
                    false
                }
                c::DW_TAG_variable | c::DW_TAG_typedef | c::DW_TAG_base_type => true,
                tag if is_aggregate(tag) || tag == c::DW_TAG_enumeration_type => {
                    !step.has(c::DW_AT_declaration)
                }
                _ => false,
            };
            if wanted
                && let Some(die) = Die::read(units, self, step.offset)
                && let Some(name) =
                    die.text(c::DW_AT_name).or_else(|| die.lineage().text(c::DW_AT_name))
            {
                entries.push((step.offset.0, name));
            }
        }
        entries.into_iter().collect()
    }
}

/// What follows the last `::` that is not inside template arguments.
pub(crate) fn unqualified(name: &str) -> &str {
    let mut depth = 0_usize;
    let mut start = 0;
    for (at, character) in name.char_indices() {
        match character {
            '<' | '(' | '[' => depth += 1,
            '>' | ')' | ']' => depth = depth.saturating_sub(1),
            ':' if depth == 0 && name[..at].ends_with(':') => start = at + 1,
            _ => {}
        }
    }
    &name[start..]
}

impl Units {
    fn names(&self, unit: u32) -> &NameIndex {
        let index = || self.visit(unit, |unit| unit.index_names(self)).unwrap_or_default();
        self.name_index(unit).get_or_init(index)
    }

    /// The entries of one unit that have this unqualified name.
    pub fn named_in(&self, unit: u32, name: &str) -> impl Iterator<Item = Lineage<'_>> {
        let ids = self.names(unit).candidates(name).map(move |at| DieId::new(unit, UnitOffset(at)));
        let entries = ids.filter_map(|id| Some(self.die(id)?.lineage()));
        entries.filter(move |entry| entry.text(c::DW_AT_name).as_deref() == Some(name))
    }

    /// The first entry of this qualified name that is accepted: in the unit `near` if it has one,
    /// and otherwise in any.
    pub fn find_named(
        &self,
        name: &str,
        near: Option<u32>,
        accept: impl Fn(&Lineage) -> bool + Sync,
    ) -> Option<DieId> {
        // Rust spells the arguments of `&[a::B]` or `(a::B, u8)` as part of an unqualified name.
        let spellings = [unqualified(name), name];
        let find = |unit: u32| {
            let mut entries = spellings.iter().flat_map(|simple| self.named_in(unit, simple));
            let found = entries.find(|e| accept(e) && e.qualified_name().as_deref() == Some(name));
            Some(found?.own().id())
        };
        near.and_then(find).or_else(|| self.all().by_exponential_blocks().find_map_first(find))
    }
}

#[cfg(test)]
mod tests {
    use super::unqualified;

    #[test]
    fn template_arguments_stay_with_the_last_component() {
        assert_eq!(unqualified("dentry"), "dentry");
        assert_eq!(unqualified("a::b::Map<c::D, e::F>"), "Map<c::D, e::F>");
        assert_eq!(unqualified("a::Outer<b::C>::Inner"), "Inner");
    }
}
