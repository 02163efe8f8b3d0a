//! The calls and the instructions of an object that a spec selects.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use callscope_code::Code;
use callscope_dwarf::Body;
use callscope_model::{FileAddress, Reason, Refusal};

use super::object::{Object, names_object};
use super::selector::{Callee, Selector};
use crate::Position;
use crate::source::{FunctionCode, Spot, loop_warning};

#[derive(Default)]
pub(super) struct Places {
    pub calls: Vec<Callee>,
    pub spots: Vec<Spot>,
    /// What the spec asks for, but these places lack.
    pub warnings: Vec<Refusal>,
}

impl Places {
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty() && self.spots.is_empty()
    }
}

/// Finds places in one object for several specs.
pub(super) struct Finder<'a> {
    object: &'a Object,
    selectors: Vec<&'a Selector>,
    /// The inlined calls that any spec can need. Finding them reads all of the debug info.
    inlined: OnceCell<Vec<Arc<Body>>>,
}

impl<'a> Finder<'a> {
    pub fn new(object: &'a Object, selectors: impl Iterator<Item = &'a Selector>) -> Finder<'a> {
        let selectors = selectors.filter(|it| it.looks_at(object) && wants_inlined(it)).collect();
        Finder { object, selectors, inlined: OnceCell::new() }
    }

    /// No places and no error means that nothing in this object has the name.
    pub fn places(&self, selector: &Selector, is_trigger: bool) -> Result<Places, Refusal> {
        let places = self.matching(selector, is_trigger)?;
        if is_trigger && !places.spots.is_empty() {
            return Err(super::not_a_function(&selector.spec, "a trigger"));
        }
        Ok(places)
    }

    fn matching(&self, selector: &Selector, is_trigger: bool) -> Result<Places, Refusal> {
        let object = self.object;
        let spec = &selector.spec;
        let Some(function) = &spec.function else {
            if let Position::Address(address) = spec.position {
                return self.at_address(selector, FileAddress(address));
            }
            let lines = object.lines().ok_or_else(|| object.no_debug_info(spec.subject()))?;
            return Ok(with_loop_warnings(object, Spot::of_lines(lines, spec, Vec::new())?));
        };
        let mut calls = selector.callees(object);
        if spec.source.is_some() && !calls.is_empty() && object.dwarf().is_none() {
            return Err(object.no_debug_info(spec.subject()));
        }
        calls.retain(|callee| selector.is_in_source(object, callee.entry));
        match spec.position {
            Position::Call | Position::Return => self.calls(selector, calls, is_trigger),
            // This is how a function with no symbol is shown.
            Position::Offset(address)
                if calls.is_empty() && !spec.is_glob() && names_object(function, &object.elf) =>
            {
                self.at_address(selector, FileAddress(address))
            }
            Position::Offset(offset) => self.offsets(selector, calls, offset),
            _ => self.lines(selector, &calls),
        }
    }

    /// The inlined calls that the spec selects, besides its real `calls`.
    fn inlined(&self, selector: &Selector, calls: &[Callee]) -> Vec<Arc<Body>> {
        let Some(dwarf) = self.object.dwarf() else { return Vec::new() };
        if let [only] = calls
            && selector.is_named()
            && let Some(function) = self.object.subprogram(only.entry)
            && let Some(mut bodies) = dwarf.inlined_copies(&function)
        {
            bodies.retain(|body| selector.matches_body(body));
            return bodies;
        }
        let selectors = &self.selectors;
        let is_named = |name: &str| selectors.iter().any(|it| it.matches_name(name));
        let mut bodies = if wants_inlined(selector) {
            self.inlined.get_or_init(|| dwarf.inlined_calls(&is_named)).clone()
        } else {
            dwarf.inlined_calls(&|name| selector.matches_name(name))
        };
        bodies.retain(|body| selector.matches_body(body));
        bodies
    }

    fn calls(
        &self,
        selector: &Selector,
        mut calls: Vec<Callee>,
        is_trigger: bool,
    ) -> Result<Places, Refusal> {
        // A glob takes only real calls, so that a tree stays a call tree, unless there are none.
        let seeks_inlined = selector.looks_closely_at(self.object)
            && (selector.is_named() || calls.is_empty() && self.object.is_program);
        let inlined = if seeks_inlined { self.inlined(selector, &calls) } else { Vec::new() };
        if !is_trigger && selector.spec.position == Position::Call {
            let mut spots = Vec::new();
            if !inlined.is_empty()
                && let Some(lines) = self.object.lines()
            {
                spots = Spot::of_inlined_calls(lines, &inlined);
                // Every call is now seen at its head, so a later part would count it twice.
                calls.retain(|callee| callee.head().is_none());
            }
            return Ok(Places { calls, spots, warnings: Vec::new() });
        }
        let consequence = if is_trigger { "cannot be a trigger" } else { "has no return to probe" };
        self.without_inlined(selector, Places { calls, ..Places::default() }, &inlined, consequence)
    }

    /// Accounts for `inlined` calls, which this kind of probe cannot see.
    fn without_inlined(
        &self,
        selector: &Selector,
        mut places: Places,
        inlined: &[Arc<Body>],
        consequence: &str,
    ) -> Result<Places, Refusal> {
        let Some(first) = inlined.first() else { return Ok(places) };
        let name = &first.name;
        let host = &first.function.name;
        let sites = match inlined.len() {
            1 => format!("into {host}"),
            count => format!("at {count} places, such as into {host}"),
        };
        let remedy =
            format!("probe `{name}` alone for its inlined calls, or build with -fno-inline");
        let refuse = |reason, how| {
            let message =
                format!("{name} is {how} inlined, {sites}, and an inlined call {consequence}");
            self.object.refuse(selector.spec.subject(), reason, message, remedy)
        };
        if places.calls.is_empty() {
            return Err(refuse(Reason::Inlined, "only"));
        }
        places.warnings.push(refuse(Reason::CallsMayBeMissed, "also"));
        Ok(places)
    }

    fn lines(&self, selector: &Selector, calls: &[Callee]) -> Result<Places, Refusal> {
        let object = self.object;
        if calls.is_empty() && !selector.looks_closely_at(object) {
            return Ok(Places::default());
        }
        let mut bodies = self.inlined(selector, calls);
        bodies.extend(
            calls.iter().filter_map(|callee| object.subprogram(callee.entry).map(Body::of)),
        );
        match (object.lines(), calls.first()) {
            (Some(lines), _) if !bodies.is_empty() => {
                Ok(with_loop_warnings(object, Spot::of_lines(lines, &selector.spec, bodies)?))
            }
            (_, Some(callee)) => Err(object.no_debug_info(&callee.name)),
            (_, None) => Ok(Places::default()),
        }
    }

    fn offsets(
        &self,
        selector: &Selector,
        mut calls: Vec<Callee>,
        offset: u64,
    ) -> Result<Places, Refusal> {
        if calls.is_empty() && selector.looks_closely_at(self.object) {
            let inlined = self.inlined(selector, &[]);
            return self.without_inlined(selector, Places::default(), &inlined, "has no offsets");
        }
        // An offset comes from the disassembly of one symbol, and means nothing in its clones.
        let is_exact = |callee: &Callee| callee.symbol_name() == selector.spec.subject();
        if calls.iter().any(is_exact) {
            calls.retain(is_exact);
        }
        let mut places = Places::default();
        for callee in calls {
            match self.instruction(&callee.name, callee.entry, offset) {
                Ok(spot) => places.spots.push(spot),
                Err(refusal) => places.warnings.push(refusal),
            }
        }
        if places.spots.is_empty() && !places.warnings.is_empty() {
            return Err(places.warnings.swap_remove(0));
        }
        Ok(places)
    }

    /// A call if a function starts there, and else the instruction.
    fn at_address(&self, selector: &Selector, address: FileAddress) -> Result<Places, Refusal> {
        let object = self.object;
        if selector.spec.object.is_none() && selector.spec.function.is_none() && !object.is_program
        {
            return Ok(Places::default());
        }
        let (Some(code), Some(entry)) = (object.elf.function_at(address), object.entry_of(address))
        else {
            let message =
                format!("no function of {} holds the address {address:#x}", object.name());
            let remedy = "give the address in the file, as objdump shows it";
            return Err(object.refuse(selector.spec.subject(), Reason::NotFound, message, remedy));
        };
        if entry == address {
            return Ok(Places { calls: vec![Callee::at(object, entry)], ..Places::default() });
        }
        let start = code.range.start;
        let spot = self.instruction(&object.function_name(start), start, address - start)?;
        Ok(Places { spots: vec![spot], ..Places::default() })
    }

    fn instruction(&self, name: &str, start: FileAddress, offset: u64) -> Result<Spot, Refusal> {
        let Code { elf, processor } = self.object.code();
        let size = elf.function_at(start).map_or(0, |code| code.range.end - start);
        let bytes = elf.bytes_at(start, size).unwrap_or_default();
        FunctionCode { name, object: self.object.name(), bytes, processor }
            .instruction_at(offset)?;
        Ok(Spot::at(self.object.lines(), start + offset))
    }
}

fn wants_inlined(selector: &Selector) -> bool {
    selector.is_named() || !selector.spec.is_call()
}

/// The places of lines, with one warning for each line that is in a merged loop.
fn with_loop_warnings(object: &Object, spots: Vec<Spot>) -> Places {
    let points = spots.iter().filter_map(Spot::point);
    let mut warnings: Vec<_> = points.filter_map(|it| loop_warning(it, object.name())).collect();
    let mut seen = BTreeSet::new();
    warnings.retain(|it| seen.insert((it.function.clone(), it.message.clone())));
    Places { calls: Vec::new(), spots, warnings }
}
