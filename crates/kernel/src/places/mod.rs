//! The places that one `kernel:` spec matches, and what stands in the way of each.

mod instruction;
mod lines;

use std::collections::BTreeMap;
use std::sync::Arc;

use callscope_dwarf::Body;
use callscope_lines::Point;
use callscope_model::{Reason, Refusal};
use callscope_probe::source::{Spot, loop_warning};
use callscope_probe::{Pattern, Position, Spec};
use rustc_hash::FxHashSet;

use crate::Error;
use crate::image::Image;
use crate::missing::is_allocator_macro;
use crate::select::{self, Found};

pub struct Match<'a> {
    /// The function that is called, or the code that holds the instruction.
    pub found: Found<'a>,
    pub kind: Kind,
    pub objection: Option<Error>,
}

/// The address in a [`Point`] is one in the debug info's file.
pub enum Kind {
    Call,
    /// A line, or an instruction that debug info describes.
    Line(Point),
    /// The start of an inlined call.
    Inlined(Point),
    /// An instruction without debug info.
    Instruction(u64),
}

impl Match<'_> {
    /// The source function, which for an inlined one is not the symbol's.
    pub fn name(&self) -> &str {
        match &self.kind {
            Kind::Line(point) | Kind::Inlined(point) => &point.body.name,
            Kind::Call | Kind::Instruction(_) => self.found.name(),
        }
    }

    /// What a probe here would miss.
    pub fn warning(&self) -> Option<Refusal> {
        match &self.kind {
            Kind::Line(point) => loop_warning(point, &self.found.image.name),
            _ => None,
        }
    }

    pub fn refusal(&self) -> Option<Refusal> {
        Some(self.objection.clone()?.about(self.name(), &self.found.image.name))
    }
}

/// What is being sought in which images.
pub struct Search<'a, 'b> {
    images: &'a [Arc<Image>],
    spec: &'b Spec,
}

impl<'a, 'b> Search<'a, 'b> {
    pub fn new(images: &'a [Arc<Image>], spec: &'b Spec) -> Search<'a, 'b> {
        Search { images, spec }
    }

    /// Empty if nothing has the name. `Err` if something has, but the spec is wrong for it.
    pub fn matches(&self) -> Result<Vec<Match<'a>>, Refusal> {
        if matches!(self.spec.position, Position::Return | Position::Offset(_))
            && self.functions()?.is_empty()
            && let Some((image, body)) = self.inlined_calls(&[]).first()
        {
            let error = only_inlined(&body.name, &body.function.name, "return or offsets");
            return Err(error.about(&body.name, &image.name));
        }
        match self.spec.position {
            Position::Call | Position::Return => self.calls(),
            Position::Offset(offset) => {
                let at_offset = |found: Found<'a>| {
                    self.instruction(found, found.address().saturating_add(offset))
                };
                self.functions()?.into_iter().map(at_offset).collect()
            }
            Position::Address(address) => match Found::at(self.images, address) {
                Some(found) if found.address() == address && !found.code.is_cold() => {
                    Ok(vec![self.call(found)?])
                }
                found => found.into_iter().map(|found| self.instruction(found, address)).collect(),
            },
            Position::Lines { .. } | Position::Text(_) => self.lines(),
        }
    }

    /// The compiled functions that the spec names.
    pub fn functions(&self) -> Result<Vec<Found<'a>>, Refusal> {
        let Some(pattern) = &self.spec.function else { return Ok(Vec::new()) };
        let named = self.searched().map(|image| select::functions(image, pattern));
        let named: Vec<_> = named.filter(|functions| !functions.is_empty()).collect();
        let Some(source) = &self.spec.source else { return Ok(named.concat()) };
        self.require_debug_info(named.iter().map(|functions| functions[0].image))?;
        Ok(named.into_iter().flat_map(|functions| defined_in(source, functions)).collect())
    }

    fn call(&self, found: Found<'a>) -> Result<Match<'a>, Refusal> {
        Ok(Match { found, kind: Kind::Call, objection: self.objection(found)? })
    }

    fn calls(&self) -> Result<Vec<Match<'a>>, Refusal> {
        let functions = self.functions()?;
        let matches = functions.iter().map(|found| self.call(*found));
        let mut matches: Vec<_> = matches.collect::<Result<_, _>>()?;
        let is_forbidden = !matches.is_empty() && matches.iter().all(|own| own.objection.is_some());
        if self.spec.position == Position::Call && !is_forbidden {
            for (image, body) in self.inlined_calls(&functions) {
                let Ok(debug) = image.debug() else { continue };
                for spot in Spot::of_inlined_calls(&debug.lines, &[body]) {
                    matches.extend(self.at_spot(image, spot)?);
                }
            }
        }
        Ok(matches)
    }

    /// The inlined copies of what the spec names, whose own copies are `functions`.
    fn inlined_calls(&self, functions: &[Found<'a>]) -> Vec<(&'a Image, Arc<Body>)> {
        let Some(pattern) = &self.spec.function else { return Vec::new() };
        // A wide glob would bring in thousands of small helpers, each at hundreds of places.
        if pattern.is_glob() && (!functions.is_empty() || self.spec.source.is_some()) {
            return Vec::new();
        }
        let in_header = |found: &Found<'_>| {
            found.subprogram().and_then(|function| function.file).is_some_and(|f| f.ends_with(".h"))
        };
        let mut calls = if functions.is_empty() || functions.iter().any(in_header) {
            self.searched().flat_map(|image| inlined_anywhere(image, pattern)).collect()
        } else {
            inlined_beside(functions, pattern)
        };
        calls.retain(|(_, body)| self.spec.source.as_ref().is_none_or(|s| is_in(s, &body.file)));
        calls
    }

    fn searched(&self) -> impl Iterator<Item = &'a Image> {
        select::images(self.images, self.spec)
    }

    fn objection(&self, found: Found<'_>) -> Result<Option<Error>, Refusal> {
        found.objection(!self.spec.is_glob()).map_err(|error| found.refusal(error))
    }

    /// Fails if there are `images`, and none of them has debug info.
    fn require_debug_info(&self, images: impl Iterator<Item = &'a Image>) -> Result<(), Refusal> {
        let mut first = None;
        for image in images {
            let Err(error) = image.debug() else { return Ok(()) };
            first.get_or_insert_with(|| error.about(self.spec.subject(), &image.name));
        }
        first.map_or(Ok(()), Err)
    }
}

