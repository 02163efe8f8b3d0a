//! The compiled copies of source functions: out of line, or inlined into another.

use std::ops::Range;
use std::sync::Arc;

use callscope_model::{FileAddress, TypeId};
use gimli::constants as c;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::die::{Die, Lineage};
use crate::dwarf::{Dwarf, Matcher};
use crate::function::Subprogram;
use crate::producer::{Compiler, Language};
use crate::subprogram::function_name;
use crate::units::{DieId, Unit};

/// Reading this many bytes of entries takes long enough to be noticed.
const LARGE_FILE: usize = 32 << 20;

/// One compiled copy of a source function.
#[derive(Clone, Debug)]
pub struct Body {
    /// Qualified, without parameter types.
    pub name: String,
    /// Where the source function is defined.
    pub file: Option<Arc<str>>,
    /// The line of its name.
    pub line: Option<u32>,
    /// The copy's first instruction.
    pub entry: FileAddress,
    /// It is part of another function.
    pub inlined: bool,
    /// Where the inlined call is written.
    pub call_file: Option<Arc<str>>,
    /// The line of that call.
    pub call_line: Option<u32>,
    /// The real function that holds the code.
    pub function: Arc<Subprogram>,
    /// All of its code.
    pub ranges: Vec<Range<FileAddress>>,
    /// Its entry in the debug info.
    pub die: DieId,
    /// The same for every copy of the source function that the unit has.
    pub origin: DieId,
    /// Which of the line table's rows for `entry` the copy starts at, if the compiler says.
    pub entry_view: Option<u32>,
}

impl Body {
    /// A function's own body.
    pub fn of(function: impl Into<Arc<Subprogram>>) -> Arc<Body> {
        let function = function.into();
        Arc::new(Body {
            name: function.name.clone(),
            file: function.file.clone(),
            line: function.line,
            entry: function.entry,
            inlined: false,
            call_file: None,
            call_line: None,
            ranges: function.ranges.clone(),
            die: function.die,
            origin: function.origin,
            entry_view: None,
            function,
        })
    }

    fn inlined(call: &Lineage, name: String, function: &Arc<Subprogram>) -> Option<Arc<Body>> {
        let own = call.own();
        let ranges = own.ranges();
        let first = ranges.iter().map(|range| range.start).min();
        let stated = match own.constant(c::DW_AT_entry_pc) {
            Some(offset) => first.map(|first| first + offset as u64),
            None => own.address(c::DW_AT_entry_pc),
        };
        Some(Arc::new(Body {
            name,
            file: call.declared_file(),
            line: call.declared_line(),
            entry: stated.or(first).filter(|entry| function.contains(*entry))?,
            inlined: true,
            call_file: own.file(c::DW_AT_call_file),
            call_line: own.line(c::DW_AT_call_line),
            function: Arc::clone(function),
            ranges,
            die: own.id(),
            origin: call.root().id(),
            entry_view: own.number(c::DW_AT_GNU_entry_view).map(|view| view as u32),
        }))
    }

    /// Whether an instruction is part of it.
    pub fn contains(&self, address: FileAddress) -> bool {
        self.ranges.iter().any(|range| range.contains(&address))
    }
}

impl Dwarf {
    /// Every inlined call of a function whose qualified name matches. This reads every unit.
    pub fn inlined_calls(&self, matches: &Matcher) -> Vec<Arc<Body>> {
        let in_unit = |index| self.units.visit(index, |unit| self.inlined_in(unit, matches));
        self.units.with_code().filter_map(in_unit).flatten_iter().collect()
    }

    /// As [`Dwarf::inlined_calls`], but only in the unit that has the code at `address`.
    pub fn inlined_near(&self, address: FileAddress, matches: &Matcher) -> Vec<Arc<Body>> {
        self.units
            .containing(address)
            .map(|unit| self.inlined_in(unit, matches))
            .unwrap_or_default()
    }

    /// The type that a copy's source function returns.
    pub fn result_of(&self, body: &Body) -> TypeId {
        let declared = self.units.die(body.die).map(|die| die.lineage().type_id());
        declared.unwrap_or(TypeId::VOID)
    }

