//! The command line: one variant for each module of `commands`.

use std::process::ExitCode;

use crate::commands;

/// Shows what a program ran, with which values, and how long it took
#[derive(clap::Parser)]
#[command(name = "callscope", version, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Say what callscope is doing and why, on standard error
    #[arg(short, long, global = true, display_order = 900)]
    pub verbose: bool,
}

macro_rules! commands {
    ($($variant:ident => $module:ident,)*) => {
        #[derive(clap::Subcommand)]
        pub enum Command {
            $($variant(Box<commands::$module::Args>),)*
        }

        impl Command {
            pub fn run(self) -> anyhow::Result<ExitCode> {
                match self {
                    $(Command::$variant(args) => commands::$module::run(*args),)*
                }
            }
        }
    };
}

commands! {
    Trace => trace,
    Record => record,
    Top => top,
    Replay => replay,
    Report => report,
    Why => why,
    Diff => diff,
    Stacks => stacks,
    View => view,
    Doctor => doctor,
    Export => export,
    List => list,
    Lines => lines,
    Vars => vars,
    Explain => explain,
    Enable => enable,
    Disable => disable,
    Sets => sets,
    Completions => completions,
    Man => man,
}
