//! Rows of statistics, sorted and printed, alone or against an earlier recording's.

use std::cmp::Reverse;
use std::str::FromStr;

use rustc_hash::FxHashMap;

use super::Row;
use crate::escape::push_name;
use crate::json::json_string;
use crate::style::{Colour, Style};
use crate::units::{Append, duration_text, grouped};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Column {
    Calls,
    Total,
    Own,
    P50,
    P90,
    P99,
    Max,
    Function,
}

impl Column {
    const ALL: [Column; 8] = {
        use Column::{Calls, Function, Max, Own, P50, P90, P99, Total};
        [Calls, Total, Own, P50, P90, P99, Max, Function]
    };
    /// In the order of the variants.
    pub const NAMES: [&str; 8] = ["calls", "total", "self", "p50", "p90", "p99", "max", "name"];

    fn numeric() -> &'static [Column] {
        &Column::ALL[..Column::Function as usize]
    }

    fn name(self) -> &'static str {
        Column::NAMES[self as usize]
    }

    fn of(self, row: &Row) -> u64 {
        let Row { calls, total_ns, self_ns, p50_ns, p90_ns, p99_ns, max_ns, .. } = *row;
        [calls, total_ns, self_ns, p50_ns, p90_ns, p99_ns, max_ns, 0][self as usize]
    }

    fn text(self, number: u64) -> String {
        if self == Column::Calls { grouped(number) } else { duration_text(number) }
    }
}

impl FromStr for Column {
    type Err = String;

    fn from_str(name: &str) -> Result<Column, String> {
        let known = Column::ALL.into_iter().find(|column| column.name() == name);
        known.ok_or_else(|| format!("expected one of {}", Column::NAMES.join(", ")))
    }
}

struct Line {
    row: Row,
    /// The same function in the earlier recording: all zeros if it was not called there.
    before: Row,
}

pub struct Table {
    lines: Vec<Line>,
    compares: bool,
}

impl Table {
    pub fn new(rows: Vec<Row>) -> Table {
        let lines = rows.into_iter().map(|row| Line { row, before: Row::default() }).collect();
        Table { lines, compares: false }
    }

    /// Pairs rows by function and object, and then by function alone, as two builds of a program
    /// often have different file names.
    pub fn comparing(rows: Vec<Row>, earlier: Vec<Row>) -> Table {
        let mut unpaired: FxHashMap<Box<str>, Vec<Row>> = FxHashMap::default();
        for row in earlier {
            unpaired.entry(row.function.clone()).or_default().push(row);
        }
        let mut lines = Table::new(rows).lines;
        for any_object in [false, true] {
            for Line { row, before } in lines.iter_mut().filter(|line| line.before.calls == 0) {
                let Some(namesakes) = unpaired.get_mut(&row.function) else { continue };
                if let Some(at) =
                    namesakes.iter().position(|old| any_object || old.object == row.object)
                {
                    *before = namesakes.remove(at);
                }
            }
        }
        lines.extend(unpaired.into_values().flatten().map(|before| {
            let (function, object) = (before.function.clone(), before.object.clone());
            Line { row: Row { function, object, ..Row::default() }, before }
        }));
        Table { lines, compares: true }
    }

    /// Keeps the `limit` rows with the largest values in a column, or the largest changes.
    pub fn rank(&mut self, column: Column, limit: usize) {
        self.lines.sort_by_cached_key(|Line { row, before }| {
            let size = column.of(row).abs_diff(column.of(before));
            (Reverse(size), row.function.clone(), row.object.clone())
        });
        self.lines.truncate(limit);
    }

    /// An object a line.
    pub fn json(&self) -> Vec<u8> {
        let mut out = Vec::new();
        for Line { row, before } in &self.lines {
            out.text("{\"function\":");
            json_string(&mut out, &row.function);
            out.text(",\"object\":");
            json_string(&mut out, &row.object);
            out.push(b',');
            push_json_numbers(&mut out, row);
            if self.compares {
                out.text(",\"before\":{");
                push_json_numbers(&mut out, before);
                out.push(b'}');
            }
            out.text("}\n");
        }
        out
    }

    /// Aligned columns under a heading.
    pub fn text(&self, style: Style) -> Vec<u8> {
        let columns = if self.compares { self.compared_columns() } else { self.plain_columns() };
        let widths =
            Vec::from_iter(columns.iter().map(|cells| cells.iter().map(String::len).max()));
        let push_cells = |out: &mut Vec<u8>, index: usize| {
            for (cells, width) in columns.iter().zip(&widths) {
                out.display(format_args!("{:>1$}  ", cells[index], width.unwrap_or(0)));
            }
        };
        let mut out = Vec::new();
        style.paint(&mut out, Colour::Faint, |out| {
            push_cells(out, 0);
            out.text("FUNCTION");
        });
        style.end_line(&mut out, 0);
        for (index, Line { row, .. }) in self.lines.iter().enumerate() {
            let start = out.len();
            push_cells(&mut out, index + 1);
            style.paint(&mut out, Colour::Bold, |out| push_name(out, &row.function));
            if !row.object.is_empty() {
                out.text("  ");
                style.paint(&mut out, Colour::Faint, |out| push_name(out, &row.object));
            }
            style.end_line(&mut out, start);
        }
        out
    }

    fn cells(&self, heading: &str, cell: impl Fn(&Line) -> String) -> Vec<String> {
        std::iter::once(heading.to_uppercase()).chain(self.lines.iter().map(cell)).collect()
    }

    fn values(&self, column: Column) -> Vec<String> {
        self.cells(column.name(), |line| column.text(column.of(&line.row)))
    }

    fn plain_columns(&self) -> Vec<Vec<String>> {
        let shown =
            [Column::Calls, Column::Total, Column::Own, Column::P50, Column::P99, Column::Max];
        let mut columns = Vec::from(shown.map(|column| self.values(column)));
        if self.lines.iter().any(|line| line.row.probe_ns != 0) {
            columns.push(self.cells("probes", |Line { row, .. }| {
                format!("{:.0}%", 100.0 * row.probe_ns as f64 / row.total_ns.max(1) as f64)
            }));
        }
        columns
    }

    fn compared_columns(&self) -> Vec<Vec<String>> {
        let changes = |column: Column| {
            self.cells("change", |Line { row, before }| match (column.of(row), column.of(before)) {
                (now, then) if now == then => "0".to_owned(),
                (now, then) if now > then => format!("+{}", column.text(now - then)),
                (now, then) => format!("-{}", column.text(then - now)),
            })
        };
        let compared = [Column::Calls, Column::Total, Column::Own];
        compared.into_iter().flat_map(|column| [self.values(column), changes(column)]).collect()
    }
}

fn push_json_numbers(out: &mut Vec<u8>, row: &Row) {
    for column in Column::numeric() {
        let unit = if *column == Column::Calls { "" } else { "_ns" };
        out.display(format_args!("\"{}{unit}\":{},", column.name(), column.of(row)));
    }
    out.display(format_args!("\"probe_ns\":{}", row.probe_ns));
}