    /// The inlined calls of a function, if they can be found without reading every unit of a large
    /// file: without link-time optimisation, what a `.c` file defines is inlined only there.
    ///
    /// For a small file this gives `None`, as [`Dwarf::inlined_calls`] is then quick and also finds
    /// a static function that has the same name.
    pub fn inlined_copies(&self, function: &Subprogram) -> Option<Vec<Arc<Body>>> {
        let unit = self.units.get(function.die.unit)?;
        let is_confined = function.external
            && (function.compiler, function.language) == (Compiler::Gcc, Language::C)
            && function.origin.unit == unit.index
            && function.file == unit.path();
        (is_confined && self.units.size() > LARGE_FILE)
            .then(|| self.inlined_in(unit, &|name| name == function.name))
    }

    fn inlined_in(&self, unit: &Unit, matches: &Matcher) -> Vec<Arc<Body>> {
        let read = |offset| Die::read(&self.units, unit, offset);
        let mut names = FxHashMap::default();
        let mut calls = Vec::new();
        // The functions around the walk, each with its depth, and converted if a call needed it.
        let mut hosts: Vec<(usize, _, Option<_>)> = Vec::new();
        for step in unit.root(&self.units).iter().flat_map(Die::walk) {
            while hosts.pop_if(|(depth, ..)| *depth >= step.depth).is_some() {}
            if step.tag() == c::DW_TAG_subprogram {
                hosts.push((step.depth, step.offset, None));
            } else if step.tag() == c::DW_TAG_inlined_subroutine
                && let Some(call) = read(step.offset)
                && let Some(name) = (names.entry(call.reference(c::DW_AT_abstract_origin)))
                    .or_insert_with(|| {
                        function_name(&call.clone().lineage()).filter(|n| matches(n))
                    })
                && let Some((_, offset, host)) = hosts.last_mut()
                && let Some(host) =
                    host.get_or_insert_with(|| self.subprogram(read(*offset)?).map(Arc::new))
            {
                let call = call.lineage();
                if !is_rejoined(&call) {
                    calls.extend(Body::inlined(&call, name.clone(), host));
                }
            }
        }
        calls
    }

    /// Whether the function's source has a label.
    pub fn has_labels(&self, function: &Subprogram) -> bool {
        let dies = [function.die, function.origin].into_iter().filter_map(|id| self.units.die(id));
        dies.flat_map(|die| die.walk()).any(|step| step.tag() == c::DW_TAG_label)
    }

    /// The lines of the labels that `goto` can name in a source function.
    pub fn label_lines(&self, body: &Body) -> impl Iterator<Item = u32> {
        let labels = |die: Die<'_>| {
            let steps = die.walk().filter(|step| step.tag() == c::DW_TAG_label);
            let dies = steps.filter_map(|step| Die::read(die.units, die.unit, step.offset));
            Vec::from_iter(dies.filter_map(|label| label.line(c::DW_AT_decl_line)))
        };
        self.units.die(body.origin).into_iter().flat_map(labels)
    }

    /// A function's own body, then each call inlined into it, outer ones before those within them.
    pub fn bodies(&self, function: &Arc<Subprogram>) -> Vec<Arc<Body>> {
        let mut bodies = vec![Body::of(Arc::clone(function))];
        let Some(die) = self.units.die(function.die) else { return bodies };
        let mut names = FxHashMap::default();
        let calls = die.walk().filter(|step| step.tag() == c::DW_TAG_inlined_subroutine);
        bodies.extend(calls.filter_map(|step| {
            let call = Die::read(die.units, die.unit, step.offset)?.lineage();
            let name = names.entry(call.root().id()).or_insert_with(|| function_name(&call));
            Body::inlined(&call, name.clone()?, function)
        }));
        bodies
    }
}

/// GCC may split a function in two and then inline the second half. It records that as a call at
/// the function's own name, though the source has no call there.
fn is_rejoined(call: &Lineage) -> bool {
    let own = call.own();
    let declared_column = call.iter().find_map(|die| die.number(c::DW_AT_decl_column));
    own.line(c::DW_AT_call_line) == call.declared_line()
        && declared_column.is_some_and(|column| own.number(c::DW_AT_call_column) == Some(column))
        && own.file(c::DW_AT_call_file) == call.declared_file()
}
