//! `callscope explain`: how a probe would be placed, or why it cannot be.

use std::io;
use std::process::ExitCode;

use callscope_probe::{Row, Spec};

use crate::query::{Format, Printer, Query, place};

/// Show how a probe would be placed, or why it cannot be
#[derive(clap::Args)]
#[command(after_help = "\
Exits 1 if the probe cannot be placed.

Examples:
  callscope explain 'server.c:214 req->size' -x ./server
  callscope explain kernel:d_inode")]
pub struct Args {
    probe: Spec,

    #[command(flatten)]
    query: Query,
}

pub fn run(Args { probe, query }: Args) -> anyhow::Result<ExitCode> {
    let (subject, mut printer) = query.open()?;
    let rows = subject.rows(&probe, true);
    for (index, row) in rows.iter().enumerate() {
        match printer.format {
            Format::Json => printer.json_row(row, true)?,
            Format::Tree if index == 0 => describe(&mut printer, row)?,
            Format::Tree => printer.text("").and_then(|()| describe(&mut printer, row))?,
        }
    }
    printer.finish()?;
    Ok(u8::from(rows.iter().all(|row| row.refusal.is_some())).into())
}

fn describe(printer: &mut Printer, row: &Row) -> io::Result<()> {
    let whereabouts = [row.object.clone(), place(row)];
    let whereabouts: Vec<_> = whereabouts.into_iter().filter(|part| !part.is_empty()).collect();
    let verdict = match &row.refusal {
        Some(refusal) => format!("cannot be probed: {}", refusal.reason.word()),
        None if row.inlined => "can be probed, as a hit".to_owned(),
        None => "can be probed".to_owned(),
    };
    match whereabouts.is_empty() {
        true => printer.text(&format!("{} {verdict}", row.function))?,
        false => {
            printer.text(&format!("{} ({}) {verdict}", row.function, whereabouts.join(", ")))?
        }
    }
    let reasons = row
        .refusal
        .iter()
        .flat_map(|it| [format!("why: {}", it.message), format!("next: {}", it.remedy)]);
    let mut details = row.signature.iter().cloned().chain(reasons).chain(row.notes.iter().cloned());
    details.try_for_each(|detail| printer.text(&format!("  {detail}")))
}
