//! `callscope view`: browses a recording in the terminal.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;
use callscope_recording::Reader;

use crate::reading::DEFAULT_RECORDING;

/// Browse a recording's call tree in the terminal
#[derive(clap::Args)]
#[command(after_help = "Press ? for the keys, and q to quit.")]
pub struct Args {
    /// The recording
    #[arg(default_value = DEFAULT_RECORDING)]
    file: PathBuf,
}

pub fn run(Args { file }: Args) -> anyhow::Result<ExitCode> {
    let reader = Reader::open(&file)?;
    ensure!(
        io::stdout().is_terminal(),
        "view needs a terminal; `callscope replay` prints the tree"
    );
    callscope_view::run(reader, &file.display().to_string())?;
    Ok(ExitCode::SUCCESS)
}
