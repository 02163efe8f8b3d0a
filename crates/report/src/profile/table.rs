//! Rows of statistics, sorted, alone or against an earlier recording's.

use std::cmp::Reverse;
use std::str::FromStr;

use rustc_hash::FxHashMap;

use super::{Key, Row};
use crate::json::{json_object, json_string, json_value};
use crate::units::Append;

/// Something about a row that a table can be sorted by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is the field of `Row` that has its name")]
pub enum Column {
    Calls,
    Total,
    Own,
    P50,
    P90,
    P99,
    Max,
    Mean,
    Min,
    Hits,
    /// What is left of `total` after the next two.
    Cpu,
    Blocked,
    Preempted,
    Function,
}

impl Column {
    const ALL: [Column; 14] = {
        use Column::{
            Blocked, Calls, Cpu, Function, Hits, Max, Mean, Min, Own, P50, P90, P99, Preempted,
            Total,
        };
        [Calls, Total, Own, P50, P90, P99, Max, Mean, Min, Hits, Cpu, Blocked, Preempted, Function]
    };
    /// What the user calls them, in the order of the variants.
    pub const NAMES: [&str; 14] = [
        "calls",
        "total",
        "self",
        "p50",
        "p90",
        "p99",
        "max",
        "mean",
        "min",
        "hits",
        "cpu",
        "blocked",
        "preempted",
        "name",
    ];

    /// Whether only a trace with the times off the CPU has it.
    pub fn needs_scheduling(self) -> bool {
        matches!(self, Column::Cpu | Column::Blocked | Column::Preempted)
    }

    /// Whether it is a time.
    pub fn is_time(self) -> bool {
        !self.is_count() && self != Column::Function
    }

    /// What the user calls it.
    pub fn name(self) -> &'static str {
        Column::NAMES[self as usize]
    }

    pub(super) fn is_count(self) -> bool {
        matches!(self, Column::Calls | Column::Hits)
    }

    /// Its name in JSON and in CSV.
    pub(super) fn field(self) -> String {
        format!("{}{}", self.name(), if self.is_count() { "" } else { "_ns" })
    }

    pub(super) fn of(self, row: &Row) -> u64 {
        match self {
            Column::Calls => row.calls,
            Column::Total => row.total.0,
            Column::Own => row.own.0,
            Column::P50 => row.p50.0,
            Column::P90 => row.p90.0,
            Column::P99 => row.p99.0,
            Column::Max => row.max.0,
            Column::Mean => row.mean.0,
            Column::Min => row.min.0,
            Column::Hits => row.hits,
            Column::Cpu => row.total.since(row.blocked + row.preempted).0,
            Column::Blocked => row.blocked.0,
            Column::Preempted => row.preempted.0,
            Column::Function => 0,
        }
    }
}

impl FromStr for Column {
    type Err = String;

    fn from_str(name: &str) -> Result<Column, String> {
        let known = Column::ALL.into_iter().find(|column| column.name() == name);
        known.ok_or_else(|| format!("expected one of {}", Column::NAMES.join(", ")))
    }
}

pub(super) struct Line {
    pub row: Row,
    /// The same function in the earlier recording: all zeros if it was not called there.
    pub before: Row,
}

/// Rows, ready to be printed.
pub struct Table {
    pub(super) lines: Vec<Line>,
    pub(super) compares: bool,
    /// The names of the keys.
    pub(super) keys: Vec<String>,
    pub(super) has_histograms: bool,
    pub(super) has_times: bool,
}

impl Table {
    /// Shows one recording's rows.
    pub fn new(rows: Vec<Row>) -> Table {
        let lines = rows.into_iter().map(|row| Line { row, before: Row::default() }).collect();
        Table { lines, compares: false, keys: Vec::new(), has_histograms: false, has_times: true }
    }

