//! Compiled functions and their signatures.

use std::collections::BTreeSet;
use std::ops::Range;

use callscope_elf::SymbolKind;
use callscope_model::{FileAddress, TypeId};
use callscope_names::{is_mangled, source_name, split_suffix};
use gimli::constants as c;
use rayon::prelude::*;

use crate::die::{Die, Lineage};
use crate::dwarf::{Dwarf, Matcher};
use crate::function::{Subprogram, Variable};
use crate::producer::{Compiler, Language};
use crate::units::Unit;

/// What compilers add to the name of a copy whose parameters are not those of the source.
const CLONE_SUFFIXES: [&str; 6] =
    ["isra", "constprop", "part", "specialized", "argprom", "argelim"];
/// What they add, besides numbers, to the name of a function that is called as it is described.
#[rustfmt::skip]
const HARMLESS_SUFFIXES: [&str; 11] = [
    "llvm", "lto_priv", "__uniq", "localalias", "cold", "warm", "__part", "cfi", "Frame", "actor", "destroy",
];
/// What clang adds for the parts of a coroutine. They are called with its frame and return nothing,
/// but are described as the coroutine is. GCC describes its `Frame.actor` and `Frame.destroy` rightly.
const COROUTINE_SUFFIXES: [&str; 3] = ["resume", "destroy", "cleanup"];

/// What a piece of code is to the function that its debug info describes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Whole,
    Clone,
    CoroutinePart,
}

impl Dwarf {
    /// The function whose code includes this address.
    pub fn function_at(&self, address: FileAddress) -> Option<Subprogram> {
        self.subprogram(self.function_die(address)?)
    }

    pub(crate) fn function_die(&self, address: FileAddress) -> Option<Die<'_>> {
        let unit = self.units.containing(address)?;
        Die::read(&self.units, unit, unit.outline(&self.units).function_at(address)?)
    }

    /// The functions of the units that were compiled from a file whose path matches. Of the other
    /// units, only the names are read.
    pub fn functions_from(&self, matches: &Matcher) -> Vec<Subprogram> {
        let in_unit = |unit: &Unit| {
            if !unit.path().is_some_and(|path| matches(&path)) {
                return Vec::new();
            }
            let offsets: BTreeSet<_> = unit.outline(&self.units).functions().collect();
            let functions = offsets.into_iter().filter_map(|at| Die::read(&self.units, unit, at));
            functions.filter_map(|die| self.subprogram(die)).collect::<Vec<_>>()
        };
        self.units
            .with_code()
            .filter_map(|index| self.units.visit(index, in_unit))
            .flatten_iter()
            .collect()
    }

    pub(crate) fn subprogram(&self, die: Die) -> Option<Subprogram> {
        let mut ranges = die.ranges();
        // With a section for each basic block, the part that is entered need not be listed first.
        let is_entered = |range: &Range<FileAddress>| {
            self.elf.function_at(range.start).is_none_or(|code| code.cold_of.is_none())
        };
        if die.unit.compiler.is_llvm()
            && ranges.len() > 1
            && let Some(entered) = ranges.iter().position(is_entered)
        {
            ranges.swap(0, entered);
        }
        let entry = ranges.first()?.start;
        let function = die.lineage();
        let own = function.own();
        let unit = own.unit;
        // With link-time optimisation, only the unit of the source knows the language.
        let language = match function.root().unit.language {
            Language::Other => unit.language,
            language => language,
        };
        let (parameters, variadic) = signature(&function, language);
        let (results, mut parameters): (Vec<_>, Vec<_>) = parameters
            .into_iter()
            .partition(|p| language == Language::Go && p.flag(c::DW_AT_variable_parameter));
        let has_types = |die: &Die| die.unit.outline(die.units).has_types;
        let convention = function.iter().find_map(|die| die.number(c::DW_AT_calling_convention));
        // Go's names are full of dots.
        let role = if language == Language::Go { Role::Whole } else { self.role_at(entry) };
        let mut result = function.type_id();
        if role == Role::CoroutinePart {
            parameters.clear();
            result = TypeId::VOID;
        }
        // Go 1.19 does not say where a function is declared, but its entry is on that line.
        let first_row = || {
            if language != Language::Go {
                return None;
            }
            unit.lines(&self.units).row_at(entry).map(|row| row.line)
        };
        Some(Subprogram {
            name: function_name(&function)?,
            language,
            compiler: unit.compiler,
            compiler_version: unit.compiler_version,
            file: function.declared_file(),
            line: function.declared_line().or_else(first_row),
            entry,
            ranges,
            parameters: parameters_of(&parameters),
            results: results.iter().map(Variable::new).collect(),
            result,
            variadic,
            external: function.flag(c::DW_AT_external),
            prototyped: language != Language::C || function.flag(c::DW_AT_prototyped),
            typed: language != Language::Assembly && function.iter().any(has_types),
            is_clone_or_rewritten: role != Role::Whole
                || convention.is_some_and(|code| code != u64::from(c::DW_CC_normal.0)),
            optimised: is_optimised(own),
            has_views: unit.has_views,
            is_from_gcc_lto: unit.is_from_gcc_lto,
            die: own.id(),
            origin: function.root().id(),
        })
    }

    /// What the symbol at `entry` says of the code there. A suffix that is not known may mean any
    /// change to the parameters.
    fn role_at(&self, entry: FileAddress) -> Role {
        let Some(symbol) = self.elf.symbols_at(entry).first() else { return Role::Whole };
        let (name, suffix) = split_suffix(&symbol.name);
        let words = || suffix.split('.').filter(|it| !it.bytes().all(|c| c.is_ascii_hexdigit()));
        // The versions that `target_clones` makes are named after their processors.
        let is_version = || {
            let resolver = format!("{name}.resolver");
            self.elf.symbols_named(name).any(|symbol| symbol.kind == SymbolKind::Ifunc)
                || self.elf.symbols_named(&resolver).next().is_some()
        };
        if words().any(|word| COROUTINE_SUFFIXES.contains(&word)) && !suffix.starts_with("Frame.") {
            Role::CoroutinePart
        } else if words().any(|word| CLONE_SUFFIXES.contains(&word)) {
            Role::Clone
        } else if words().all(|word| HARMLESS_SUFFIXES.contains(&word)) || is_version() {
            Role::Whole
        } else {
            Role::Clone
        }
    }
}

