//! `callscope man`: writes the man pages.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;

use crate::cli::Cli;

/// Write a man page for each command
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  callscope man ~/.local/share/man/man1")]
pub struct Args {
    /// Where to put them. It is created if need be
    folder: PathBuf,
}

pub fn run(Args { folder }: Args) -> anyhow::Result<ExitCode> {
    std::fs::create_dir_all(&folder)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), &folder))
        .with_context(|| format!("cannot write {}", folder.display()))?;
    Ok(ExitCode::SUCCESS)
}
