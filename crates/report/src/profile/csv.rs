//! A table as CSV, in the form of RFC 4180.

use callscope_model::Value;

use super::Table;
use super::table::Line;
use crate::escape::escape;
use crate::json::{json_value, whole_characters};
use crate::units::Append;

impl Table {
    /// A heading, and a line for each row. Its columns are the fields of [`Table::json`].
    pub fn csv(&self) -> Vec<u8> {
        let mut out = Vec::new();
        let mut heading = vec!["function".to_owned(), "object".to_owned()];
        heading.extend(self.keys.iter().map(|key| quoted(key)));
        let prefixes = if self.compares { &["", "before_"][..] } else { &[""] };
        let columns = self.numeric();
        let has_partial =
            self.lines.iter().any(|line| line.row.is_partial || line.before.is_partial);
        for prefix in prefixes {
            heading.extend(columns.iter().map(|it| format!("{prefix}{}", it.field())));
            if self.has_times {
                heading.push(format!("{prefix}probe_ns"));
            }
            if has_partial {
                heading.push(format!("{prefix}partial"));
            }
        }
        push_line(&mut out, &heading);
        for Line { row, before } in &self.lines {
            let mut cells = vec![quoted(&row.function), quoted(&row.object)];
            cells.extend(
                (0..self.keys.len()).map(|at| row.by.get(at).map(cell).unwrap_or_default()),
            );
            for figures in [row, before].into_iter().take(prefixes.len()) {
                cells.extend(columns.iter().map(|it| it.of(figures).to_string()));
                if self.has_times {
                    cells.push(figures.probes.0.to_string());
                }
                if has_partial {
                    cells.push(figures.is_partial.to_string());
                }
            }
            push_line(&mut out, &cells);
        }
        out
    }
}

fn push_line(out: &mut Vec<u8>, cells: &[String]) {
    out.joined(cells, ",", |out, cell| out.text(cell));
    out.push(b'\n');
}

/// Text is itself, and any other value is its JSON.
fn cell(value: &Value) -> String {
    match value {
        Value::Text { bytes, cut } => {
            let text = String::from_utf8_lossy(whole_characters(bytes, *cut));
            quoted(&(text + if *cut { "…" } else { "" }))
        }
        Value::Name(name) => quoted(name),
        _ => {
            let mut json = Vec::new();
            json_value(&mut json, value);
            let json = String::from_utf8_lossy(&json);
            if json.starts_with(['[', '{']) { quoted(&json) } else { json.into_owned() }
        }
    }
}

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
fn quoted(text: &str) -> String {
    let text = escape(text);
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("\"{guard}{}\"", text.replace('"', "\"\""))
}
