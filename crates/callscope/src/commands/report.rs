//! `callscope report`: statistics for each function of a recording.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use callscope_model::{Nanos, ProbeCost, Summary};
use callscope_probe::Spec;
use callscope_report::duration_text;
use callscope_report::profile::{Grouping, Profile, Row};
use callscope_report::stacks::{Merger, Stacks};

use super::table::{Format, RootChoice, TableArgs, check_keys};
use crate::output::Destination;
use crate::reading::{Input, Reading, warn_of_loss};

/// What the rows of `--by` may take. Most sets of values need about a kilobyte.
const MAX_ROW_BYTES: usize = 1 << 30;

/// Print a row for each function: calls, total and self time, and percentiles
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  callscope report --sort self --top 20
  callscope report trace.callscope handle --by command --hist
  callscope report --callers malloc
  callscope report --tree
  callscope report after.callscope --diff before.callscope")]
pub struct Args {
    #[command(flatten)]
    input: Input,

    #[command(flatten)]
    table: TableArgs,

    /// Count only this function's calls, in a row for each of its callers
    #[arg(long, value_name = "FUNCTION")]
    callers: Option<Spec>,

    /// Count only the calls that this function makes
    #[arg(long, value_name = "FUNCTION", conflicts_with = "callers")]
    callees: Option<Spec>,

    /// Show what has changed since this earlier recording, largest changes first
    #[arg(long, value_name = "EARLIER")]
    diff: Option<PathBuf>,

    /// Print the call tree, with the calls that have the same callers merged
    #[arg(long, conflicts_with_all = ["by", "hist", "sort", "top", "callers", "callees", "diff"])]
    tree: bool,

    /// What the stacks of --tree begin with
    #[arg(long, value_name = "FRAME", default_value = "auto", requires = "tree")]
    root: RootChoice,

    #[command(flatten)]
    destination: Destination,

    /// Do not start a pager at a terminal
    #[arg(long)]
    no_pager: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    args.table.check()?;
    if args.tree {
        args.print_tree()?;
    } else {
        args.print_table()?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn print_table(&self) -> Result<()> {
        if let Some(earlier) = &self.diff {
            self.destination.spare(earlier)?;
        }
        let (rows, summary) = self.profile(&self.input.file)?;
        let earlier = self.diff.as_ref().map(|path| self.profile(path)).transpose()?;
        let (mut writer, style) = self.destination.open_paged(&self.input.file, !self.no_pager)?;
        let notes = notes_on(&rows, summary.probe_cost);
        writer.write_all(&self.table.render(rows, earlier.map(|(rows, _)| rows), style))?;
        if self.table.format == Format::Text && !notes.is_empty() {
            write!(writer, "\n{notes}")?;
        }
        Ok(())
    }

    fn print_tree(&self) -> Result<()> {
        let format = self.table.format;
        ensure!(format != Format::Csv, "CSV has no room for --tree: use --format json");
        let reading = self.input.open(&self.input.file)?;
        let (writer, style) = self.destination.open_paged(&self.input.file, !self.no_pager)?;
        let mut writer = BufWriter::new(writer);
        let print = move |stacks: &Stacks| match format {
            Format::Json => stacks.write_json(&mut writer),
            _ => stacks.write_text(&mut writer, style),
        };
        let summary = reading.read(Merger::new(self.root.into(), print), !style.watched)?;
        warn_of_loss(&self.input.file, &summary, "its figures are incomplete");
        Ok(())
    }

    fn profile(&self, path: &Path) -> Result<(Vec<Row>, Summary)> {
        let mut reading = self.input.open(path)?;
        let mut profile =
            Profile::new(self.grouping(&mut reading)?).by(&self.table.by, MAX_ROW_BYTES);
        let summary = reading.read(&mut profile, true)?;
        check_keys(&profile)?;
        let rows = profile.rows();
        self.table.check_sort(rows.iter().all(|row| row.has_scheduling))?;
        warn_of_loss(path, &summary, "its figures are incomplete");
        Ok((rows, summary))
    }

    fn grouping(&self, reading: &mut Reading) -> Result<Grouping> {
        Ok(match (&self.callers, &self.callees) {
            (Some(spec), _) => Grouping::CallersOf(reading.function_test(spec, "--callers")?),
            (None, Some(spec)) => Grouping::CalleesOf(reading.function_test(spec, "--callees")?),
            (None, None) => Grouping::Functions,
        })
    }
}

/// The lines that go under a table.
fn notes_on(rows: &[Row], cost: ProbeCost) -> String {
    let mut notes = String::new();
    if cost.call != Nanos(0) {
        let call = duration_text(cost.call.0);
        notes +=
            &format!("Probes add about {call} to each user call, and these times include that.\n");
        if cost.reading != Nanos(0) {
            let reading = duration_text(cost.reading.0);
            notes += &format!(
                "A probe that reads memory, as for a string, adds about {reading} more.\n"
            );
        }
    }
    if rows.iter().any(|row| row.is_partial) {
        notes += "A partial row lacks the calls that came after --budget took out its probes.\n";
    }
    notes
}
