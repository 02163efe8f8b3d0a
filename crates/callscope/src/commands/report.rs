//! `callscope report`: statistics for each function of a recording.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::ensure;
use callscope_model::Summary;
use callscope_probe::Spec;
use callscope_report::profile::{Column, Grouping, Profile, Row, Table};
use callscope_report::{count_text, duration_text};
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::output::Destination;
use crate::reading::{Input, Reading};
use crate::say;

/// Print a row for each function: calls, total and self time, and percentiles
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  callscope report --sort self --top 20
  callscope report --callers malloc
  callscope report after.callscope --diff before.callscope")]
pub struct Args {
    #[command(flatten)]
    input: Input,

    /// The column to sort by, largest first
    #[arg(short, long, value_name = "COLUMN", default_value = "total")]
    #[arg(value_parser = PossibleValuesParser::new(Column::NAMES).try_map(|name| name.parse::<Column>()))]
    sort: Column,

    /// Print only the first N rows
    #[arg(short = 'n', long, value_name = "N")]
    top: Option<usize>,

    /// Count only this function's calls, in a row for each of its callers
    #[arg(long, value_name = "FUNCTION")]
    callers: Option<Spec>,

    /// Count only the calls that this function makes
    #[arg(long, value_name = "FUNCTION", conflicts_with = "callers")]
    callees: Option<Spec>,

    /// Show what has changed since this earlier recording, largest changes first
    #[arg(long, value_name = "EARLIER")]
    diff: Option<PathBuf>,

    /// A table, or a JSON object a line
    #[arg(long, default_value = "text")]
    format: Format,

    #[command(flatten)]
    destination: Destination,

    /// Do not start a pager at a terminal
    #[arg(long)]
    no_pager: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    #[value(alias = "tree")]
    Text,
    Json,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.diff.iter().try_for_each(|earlier| args.destination.spare(earlier))?;
    let (rows, summary) = args.profile(&args.input.file)?;
    let mut table = match &args.diff {
        Some(earlier) => Table::comparing(rows, args.profile(earlier)?.0),
        None => Table::new(rows),
    };
    table.rank(args.sort, args.top.unwrap_or(usize::MAX));
    let (mut writer, style) = args.destination.open_paged(&args.input.file, !args.no_pager)?;
    if args.format == Format::Json {
        writer.write_all(&table.json())?;
    } else {
        writer.write_all(&table.text(style))?;
        if summary.probe_cost.0 != 0 {
            let cost = duration_text(summary.probe_cost.0);
            writeln!(
                writer,
                "\nProbes add about {cost} to each user call, and these times include that."
            )?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn profile(&self, path: &Path) -> anyhow::Result<(Vec<Row>, Summary)> {
        let mut reading = self.input.open(path)?;
        let mut profile = Profile::new(self.grouping(&mut reading)?);
        let summary = reading.read(&mut profile, true)?;
        if summary.lost != 0 {
            let lost = count_text(summary.lost, "event");
            say(format_args!("{} lacks {lost}, so its figures are incomplete", path.display()));
        }
        Ok((profile.into_rows(), summary))
    }

    fn grouping(&self, reading: &mut Reading) -> anyhow::Result<Grouping> {
        let Some(spec) = self.callers.as_ref().or(self.callees.as_ref()) else {
            return Ok(Grouping::Functions);
        };
        ensure!(!spec.reads_values(), "'{spec}': --callers and --callees take only a function");
        let test = reading.rule(spec)?.matches;
        Ok(if self.callers.is_some() {
            Grouping::CallersOf(test)
        } else {
            Grouping::CalleesOf(test)
        })
    }
}
