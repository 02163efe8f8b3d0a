//! The instructions at which lines can be probed.

mod joins;
mod layout;
mod merged;
mod owners;
mod turns;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use callscope_model::FileAddress;
use rayon::prelude::*;

use crate::die::Lineage;
use crate::location_list::View;
use crate::units::Unit;
use crate::{Body, Dwarf, Effects, Matcher, Subprogram};
use layout::Layout;

/// How many lines on each side of a refused one are tried, and how many of them are offered.
const NEIGHBOURS_TRIED: usize = 8;
const NEIGHBOURS_OFFERED: usize = 1;

/// An instruction, seen as part of one copy of a source function.
#[derive(Clone, Debug)]
pub struct Point {
    pub address: FileAddress,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    pub body: Arc<Body>,
    /// Following instructions of the same line that run just as often, for when `address` cannot
    /// take a probe.
    pub later: Vec<FileAddress>,
    /// None of the line's code can have run yet.
    begins_line: bool,
    /// Statements that need no code share the next instruction's address.
    pub(crate) view: Option<View>,
    pub early: Option<Early>,
    pub merged_turns: Option<MergedTurns>,
}

/// Why a point in a loop may be passed once for several of the source's turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MergedTurns {
    Vectorised,
    /// The loop is unrolled, and the line has no place of its own in some of the turns.
    Unrolled,
}

/// A statement that has no code, just before other paths join its own, is probed on the instruction
/// that comes before it.
#[derive(Clone, Debug)]
pub struct Early {
    /// The statement's own address.
    pub address: FileAddress,
    pub effects: Effects,
}

impl Point {
    /// The address for which the debug info describes this point's variables.
    pub fn described_at(&self) -> FileAddress {
        self.early.as_ref().map_or(self.address, |early| early.address)
    }

    /// Where a body starts. For an inlined call, the file and the line are those of the call.
    pub fn entry(body: &Arc<Body>) -> Point {
        let (file, line) = match body.inlined {
            true => (body.call_file.clone(), body.call_line),
            false => (body.file.clone(), body.line),
        };
        Point {
            address: body.entry,
            file,
            line,
            body: Arc::clone(body),
            later: Vec::new(),
            begins_line: true,
            view: body.entry_view.map(|number| View { number, is_at_join: false }),
            early: None,
            merged_turns: None,
        }
    }

    /// Whether a local variable's declaration is still to run.
    pub(crate) fn precedes(&self, variable: &Lineage) -> bool {
        if self.begins_line
            && self.described_at() == self.body.entry
            && self.line == self.body.call_line
        {
            return true;
        }
        let Some((here, declared)) = self.line.zip(variable.declared_line()) else { return false };
        (declared > here || (declared == here && self.begins_line))
            && variable.declared_file().is_none_or(|file| Some(file) == self.file)
    }
}

/// Why a source line cannot be probed.
#[derive(Clone, Debug, Default)]
pub struct NoCode {
    /// The file that matched, or `None` if no file with code does.
    pub file: Option<Arc<str>>,
    /// The nearest lines before and after it that can be probed.
    pub nearest: Vec<u32>,
}

/// The function that was laid out last. The calls inlined into one function come together.
#[derive(Default)]
pub(crate) struct LastLayout(Mutex<Option<Arc<Layout>>>);

/// A row of a file that was asked for.
struct Mention {
    file: Arc<str>,
    line: u32,
    address: FileAddress,
}

impl Dwarf {
    /// The instruction at an address, as part of the innermost inlined call that it belongs to.
    pub fn point_at(&self, address: FileAddress) -> Option<Point> {
        let function = Arc::new(self.function_at(address)?);
        let unit = self.units.get(function.die.unit)?;
        let row = unit.lines(&self.units).row_at(address).filter(|row| row.line != 0);
        Some(Point {
            address,
            file: row.and_then(|row| unit.file(row.file.into())),
            line: row.map(|row| row.line),
            body: self.bodies(&function).into_iter().rfind(|body| body.contains(address))?,
            later: Vec::new(),
            begins_line: false,
            view: None,
            early: None,
            merged_turns: None,
        })
    }

    /// As [`Point::entry`], but for an inlined call every place where it really begins.
    pub fn entry_points(&self, body: &Arc<Body>) -> Vec<Point> {
        let entry = Point::entry(body);
        match body.inlined.then(|| self.layout(&body.function)).flatten() {
            Some(layout) => layout.entries(entry),
            None => vec![entry],
        }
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
        let in_unit = |index| self.units.visit(index, |unit| self.mentions(unit, matches));
        let mentions: Vec<_> = self.units.with_code().filter_map(in_unit).flatten_iter().collect();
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

    /// The source files that the units mention, without their folders.
    pub fn file_names(&self) -> BTreeSet<String> {
        let of_unit = |unit: &Unit| {
            let paths = (0..unit.file_limit()).filter_map(|index| unit.file(index as u64));
            Vec::from_iter(paths.filter_map(|path| Some(path.rsplit('/').next()?.to_owned())))
        };
        let in_unit = |index| self.units.visit(index, of_unit);
        self.units.with_code().filter_map(in_unit).flatten_iter().collect()
    }

    fn mentions(&self, unit: &Unit, matches: &Matcher) -> Vec<Mention> {
        let matching = |index| unit.file(index as u64).filter(|path| matches(path));
        let files: Vec<_> = (0..unit.file_limit()).map(matching).collect();
        if files.iter().all(Option::is_none) {
            return Vec::new();
        }
        let rows = unit.lines(&self.units).rows().filter(|row| row.line != 0);
        let mention = rows.filter_map(|row| {
            let file = files.get(row.file as usize)?.clone()?;
            Some(Mention { file, line: row.line, address: row.address })
        });
        mention.collect()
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
            last = self.function_at(*address).map(Arc::new);
            let new = last.as_ref().filter(|function| entries.insert(function.entry));
            if let Some(layout) = new.and_then(|function| self.layout(function)) {
                points.extend(layout.points(|_, file, at| at == line && matches(file)));
            }
        }
        points
    }

    fn layout(&self, function: &Arc<Subprogram>) -> Option<Arc<Layout>> {
        let lock = || self.last_layout.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = lock().clone().filter(|layout| layout.function().die == function.die);
        known.or_else(|| {
            let layout = Arc::new(Layout::new(self, function)?);
            Some(Arc::clone(lock().insert(layout)))
        })
    }
}