    /// Pairs rows by function and object, and then by function alone, as two builds of a program
    /// often have different file names.
    pub fn comparing(rows: Vec<Row>, earlier: Vec<Row>) -> Table {
        let identity = |row: &Row| (row.function.clone(), json_of_keys(row));
        let mut unpaired: FxHashMap<_, Vec<Row>> = FxHashMap::default();
        for row in earlier {
            unpaired.entry(identity(&row)).or_default().push(row);
        }
        let mut table = Table { compares: true, ..Table::new(rows) };
        for any_object in [false, true] {
            for line in table.lines.iter_mut().filter(|line| line.before == Row::default()) {
                let Some(namesakes) = unpaired.get_mut(&identity(&line.row)) else { continue };
                let is_partner = |old: &Row| any_object || old.object == line.row.object;
                if let Some(at) = namesakes.iter().position(is_partner) {
                    line.before = namesakes.remove(at);
                }
            }
        }
        for before in unpaired.into_values().flatten() {
            let Row { function, object, by, .. } = before.clone();
            table.lines.push(Line { row: Row { function, object, by, ..Row::default() }, before });
        }
        table
    }

    /// Names the keys that its rows were made with, and says whether to show their histograms.
    #[must_use]
    pub fn showing(self, keys: &[Key], has_histograms: bool) -> Table {
        Table { keys: keys.iter().map(Key::to_string).collect(), has_histograms, ..self }
    }

    /// Leaves out every time.
    #[must_use]
    pub fn with_counts_only(self) -> Table {
        Table { has_times: false, ..self }
    }

    /// Whether its rows have figures for this column.
    pub(super) fn has(&self, column: Column) -> bool {
        if column.needs_scheduling() && !self.lines.iter().any(|line| line.row.has_scheduling) {
            return false;
        }
        column.is_count() || column.is_time() && self.has_times
    }

    /// The columns of JSON and CSV.
    pub(super) fn numeric(&self) -> Vec<Column> {
        Column::ALL.into_iter().filter(|column| self.has(*column)).collect()
    }

    /// Keeps the `limit` rows with the largest values in a column, or the largest changes.
    pub fn rank(&mut self, column: Column, limit: usize) {
        self.lines.sort_by_cached_key(|Line { row, before }| {
            let size = column.of(row).abs_diff(column.of(before));
            // Rows of hits take no time, and would otherwise be in no useful order.
            let hits = if column == Column::Function { 0 } else { row.hits };
            let keys = json_of_keys(row);
            // Among numbers, the shorter is the smaller.
            let number_length =
                if keys.first().is_some_and(u8::is_ascii_digit) { keys.len() } else { 0 };
            (Reverse((size, hits)), row.function.clone(), row.object.clone(), number_length, keys)
        });
        self.lines.truncate(limit);
    }

    /// An object a line.
    pub fn json(&self) -> Vec<u8> {
        let mut out = Vec::new();
        let columns = self.numeric();
        for Line { row, before } in &self.lines {
            out.text("{\"function\":");
            json_string(&mut out, &row.function);
            out.text(",\"object\":");
            json_string(&mut out, &row.object);
            if !self.keys.is_empty() {
                out.text(",\"by\":");
                json_object(&mut out, self.keys.iter().map(String::as_str).zip(&row.by));
            }
            out.push(b',');
            self.push_json_figures(&mut out, &columns, row);
            if self.compares {
                out.text(",\"before\":{");
                self.push_json_figures(&mut out, &columns, before);
                out.push(b'}');
            }
            out.text("}\n");
        }
        out
    }

    fn push_json_figures(&self, out: &mut Vec<u8>, columns: &[Column], row: &Row) {
        out.joined(columns, ",", |out, column| {
            out.display(format_args!("\"{}\":{}", column.field(), column.of(row)));
        });
        if self.has_times {
            out.display(format_args!(",\"probe_ns\":{}", row.probes.0));
        }
        if row.is_partial {
            out.text(",\"partial\":true");
        }
        if self.has_histograms {
            out.text(",\"buckets\":[");
            out.joined(&row.buckets, ",", |out, bucket| {
                let super::Bucket { from, to, count } = bucket;
                out.display(format_args!(
                    "{{\"from_ns\":{},\"to_ns\":{},\"count\":{count}}}",
                    from.0, to.0
                ));
            });
            out.push(b']');
        }
    }
}

fn json_of_keys(row: &Row) -> Vec<u8> {
    let mut json = Vec::new();
    json.joined(&row.by, ",", json_value);
    json
}
