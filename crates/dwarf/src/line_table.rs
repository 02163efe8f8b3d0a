//! A unit's line table.

use std::ops::Range;

use callscope_model::FileAddress;
use gimli::ColumnType;

use crate::part::Part;
use crate::ranges::{find_range, sorted};

/// One row of a line table: from its address on, code belongs to this place in the source.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    /// The first instruction that it is for.
    pub address: FileAddress,
    /// An index for [`crate::UnitLines::file`].
    pub file: u32,
    /// Zero for code that belongs to no line.
    pub line: u32,
    /// Zero if it is not known.
    pub column: u32,
    /// How many rows for the same address come before it.
    pub view: u32,
    /// The compiler recommends it as a place for a breakpoint.
    pub is_statement: bool,
    /// The function's body starts here.
    pub ends_prologue: bool,
}

/// Runs of contiguous code with their rows, sorted by address.
#[derive(Default)]
pub struct LineTable(Vec<(Range<FileAddress>, Vec<Row>)>);

impl LineTable {
    /// Reads as far as it can, and tells `damaged` why it stopped early.
    pub(crate) fn read(unit: &Part, damaged: impl Fn(gimli::Error)) -> LineTable {
        let Some(program) = unit.raw.line_program.clone() else {
            return LineTable::default();
        };
        let mut sequences = Vec::new();
        let mut rows = Vec::<Row>::new();
        let mut program = program.rows();
        while let Some((_, row)) = program.next_row().map_err(&damaged).ok().flatten() {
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

    /// In order of address.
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