/// Variables for parameters, each with a name of its own. Clang gives all the members of a pack
/// the pack's name, so the later ones are numbered. One with no name goes by its position.
pub(crate) fn parameters_of(entries: &[Lineage]) -> Vec<Variable> {
    let declared: Vec<Variable> = entries.iter().map(Variable::new).collect();
    let mut parameters = declared.clone();
    for (index, parameter) in parameters.iter_mut().enumerate() {
        let earlier = declared[..index].iter().filter(|other| other.name == parameter.name).count();
        if parameter.name.is_empty() {
            parameter.name = format!("arg{}", index + 1).into();
        } else if earlier > 0 && entries[index].own().unit.language != Language::Go {
            parameter.name = format!("{}_{earlier}", parameter.name).into();
        }
    }
    parameters
}

fn is_optimised(function: &Die) -> bool {
    let unit = function.unit;
    match unit.optimised {
        Some(optimised) => optimised,
        // Clang describes call sites only when it optimises.
        None if unit.compiler == Compiler::Clang && unit.part.raw.header.version() >= 4 => {
            function.flag(c::DW_AT_call_all_calls) || function.flag(c::DW_AT_GNU_all_call_sites)
        }
        None => unit.outline(function.units).has_location_lists,
    }
}

/// The name that the function's symbol has, or would have if it were not inlined.
pub(crate) fn function_name(function: &Lineage) -> Option<String> {
    let mangled = function.linkage_name().filter(|name| is_mangled(name));
    match mangled.map(|name| source_name(&name)) {
        // The demangler lags behind the compilers.
        Some(name) if is_mangled(&name) => function.qualified_name().or(Some(name)),
        Some(name) => Some(name),
        None => function.qualified_name(),
    }
}

/// The parameters of a function or an inlined call, and whether more may follow them.
pub(crate) fn signature<'a>(
    function: &Lineage<'a>,
    language: Language,
) -> (Vec<Lineage<'a>>, bool) {
    let (mut own, variadic) = listed_parameters(function.own());
    // A copy may leave parameters out, and list the rest in any order.
    let abstract_origin = function.iter().find(|die| !die.has(c::DW_AT_abstract_origin));
    let Some(origin) = abstract_origin.filter(|origin| origin.id() != function.own().id()) else {
        return (own, variadic);
    };
    // Go's abstract functions are the ones that leave some out.
    if language == Language::Go {
        return (own, variadic);
    }
    let (declared, variadic) = listed_parameters(origin);
    let in_order = declared.into_iter().filter_map(|declared| {
        match own.iter().position(|copy| copy.root().id() == declared.root().id()) {
            Some(index) => Some(own.remove(index)),
            // These belong to only some of the variants of a constructor or a destructor.
            None => match declared.text(c::DW_AT_name).as_deref() {
                Some("__in_chrg" | "__vtt_parm") => None,
                _ => Some(declared),
            },
        }
    });
    let in_order: Vec<_> = in_order.collect();
    // Parameters that no origin accounts for mean that the copy has the whole list itself.
    let is_independent = own.len() >= in_order.len();
    (if is_independent && !own.is_empty() { own } else { in_order }, variadic)
}

fn listed_parameters<'a>(function: &Die<'a>) -> (Vec<Lineage<'a>>, bool) {
    let mut parameters = Vec::new();
    let mut variadic = false;
    for child in function.children() {
        match child.tag() {
            c::DW_TAG_formal_parameter => parameters.push(child.lineage()),
            c::DW_TAG_GNU_formal_parameter_pack => {
                parameters.extend(child.children().map(Die::lineage));
            }
            c::DW_TAG_unspecified_parameters => variadic = true,
            _ => {}
        }
    }
    (parameters, variadic)
}
