//! `callscope sets`: lists the probe sets of a running trace.

use std::io::{self, Write};
use std::process::ExitCode;

use crate::control;

/// List the probe sets of a running trace, and which are on
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  callscope sets --name server")]
pub struct Args {
    /// The --name that the trace was given
    #[arg(long)]
    name: String,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    io::stdout().write_all(control::list(&args.name)?.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}
