//! A table as aligned text.

use super::table::Line;
use super::{Bucket, Column, Row, Table};
use crate::escape::push_name;
use crate::style::{Colour, Style};
use crate::text::push_named;
use crate::units::{Append, duration_text, grouped};

/// The columns of a histogram's longest bar.
const BAR_WIDTH: usize = 40;

impl Column {
    fn text(self, number: u64) -> String {
        if self.is_count() { grouped(number) } else { duration_text(number) }
    }
}

impl Table {
    /// Aligned columns under a heading.
    pub fn text(&self, style: Style) -> Vec<u8> {
        let columns = if self.compares { self.compared_columns() } else { self.plain_columns() };
        let width = |cells: &Vec<String>| cells.iter().map(String::len).max().unwrap_or(0);
        let widths: Vec<usize> = columns.iter().map(width).collect();
        let push_cells = |out: &mut Vec<u8>, index: usize| {
            for (cells, width) in columns.iter().zip(&widths) {
                out.display(format_args!("{:>width$}  ", cells[index]));
            }
        };
        let mut out = Vec::new();
        style.paint(&mut out, Colour::Faint, |out| {
            push_cells(out, 0);
            out.text("FUNCTION");
        });
        style.end_line(&mut out, 0);
        for (index, Line { row, before }) in self.lines.iter().enumerate() {
            let start = out.len();
            push_cells(&mut out, index + 1);
            self.push_label(&mut out, row, style);
            if row.is_partial || before.is_partial {
                style.paint(&mut out, Colour::Notice, |out| out.text("  (partial)"));
            }
            style.end_line(&mut out, start);
            if self.has_histograms {
                push_histogram(&mut out, &row.buckets, style);
            }
        }
        out
    }

    fn push_label(&self, out: &mut Vec<u8>, row: &Row, style: Style) {
        style.paint(out, Colour::Bold, |out| push_name(out, &row.function));
        if !self.keys.is_empty() {
            out.push(b'(');
            if row.by.is_empty() {
                out.text("all further values");
            }
            push_named(out, &Vec::from_iter(self.keys.iter().zip(row.by.iter().cloned())));
            out.push(b')');
        }
        if !row.object.is_empty() {
            out.text("  ");
            style.paint(out, Colour::Faint, |out| push_name(out, &row.object));
        }
    }

    fn cells(&self, heading: &str, cell: impl Fn(&Line) -> String) -> Vec<String> {
        std::iter::once(heading.to_uppercase()).chain(self.lines.iter().map(cell)).collect()
    }

    fn values(&self, column: Column) -> Vec<String> {
        self.cells(column.name(), |Line { row, .. }| {
            // A row of hits has no times, nor has one whose calls are all still open.
            if row.buckets.is_empty() && !column.is_count() && !self.compares {
                return "-".into();
            }
            column.text(column.of(row))
        })
    }

    /// The counts that any row has.
    fn counts(&self) -> Vec<Column> {
        let has_hits = self.lines.iter().any(|line| line.row.hits + line.before.hits != 0);
        if has_hits { vec![Column::Calls, Column::Hits] } else { vec![Column::Calls] }
    }

    fn plain_columns(&self) -> Vec<Vec<String>> {
        use Column::{Blocked, Cpu, Max, Mean, Min, Own, P50, P99, Preempted, Total};
        let times = [Total, Own, Cpu, Blocked, Preempted, Mean, Min, P50, P99, Max];
        let shown = self.counts().into_iter().chain(times).filter(|column| self.has(*column));
        let mut columns: Vec<_> = shown.map(|column| self.values(column)).collect();
        if self.has_times && self.lines.iter().any(|line| line.row.probes.0 != 0) {
            columns.push(self.cells("probes", |Line { row, .. }| {
                format!("{:.0}%", 100.0 * row.probes.0 as f64 / row.total.0.max(1) as f64)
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
        let compared = self.counts().into_iter().chain([Column::Total, Column::Own]);
        compared.flat_map(|column| [self.values(column), changes(column)]).collect()
    }
}

fn push_histogram(out: &mut Vec<u8>, buckets: &[Bucket], style: Style) {
    let Some(most) = buckets.iter().map(|bucket| bucket.count).max() else { return };
    let width = grouped(most).len();
    for Bucket { from, to, count } in buckets {
        let start = out.len();
        let [from, to] = [from.0, to.0].map(duration_text);
        // Any count at all shows.
        let bar =
            "#".repeat((u128::from(*count) * BAR_WIDTH as u128).div_ceil(most.into()) as usize);
        out.display(format_args!(
            "    {from:>8} .. {to:>8}  {:>width$} |{bar:BAR_WIDTH$}|",
            grouped(*count)
        ));
        style.end_line(out, start);
    }
    out.push(b'\n');
}
