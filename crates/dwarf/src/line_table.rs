//! A unit's source files and its line table.

use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, OnceLock};

use callscope_model::FileAddress;
use gimli::ColumnType;

use crate::die::text;
use crate::ranges::{find_range, sorted};
use crate::units::{Unit, Units};
use crate::{Dwarf, Subprogram};

/// The path of each file that a unit lists, made when it is first wanted.
pub(crate) type Files = Vec<OnceLock<Option<Arc<str>>>>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    pub address: FileAddress,
    pub file: u32,
    /// Zero for code that belongs to no line.
    pub line: u32,
    pub column: u32,
    /// How many rows for the same address come before it.
    pub view: u32,
    pub is_statement: bool,
    pub ends_prologue: bool,
}

/// Runs of contiguous code with their rows, sorted by address.
#[derive(Default)]
pub(crate) struct LineTable(Vec<(Range<FileAddress>, Vec<Row>)>);

impl LineTable {
    fn read(units: &Units, unit: &Unit) -> LineTable {
        let Some(program) = unit.linked_part().raw.line_program.clone() else {
            return LineTable::default();
        };
        let mut sequences = Vec::new();
        let mut rows = Vec::<Row>::new();
        let mut program = program.rows();
        while let Some((_, row)) = units.check(program.next_row()).flatten() {
            let address = FileAddress(row.address());
            if row.end_sequence() {
                let rows = std::mem::take(&mut rows);
                // The linker leaves the rows of discarded code at address zero.
                let start = rows
                    .first()
                    .map(|first| first.address)
                    .filter(|start| *start != FileAddress::ZERO);
                sequences.extend(start.map(|start| (start..address, rows)));
                continue;
            }
            let previous = rows.last().filter(|previous| previous.address == address);
            rows.push(Row {
                address,
                file: row.file_index() as u32,
                line: row.line().map_or(0, |line| line.get() as u32),
                column: match row.column() {
                    ColumnType::LeftEdge => 0,
                    ColumnType::Column(column) => column.get() as u32,
                },
                view: previous.map_or(0, |previous| previous.view.saturating_add(1)),
                is_statement: row.is_stmt(),
                ends_prologue: row.prologue_end(),
            });
        }
        LineTable(sorted(sequences))
    }

    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.0.iter().flat_map(|(code, rows)| rows.iter().filter(|row| row.address < code.end))
    }

    /// The rows that start within a range of code.
    pub fn rows_in(&self, code: Range<FileAddress>) -> impl Iterator<Item = &Row> {
        let first = self.0.partition_point(|(run, _)| run.start <= code.start).saturating_sub(1);
        let runs = self.0[first..].iter().take_while(move |(run, _)| run.start < code.end);
        runs.flat_map(move |(run, rows)| {
            let rest = &rows[rows.partition_point(|row| row.address < code.start)..];
            rest.iter().take_while(move |row| row.address < code.end.min(run.end))
        })
    }

    /// The row that the instruction at an address belongs to.
    pub fn row_at(&self, address: FileAddress) -> Option<&Row> {
        let rows = find_range(&self.0, address)?;
        rows[..rows.partition_point(|row| row.address <= address)].last()
    }
}

impl Unit {
    pub fn lines(&self, units: &Units) -> &LineTable {
        self.lines.get_or_init(|| LineTable::read(units, self))
    }

    /// One more than the highest index of a file.
    pub fn file_limit(&self) -> usize {
        let program = self.linked_part().raw.line_program.as_ref();
        program.map_or(0, |program| program.header().file_names().len() + 1)
    }

    pub fn file(&self, index: u64) -> Option<Arc<str>> {
        let files = self.files.get_or_init(|| vec![OnceLock::new(); self.file_limit()]);
        files.get(index as usize)?.get_or_init(|| self.file_path(index)).clone()
    }

    fn file_path(&self, index: u64) -> Option<Arc<str>> {
        let unit = self.linked_part().reader();
        let header = unit.line_program.as_ref()?.header();
        let file = header.file(index)?;
        let string = |value| unit.attr_string(value).ok().as_ref().map(text);
        Some(self.full_path(file.directory(header).and_then(string), string(file.path_name())?))
    }

    /// The file that the unit was compiled from.
    pub fn path(&self) -> Option<Arc<str>> {
        Some(self.full_path(None, text(self.part.raw.name.as_ref()?)))
    }

    fn full_path(&self, folder: Option<String>, name: String) -> Arc<str> {
        // Packages are built with a relative folder, which is no help in finding another folder.
        let base =
            self.linked_part().raw.comp_dir.as_ref().map(text).filter(|b| b.starts_with('/'));
        let path: PathBuf = [base, folder, Some(name)].iter().flatten().collect();
        tidy(&path).to_string_lossy().into()
    }
}

/// Takes `.` and `..` out of a path, so that one file has one spelling.
fn tidy(path: &Path) -> PathBuf {
    let mut tidy = PathBuf::new();
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir if tidy.file_name().is_some() => drop(tidy.pop()),
            other => tidy.push(other),
        }
    }
    tidy
}

impl Dwarf {
    /// The first instruction at which the frame is built and, in unoptimised code, the parameters
    /// are in their stack slots.
    pub fn prologue_end(&self, function: &Subprogram) -> Option<FileAddress> {
        let lines = self.units.get(function.die.unit)?.lines(&self.units);
        let code = function.ranges.first()?;
        let rows = || lines.rows_in(code.clone());
        let marked = rows().find(|row| row.ends_prologue);
        let row = marked.or_else(|| rows().find(|row| row.address > function.entry))?;
        Some(row.address)
    }
}
