//! `callscope replay`: prints a recording.

use std::process::ExitCode;

use callscope_report::{Format, summary_text};

use crate::output::OutputArgs;
use crate::reading::Input;
use crate::say;

/// Print a recording, exactly as `trace` would have
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  callscope replay -t handle_request -D 3
  callscope replay --min-time 1ms --since 2s --until 3s
  callscope replay --errors
  callscope replay app.callscope 'parse_* if length > 4096'")]
pub struct Args {
    #[command(flatten)]
    input: Input,

    #[command(flatten)]
    output: OutputArgs,

    /// Do not start a pager at a terminal
    #[arg(long)]
    no_pager: bool,
}

pub fn run(Args { input, output, no_pager }: Args) -> anyhow::Result<ExitCode> {
    let reading = input.open(&input.file)?;
    let (writer, style) = output.destination.open_paged(&input.file, !no_pager)?;
    let summary = reading.read(output.printer_to(writer, style), !style.watched)?;
    if output.format != Format::Json {
        say(summary_text(&summary));
    }
    Ok(ExitCode::SUCCESS)
}
