//! The queries: from lines and inlined calls to points, and from variables to locations.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use callscope_code::{Code, Processor};
use callscope_dwarf::{Body, Dwarf, Matcher, Mention, Subprogram, Variable};
use callscope_model::{FileAddress, Location};

use crate::layout::Layout;
use crate::point::Point;
use crate::quirks::Quirks;

/// How many lines on each side of a refused one are tried, and how many of them are offered.
const NEIGHBOURS_TRIED: usize = 8;
const NEIGHBOURS_OFFERED: usize = 1;

/// Why a source line cannot be probed.
#[derive(Clone, Debug, Default)]
pub struct NoCode {
    /// The file that matched, or `None` if no file with code does.
    pub file: Option<Arc<str>>,
    /// The nearest lines before and after it that can be probed.
    pub nearest: Vec<u32>,
}

/// The source lines of one object.
pub struct Lines {
    dwarf: Dwarf,
    processor: &'static dyn Processor,
    /// The function that was laid out last. The calls inlined into one function come together.
    last_layout: Mutex<Option<Arc<Layout>>>,
    quirks: Quirks,
}

impl Lines {
    /// `processor` is that of the object which `dwarf` describes.
    pub fn new(dwarf: Dwarf, processor: &'static dyn Processor) -> Lines {
        Lines { dwarf, processor, last_layout: Mutex::default(), quirks: Quirks::default() }
    }

    /// The object's debug info.
    pub fn dwarf(&self) -> &Dwarf {
        &self.dwarf
    }

    /// The object's machine code.
    pub fn code(&self) -> Code<'_> {
        Code { elf: self.dwarf.elf(), processor: self.processor }
    }

    /// Where one of a point's variables is, unless the compiler is known to be wrong about that.
    pub fn location(&self, variable: &Variable, point: &Point) -> Location {
        let function = &point.body.function;
        self.quirks.location(&self.dwarf, self.code(), variable, function, point.described_at())
    }

    /// The instruction at an address, as part of the innermost inlined call that it belongs to.
    pub fn point_at(&self, address: FileAddress) -> Option<Point> {
        let function = Arc::new(self.dwarf.function_at(address)?);
        let unit = self.dwarf.lines_of(&function)?;
        let row = unit.table.row_at(address).filter(|row| row.line != 0);
        Some(Point {
            address,
            file: row.and_then(|row| unit.file(row.file)),
            line: row.map(|row| row.line),
            body: self.dwarf.bodies(&function).into_iter().rfind(|body| body.contains(address))?,
            later: Vec::new(),
            begins_line: false,
            view: None,
            early: None,
            merged_iterations: None,
        })
    }

    /// As [`Point::entry`], but for an inlined call every place where it really begins.
    pub fn entry_points(&self, body: &Arc<Body>) -> Vec<Point> {
        let entry = Point::entry(body);
        if body.inlined
            && let Some(layout) = self.layout(&body.function)
        {
            return layout.entries(entry);
        }
        vec![entry]
    }

    /// Where to probe each line of one copy of a function so that it fires once each time the line
    /// runs. Sorted by line.
    pub fn line_points(&self, body: &Arc<Body>) -> Vec<Point> {
        let Some(layout) = self.layout(&body.function) else { return Vec::new() };
        layout.points(|copy, file, line| {
            copy.die == body.die && body.file.as_deref() == Some(file) && Some(line) >= body.line
        })
    }

    /// Where to probe every copy of a line of the files whose paths match. This reads the file list
    /// of every unit.
    pub fn source_points(&self, matches: &Matcher, line: u32) -> Result<Vec<Point>, NoCode> {
        let mentions = self.dwarf.mentions(matches);
        let points = self.points_of(&mentions, matches, line);
        if !points.is_empty() {
            return Ok(points);
        }
        let lines: BTreeSet<u32> = mentions.iter().map(|mention| mention.line).collect();
        let works = |line: &&u32| !self.points_of(&mentions, matches, **line).is_empty();
        let before = lines.range(..line).rev().take(NEIGHBOURS_TRIED).filter(works);
        let after = lines.range(line..).take(NEIGHBOURS_TRIED).filter(works);
        Err(NoCode {
            file: mentions.first().map(|mention| Arc::clone(&mention.file)),
            nearest: before
                .take(NEIGHBOURS_OFFERED)
                .chain(after.take(NEIGHBOURS_OFFERED))
                .copied()
                .collect(),
        })
    }

    fn points_of(&self, mentions: &[Mention], matches: &Matcher, line: u32) -> Vec<Point> {
        // A function's name can stand on a line before its first row.
        let next = mentions.iter().map(|mention| mention.line).filter(|next| *next > line).min();
        let near = mentions.iter().filter(|m| m.line == line || Some(m.line) == next);
        let mut entries = BTreeSet::new();
        let mut last: Option<Arc<Subprogram>> = None;
        let mut points = Vec::new();
        for Mention { address, .. } in near {
            if last.as_ref().is_some_and(|function| function.contains(*address)) {
                continue;
            }
            last = self.dwarf.function_at(*address).map(Arc::new);
            let new = last.as_ref().filter(|function| entries.insert(function.entry));
            if let Some(layout) = new.and_then(|function| self.layout(function)) {
                points.extend(layout.points(|_, file, at| at == line && matches(file)));
            }
        }
        points
    }

    fn layout(&self, function: &Arc<Subprogram>) -> Option<Arc<Layout>> {
        let lock = || self.last_layout.lock().unwrap_or_else(PoisonError::into_inner);
        let known = lock().clone().filter(|layout| layout.function().die == function.die);
        known.or_else(|| {
            let layout = Arc::new(Layout::new(&self.dwarf, self.code(), function)?);
            Some(Arc::clone(lock().insert(layout)))
        })
    }
}
