//! `callscope view`: browses a recording in the terminal.

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::ensure;
use callscope_view::Selected;

use crate::reading::Input;

/// Browse a recording's call tree in the terminal
#[derive(clap::Args)]
#[command(after_help = "Press ? for the keys, and q to quit.")]
pub struct Args {
    #[command(flatten)]
    input: Input,
}

pub fn run(Args { input }: Args) -> anyhow::Result<ExitCode> {
    let reading = input.open(&input.file)?;
    ensure!(
        io::stdout().is_terminal(),
        "view needs a terminal; `callscope replay` prints the tree"
    );
    let title = input.file.display().to_string();
    match reading.into_whole() {
        Ok(reader) => callscope_view::run(reader, &title)?,
        Err(filtered) => {
            let selected = Selected::collect(|sink| filtered.read(sink, true).map(drop))?;
            callscope_view::run_selected(selected, &title)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
