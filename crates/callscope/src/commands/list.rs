//! `callscope list`: the functions that probes match.

use std::process::ExitCode;

use callscope_model::Reason;
use callscope_probe::{Row, Spec};

use crate::query::{Format, Query, place};

/// Show what probes match, the signatures, and whether each can be probed
#[derive(clap::Args)]
#[command(after_help = "\
Exits 1 if a probe matches nothing.

Examples:
  callscope list 'parse_*' -x ./prog
  callscope list 'libc.so*!str*' -p 1234
  callscope list 'kernel:ext4!*link*' 'tracepoint:sched:*'")]
pub struct Args {
    #[arg(value_name = "PROBE", required = true)]
    probes: Vec<Spec>,

    #[command(flatten)]
    query: Query,
}

pub fn run(Args { probes, query }: Args) -> anyhow::Result<ExitCode> {
    let (subject, mut printer) = query.open()?;
    let mut rows = Vec::new();
    for spec in &probes {
        rows.extend(one_row_a_function(subject.rows(spec, false)));
    }
    match printer.format {
        Format::Json => rows.iter().try_for_each(|row| printer.json_row(row, false))?,
        Format::Tree => {
            let heading = ["OBJECT", "SOURCE", "FUNCTION"].map(String::from).into();
            printer
                .table(&[heading].into_iter().chain(rows.iter().map(cells)).collect::<Vec<_>>())?;
        }
    }
    printer.finish()?;
    let is_missing =
        |row: &Row| row.refusal.as_ref().is_some_and(|it| it.reason == Reason::NotFound);
    Ok(u8::from(rows.iter().any(is_missing)).into())
}

/// Leaves one row for all the inlined copies of a function or a line: one that can be probed, if
/// any can.
fn one_row_a_function(rows: Vec<Row>) -> Vec<Row> {
    let (mut inlined, mut rows): (Vec<_>, Vec<_>) = rows.into_iter().partition(|row| row.inlined);
    let key = |row: &Row| (row.object.clone(), row.function.clone(), row.file.clone(), row.line);
    inlined.sort_by_cached_key(|row| (key(row), row.refusal.is_some()));
    inlined.dedup_by_key(|row| key(row));
    rows.append(&mut inlined);
    rows
}

fn cells(row: &Row) -> Vec<String> {
    let mut text = row.signature.clone().unwrap_or_else(|| row.function.clone());
    if row.inlined {
        text.push_str("  [inlined]");
    }
    if let Some(refusal) = &row.refusal {
        text += &format!("  [{}: {}; {}]", refusal.reason.word(), refusal.message, refusal.remedy);
    }
    vec![row.object.clone(), place(row), text]
}
