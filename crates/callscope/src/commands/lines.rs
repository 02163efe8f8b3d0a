//! `callscope lines`: the lines of a function that can be probed.

use std::io;
use std::process::ExitCode;

use anyhow::bail;
use callscope_probe::{LineRow, Position, Spec};
use serde_json::json;

use crate::query::{Format, Printer, Query};

/// Show the lines of a function that can be probed
#[derive(clap::Args)]
#[command(after_help = "\
A line that can be probed has a number on the left: the LINE of FUNCTION:LINE. The second number
is the LINE of SOURCE:LINE.

Examples:
  callscope lines handle_request -x ./server
  callscope lines server.c:200-240 -x ./server
  callscope lines kernel:ext4_symlink")]
pub struct Args {
    probe: Spec,

    #[command(flatten)]
    query: Query,
}

pub fn run(Args { probe, query }: Args) -> anyhow::Result<ExitCode> {
    let (subject, mut printer) = query.open()?;
    let rows = subject.lines(&probe)?;
    let functions = rows.chunk_by(|_, next| next.offset != 0).map(|rows| narrow(rows, &probe));
    let functions: Vec<_> = functions.filter(|rows| !rows.is_empty()).collect();
    if functions.is_empty() {
        bail!("no function with code has a line at `{probe}`: leave the line out to see them all");
    }
    for rows in functions {
        match printer.format {
            Format::Json => rows.iter().try_for_each(|row| print_json(&mut printer, row))?,
            Format::Tree => print_text(&mut printer, rows)?,
        }
    }
    printer.finish()?;
    Ok(ExitCode::SUCCESS)
}

/// A range shows just its lines. One line shows all of the function that it is in.
fn narrow<'a>(function: &'a [LineRow], spec: &Spec) -> &'a [LineRow] {
    let Position::Lines { first, last } = spec.position else { return function };
    let number = |row: &LineRow| if spec.function.is_some() { row.offset } else { row.line };
    let start = function.partition_point(|row| number(row) < first);
    let within = &function[start..function.partition_point(|row| number(row) <= last)];
    if first == last && !within.is_empty() { function } else { within }
}

fn print_json(printer: &mut Printer, row: &LineRow) -> io::Result<()> {
    let LineRow { function, file, line, offset, probeable, text } = row;
    printer.json(json!({
        "file": &**file,
        "line": line,
        "offset": offset,
        "probeable": probeable,
        "function": function,
        "text": text,
    }))
}

fn print_text(printer: &mut Printer, rows: &[LineRow]) -> io::Result<()> {
    let first = &rows[0];
    let has_source = rows.iter().any(|row| row.text.is_some());
    let remark =
        if has_source { "" } else { " (source not found: give its folder with --debug-dir)" };
    printer.text(&format!(
        "{} at {}:{}{remark}",
        first.function,
        first.file,
        first.line - first.offset
    ))?;
    for row in rows.iter().filter(|row| has_source || row.probeable) {
        let offset = if row.probeable { row.offset.to_string() } else { String::new() };
        let text = expand_tabs(row.text.as_deref().unwrap_or_default());
        printer.text(&format!("{offset:>5} {:>6}  {text}", row.line))?;
    }
    Ok(())
}

fn expand_tabs(line: &str) -> String {
    const TAB_STOP: usize = 8;
    let mut expanded = String::new();
    let mut column = 0;
    for c in line.chars() {
        let (shown, count) = if c == '\t' { (' ', TAB_STOP - column % TAB_STOP) } else { (c, 1) };
        expanded.extend(std::iter::repeat_n(shown, count));
        column += count;
    }
    expanded
}
