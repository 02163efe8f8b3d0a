//! `callscope diff`: where two recordings part.

use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::thread;

use anyhow::{Context, Result};
use callscope_report::count_text;
use callscope_report::diff::{Comparison, Noise, Recorder, Run};

use crate::output::{Destination, TextOrJson};
use crate::reading::{Filters, warn_of_loss};
use crate::say;

/// As for `diff` and `cmp`.
const RUNS_DIFFER: u8 = 1;

/// Show where a bad run leaves a good one, in its values and in its flow
#[derive(clap::Args)]
#[command(after_help = "\
Addresses, process ids and times are not differences. The exit status is 0 if there are none, and 1
if there are.

Examples:
  callscope diff good.callscope bad.callscope
  callscope diff good.callscope bad.callscope --noise good2.callscope
  callscope diff good.callscope bad.callscope -t handle_request -e 'mem*'")]
pub struct Args {
    /// A recording of a run that worked
    good: PathBuf,

    /// A recording of a run that did not
    bad: PathBuf,

    /// A second good recording. What differs between the two good ones is left out
    #[arg(long, value_name = "GOOD2")]
    noise: Option<PathBuf>,

    /// Print only the first N differences
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1000)]
    limit: usize,

    /// Text, or a JSON object for each difference
    #[arg(long, default_value = "text")]
    format: TextOrJson,

    #[command(flatten)]
    destination: Destination,

    /// Do not start a pager at a terminal
    #[arg(long)]
    no_pager: bool,

    #[command(flatten)]
    filters: Filters,
}

pub fn run(args: Args) -> Result<ExitCode> {
    for path in [&args.good, &args.bad].into_iter().chain(&args.noise) {
        args.destination.spare(path)?;
    }
    let (good, bad) = thread::scope(|scope| -> Result<_> {
        let bad = thread::Builder::new().spawn_scoped(scope, || args.read(&args.bad, false));
        let bad = bad.context("cannot start a thread")?;
        let good = args.read(&args.good, true)?;
        Ok((good, bad.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?))
    })?;
    let noise = match &args.noise {
        Some(path) => Noise::between(&good, &args.read(path, true)?)?,
        None => Noise::default(),
    };
    let comparison = Comparison::new(&good, &bad, &noise, args.limit)?;

    let (writer, style) =
        args.destination.open_paged(&args.good, !args.no_pager && comparison.count > 0)?;
    let mut writer = BufWriter::new(writer);
    let written = match args.format {
        TextOrJson::Text => comparison.write_text(&mut writer, style),
        TextOrJson::Json => comparison.write_json(&mut writer),
    };
    // This waits for any pager.
    drop(writer);
    match written {
        Ok(()) => say(totals(&comparison)),
        // The reader has seen enough, and the runs differ all the same.
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {}
        Err(error) => return Err(error.into()),
    }
    Ok(if comparison.count == 0 { ExitCode::SUCCESS } else { RUNS_DIFFER.into() })
}

impl Args {
    fn read(&self, path: &Path, progress: bool) -> Result<Run> {
        let reading = self.filters.open(path, &[])?;
        let mut recorder = Recorder::new()?;
        let summary = reading.read(&mut recorder, progress)?;
        warn_of_loss(path, &summary, "some differences may be only that");
        Ok(recorder.into_run())
    }
}

fn totals(comparison: &Comparison<'_>) -> String {
    let mut text = count_text(comparison.count, "difference");
    if (comparison.kept() as u64) < comparison.count {
        text += &format!(", {} of them listed (see --limit)", comparison.kept());
    }
    if comparison.ignored > 0 {
        text += &format!("; {} left out as noise", comparison.ignored);
    }
    text
}
