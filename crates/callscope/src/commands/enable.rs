//! `callscope enable`: switches probe sets on in a running trace.

use std::process::ExitCode;

use crate::{control, say};

/// Switch probe sets on in a running trace
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  callscope trace --probes debug.toml --only '' --name server -p 4242 &
  callscope enable requests locks --name server")]
pub struct Args {
    #[command(flatten)]
    switch: Switch,
}

#[derive(clap::Args)]
pub struct Switch {
    /// Sets of the trace's probes file
    #[arg(value_name = "SET", required = true, value_delimiter = ',')]
    sets: Vec<String>,

    /// The --name that the trace was given
    #[arg(long)]
    name: String,
}

impl Switch {
    /// Returns once the change is in force.
    pub fn turn(&self, on: bool) -> anyhow::Result<ExitCode> {
        control::switch(&self.name, on, &self.sets)?.lines().for_each(say);
        Ok(ExitCode::SUCCESS)
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.switch.turn(true)
}