/// This reads all of the image's debug info, which for vmlinux takes seconds.
fn inlined_anywhere<'a>(image: &'a Image, pattern: &Pattern) -> Vec<(&'a Image, Arc<Body>)> {
    let Ok(debug) = image.debug() else { return Vec::new() };
    if pattern.literal().is_some_and(|name| !debug.names(name) || is_allocator_macro(image, name)) {
        return Vec::new();
    }
    let bodies = debug.dwarf().inlined_calls(&|name| pattern.matches(name));
    bodies.into_iter().map(|body| (image, body)).collect()
}

/// Without link-time optimisation, a function of a `.c` file is inlined only within that file.
fn inlined_beside<'a>(functions: &[Found<'a>], pattern: &Pattern) -> Vec<(&'a Image, Arc<Body>)> {
    let mut calls = BTreeMap::new();
    for found @ &Found { image, .. } in functions {
        let Ok(debug) = image.debug() else { continue };
        let address = debug.file_address(found.address());
        let bodies = debug.dwarf().inlined_near(address, &|name| pattern.matches(name));
        // Clones share their file, and so find the same calls.
        calls.extend(bodies.into_iter().map(|body| ((&image.name, body.entry), (image, body))));
    }
    calls.into_values().collect()
}

/// `lack` is what the inlined call does not have.
pub fn only_inlined(name: &str, host: &str, lack: &str) -> Error {
    let message = format!("{name} is inlined into {host}, where it has no {lack} of its own");
    Error::new(Reason::Inlined, message, format!("probe kernel:{host} instead"))
}

/// Those of one image's `functions` that `source` defines.
fn defined_in<'a>(source: &Pattern, mut functions: Vec<Found<'a>>) -> Vec<Found<'a>> {
    /// For up to this many it is quicker to ask about each than to list the units.
    const FEW: usize = 32;
    let Ok(debug) = functions[0].image.debug() else { return Vec::new() };
    if functions.len() > FEW && !source.as_str().ends_with(".h") {
        let in_units = debug.dwarf().functions_from(&|path| source.matches_path(path));
        let entries: FxHashSet<_> = in_units.iter().map(|function| function.entry).collect();
        functions.retain(|found| entries.contains(&debug.file_address(found.address())));
    }
    functions
        .retain(|found| found.subprogram().is_some_and(|function| is_in(source, &function.file)));
    functions
}

fn is_in(source: &Pattern, file: &Option<Arc<str>>) -> bool {
    file.as_ref().is_some_and(|file| source.matches_path(file))
}
