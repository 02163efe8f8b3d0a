//! Prints rows as text or JSON. They come from the files inspected, so everything is escaped.

use std::io::{self, BufWriter, Write};

use callscope_probe::Row;
use callscope_report::{escape, json_string};
use serde_json::{Value, json};

use crate::output::{Destination, Writer};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[value(alias = "text")]
    Tree,
    Json,
}

pub struct Printer {
    pub format: Format,
    out: BufWriter<Writer>,
}

impl Printer {
    pub fn new(format: Format, destination: &Destination) -> anyhow::Result<Printer> {
        Ok(Printer { format, out: BufWriter::new(destination.open()?.0) })
    }

    pub fn text(&mut self, line: &str) -> io::Result<()> {
        writeln!(self.out, "{}", escape(line.trim_end()))
    }

    /// Prints an object without its null fields.
    pub fn json(&mut self, mut object: Value) -> io::Result<()> {
        if let Some(fields) = object.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        let mut line = Vec::new();
        write_json(&mut line, &object);
        line.push(b'\n');
        self.out.write_all(&line)
    }

    /// A row of `list` or `explain`, in JSON.
    pub fn json_row(&mut self, row: &Row, with_notes: bool) -> io::Result<()> {
        let refusal = row.refusal.as_ref();
        self.json(json!({
            "function": row.function,
            "object": row.object,
            "probeable": refusal.is_none(),
            "signature": row.signature,
            "file": row.file.as_deref(),
            "line": row.line,
            "inlined": row.inlined,
            "address": row.address.map(|address| format!("{address:#x}")),
            "reason": refusal.map(|refusal| refusal.reason.word()),
            "message": refusal.map(|refusal| &refusal.message),
            "remedy": refusal.map(|refusal| &refusal.remedy),
            "notes": with_notes.then_some(&row.notes),
        }))
    }

    /// Prints cells in columns. The last is not padded.
    pub fn table(&mut self, rows: &[Vec<String>]) -> io::Result<()> {
        /// One long C++ name should not push every other line off the screen.
        const WIDEST: usize = 48;
        let width = |column: usize| {
            let widths = rows.iter().filter_map(|row| Some(row.get(column)?.chars().count()));
            widths.filter(|width| *width <= WIDEST).max().unwrap_or(0)
        };
        let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
        for row in rows {
            let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}"));
            self.text(&cells.collect::<Vec<_>>().join("  "))?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// serde_json would let C1 controls through to a terminal.
fn write_json(out: &mut Vec<u8>, value: &Value) {
    let mut join = |open, close, items: Vec<(Option<&String>, &Value)>| {
        out.push(open);
        for (index, (key, item)) in items.into_iter().enumerate() {
            out.extend((index > 0).then_some(b','));
            if let Some(key) = key {
                json_string(out, key);
                out.push(b':');
            }
            write_json(out, item);
        }
        out.push(close);
    };
    match value {
        Value::Object(fields) => {
            join(b'{', b'}', fields.iter().map(|(key, item)| (Some(key), item)).collect())
        }
        Value::Array(items) => join(b'[', b']', items.iter().map(|item| (None, item)).collect()),
        Value::String(text) => json_string(out, text),
        other => out.extend(other.to_string().bytes()),
    }
}

/// `file:line`, with the file's name only.
pub fn place(row: &Row) -> String {
    let file = row.file.as_deref().and_then(|file| file.rsplit('/').next());
    file.zip(row.line).map(|(file, line)| format!("{file}:{line}")).unwrap_or_default()
}
