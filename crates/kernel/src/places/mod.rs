//! The places that one `kernel:` spec matches, and what stands in the way of each.

mod instruction;
mod lines;

use std::sync::Arc;

use callscope_dwarf::{Body, Point};
use callscope_model::{Reason, Refusal};
use callscope_probe::{Pattern, Position, Spec};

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
            Position::Address(address) => {
                let found = Found::at(self.images, address);
                found.into_iter().map(|found| self.instruction(found, address)).collect()
            }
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

    fn calls(&self) -> Result<Vec<Match<'a>>, Refusal> {
        let functions = self.functions()?;
        let mut matches = Vec::new();
        for found in &functions {
            let objection = self.objection(*found)?;
            matches.push(Match { found: *found, kind: Kind::Call, objection });
        }
        let is_forbidden = !matches.is_empty() && matches.iter().all(|own| own.objection.is_some());
        if self.spec.position == Position::Call && !is_forbidden {
            for (image, body) in self.inlined_calls(&functions) {
                for point in image.debug().iter().flat_map(|debug| debug.dwarf.entry_points(&body))
                {
                    matches.extend(self.at_point(image, point, Kind::Inlined)?);
                }
            }
        }
        Ok(matches)
    }

    /// The inlined copies of the function that the spec names, whose own copies are `functions`.
    ///
    /// A glob has none: it would bring in thousands of small helpers, each at hundreds of places.
    /// Without link-time optimisation a function of a `.c` file is inlined only within that file.
    /// That spares reading all of the kernel's debug info, which takes seconds.
    fn inlined_calls(&self, functions: &[Found<'a>]) -> Vec<(&'a Image, Arc<Body>)> {
        let Some(name) = self.spec.function.as_ref().and_then(Pattern::literal) else {
            return Vec::new();
        };
        let is_wanted = |own: &str| own == name;
        let in_header = |found: &Found<'_>| {
            found.subprogram().and_then(|function| function.file).is_some_and(|f| f.ends_with(".h"))
        };
        let mut calls = Vec::new();
        if functions.iter().any(in_header) || functions.is_empty() {
            for image in self.searched() {
                let debug = image
                    .debug()
                    .ok()
                    .filter(|debug| debug.names(name) && !is_allocator_macro(image, name));
                let bodies = debug.iter().flat_map(|debug| debug.dwarf.inlined_calls(&is_wanted));
                calls.extend(bodies.map(|body| (image, body)));
            }
        } else {
            for found in functions {
                let Ok(debug) = found.image.debug() else { continue };
                let bodies =
                    debug.dwarf.inlined_near(debug.file_address(found.address()), &is_wanted);
                let is_new = |body: &Arc<Body>| {
                    !calls.iter().any(|(_, known): &(_, Arc<Body>)| known.entry == body.entry)
                };
                let new: Vec<_> = bodies.into_iter().filter(is_new).collect();
                calls.extend(new.into_iter().map(|body| (found.image, body)));
            }
        }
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
        let in_units = debug.dwarf.functions_from(&|path| source.matches_path(path));
        let entries: rustc_hash::FxHashSet<_> =
            in_units.iter().map(|function| function.entry).collect();
        functions.retain(|found| entries.contains(&debug.file_address(found.address())));
    }
    functions
        .retain(|found| found.subprogram().is_some_and(|function| is_in(source, &function.file)));
    functions
}

fn is_in(source: &Pattern, file: &Option<Arc<str>>) -> bool {
    file.as_ref().is_some_and(|file| source.matches_path(file))
}
