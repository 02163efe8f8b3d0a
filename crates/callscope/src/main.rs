//! The `callscope` command.

mod cache;
mod cli;
mod commands;
mod control;
mod output;
mod pager;
mod query;
mod reading;
mod rules;
mod session;
mod units;
mod workers;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;

/// The exit status when callscope itself fails, kept apart from those that commands commonly use.
const FAILURE: u8 = 125;

fn main() -> ExitCode {
    callscope_sys::heap::grow_in_large_steps();
    if std::env::args_os().skip(1).eq([callscope_keeper::KEEPER_ARGUMENT]) {
        return if callscope_keeper::serve() { ExitCode::SUCCESS } else { FAILURE.into() };
    }
    #[cfg(feature = "bpf")]
    if let [first, number] = &Vec::from_iter(std::env::args_os().skip(1))[..]
        && first == callscope_bpf::JANITOR_ARGUMENT
        && let Ok(number) = number.to_string_lossy().parse()
    {
        return callscope_bpf::serve_as_janitor(number)
            .map_or(FAILURE.into(), |()| ExitCode::SUCCESS);
    }
    let cli = match cli::Cli::try_parse() {
        Ok(cli) => cli,
        Err(usage) => {
            // If the message cannot be written there is nobody to tell.
            let _ = usage.print();
            if let Some(hint) = cli::hint_for(&usage) {
                say(hint);
            }
            return if usage.use_stderr() { FAILURE.into() } else { ExitCode::SUCCESS };
        }
    };
    if cli.verbose {
        log_to_stderr();
    }
    workers::start().and_then(|()| cli.command.run()).unwrap_or_else(|error| {
        if is_broken_pipe(&error) {
            return ExitCode::SUCCESS;
        }
        say(format_args!("{error:#}"));
        error.downcast_ref::<session::CannotRun>().map_or(FAILURE, |cannot| cannot.status).into()
    })
}

/// Shows the log of callscope's own crates, each line with the time since the start.
fn log_to_stderr() {
    let start = Instant::now();
    env_logger::Builder::new()
        .filter_module("callscope", log::LevelFilter::Debug)
        .format(move |out, record| {
            writeln!(out, "callscope: [{:.3}] {}", start.elapsed().as_secs_f64(), record.args())
        })
        .init();
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

/// Tells the user something on standard error, which may be closed.
fn say(message: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("callscope: {message}\n").as_bytes());
}
