//! `callscope disable`: takes probe sets out of a running trace.

use std::process::ExitCode;

use super::enable::Switch;

/// Switch probe sets off in a running trace
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  callscope disable locks --name server")]
pub struct Args {
    #[command(flatten)]
    switch: Switch,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.switch.turn(false)
}
