//! `callscope vars`: the variables that can be read at a place.

use std::process::ExitCode;

use callscope_probe::{Row, Spec, VarKind, VarRow};
use serde_json::json;

use crate::query::{Format, Query};

/// Show the variables that can be read at a place
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  callscope vars server.c:214 -x ./server
  callscope vars 'parse%return' -x ./server
  callscope vars kernel:ext4_symlink:18")]
pub struct Args {
    probe: Spec,

    #[command(flatten)]
    query: Query,
}

pub fn run(Args { probe, query }: Args) -> anyhow::Result<ExitCode> {
    let (subject, mut printer) = query.open()?;
    let places = by_source_line(subject.variables(&probe)?, &probe);
    for (row, variables) in &places {
        match printer.format {
            Format::Json => variables.iter().try_for_each(|it| printer.json(to_json(row, it)))?,
            Format::Tree => {
                printer.text(&format!("{} {}", row.function, crate::query::place(row)))?;
                printer.table(&variables.iter().map(cells).collect::<Vec<_>>())?;
                if variables.is_empty() {
                    printer.text("  no variables")?;
                }
            }
        }
    }
    printer.finish()?;
    Ok(ExitCode::SUCCESS)
}

/// Joins the compiled copies of each place. A function's real calls stand for its inlined ones.
fn by_source_line(mut places: Vec<(Row, Vec<VarRow>)>, spec: &Spec) -> Vec<(Row, Vec<VarRow>)> {
    if spec.is_call() && places.iter().any(|(row, _)| !row.inlined) {
        places.retain(|(row, _)| !row.inlined);
    }
    // The kernel's row for an inlined call has the line of the call.
    let key = |row: &Row| {
        let line = (!(spec.is_call() && row.inlined)).then(|| (row.file.clone(), row.line));
        (row.object.clone(), row.function.clone(), line)
    };
    places.sort_by_cached_key(|(row, _)| key(row));
    let join = |copies: &[(Row, Vec<VarRow>)]| {
        (copies[0].0.clone(), VarRow::merge(copies.iter().flat_map(|(_, variables)| variables)))
    };
    places.chunk_by(|a, b| key(&a.0) == key(&b.0)).map(join).collect()
}

fn kind(variable: &VarRow) -> &'static str {
    match variable.kind {
        VarKind::Parameter => "parameter",
        VarKind::Local => "local",
        VarKind::Result => "result",
    }
}

fn to_json(place: &Row, variable: &VarRow) -> serde_json::Value {
    json!({
        "name": variable.name,
        "type": variable.type_name,
        "available": variable.unavailable.is_none(),
        "why": variable.unavailable,
        "kind": kind(variable),
        "function": place.function,
        "file": place.file.as_deref(),
        "line": place.line,
    })
}

fn cells(variable: &VarRow) -> Vec<String> {
    let state = variable.unavailable.as_ref().map(|why| format!("unavailable: {why}"));
    let name = format!("  {}", variable.name);
    vec![name, variable.type_name.clone(), kind(variable).to_owned(), state.unwrap_or_default()]
}
