//! `callscope record`: writes a recording.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use callscope_model::{Consumer, Item, Nanos, Summary};
use callscope_recording::{Destination, Writer};
use callscope_report::summary_text;
use callscope_sys::clock;
use callscope_tree::Pruner;

use super::catch_up::CatchUp;
use crate::say;
use crate::session::{self, Options, Output};

/// Write a recording, to replay, report on, view or export later
#[derive(clap::Args)]
#[command(
    override_usage = "callscope record [PROBE]... [OPTIONS] <-- COMMAND [ARG]... | -p PID | -a>"
)]
#[command(after_help = "\
Examples:
  callscope record -- ./app input.txt
  callscope record -o slow.callscope -t handle_request -p 4242 --duration 10s
  callscope record --last 64M -- ./crashes-after-an-hour")]
pub struct Args {
    #[command(flatten)]
    options: Options,

    /// The recording to write, or - for standard output
    #[arg(short, long, value_name = "FILE", default_value = crate::reading::DEFAULT_RECORDING)]
    output: PathBuf,
}

pub fn run(Args { options, output }: Args) -> Result<ExitCode> {
    let filter = options.deferred().filter()?;
    let open = || {
        let mut writer =
            if output == *"-" { to_standard_output()? } else { Writer::create(&output)? };
        if let Some(bytes) = options.last {
            writer = writer.keeping_last(bytes);
        }
        let pruner = Pruner::new(writer, filter);
        Ok(Recorder { pruner, catch_up: CatchUp::default(), summary: Summary::default() })
    };
    session::run(&options, open, |summary| {
        say(format_args!("recorded {}: {}", output.display(), summary_text(&summary)))
    })
}

/// Takes standard output for the recording. A command that is launched later writes its own output
/// to standard error, where it cannot get among the blocks.
fn to_standard_output() -> Result<Writer> {
    ensure!(
        !io::stdout().is_terminal(),
        "a recording is not text: name a file with -o, or use a pipe"
    );
    let file = io::stdout().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdout(io::stderr())?;
    Ok(Writer::new(Destination::from_file(file.into()), Path::new("standard output")))
}

/// A recording, and the totals of what went into it.
struct Recorder {
    pruner: Pruner<Writer>,
    catch_up: CatchUp,
    summary: Summary,
}

impl Consumer for Recorder {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        match &item {
            Item::Lost { count, .. } => self.summary.lost += count,
            Item::Skipped(refusal) => self.summary.skipped.push(refusal.clone()),
            Item::Crashed(crash) => self.summary.crashes.push(crash.clone()),
            Item::Finish(finish) => self.summary.probed = finish.probed,
            _ => {}
        }
        self.pruner.accept(item)
    }

    fn flush(&mut self) -> io::Result<()> {
        if let Some(time) = self.catch_up.due() {
            self.pruner.catch_up(time)?;
        }
        self.pruner.flush()
    }
}

impl Output for Recorder {
    fn consumer(&mut self) -> &mut dyn Consumer {
        self
    }

    fn started(&mut self, _: u64) -> Result<()> {
        Ok(self.pruner.out().started()?)
    }

    fn dump(&mut self) -> Result<()> {
        self.pruner.release()?;
        Ok(self.pruner.out().dump(Nanos(clock::now_ns()))?)
    }

    fn close(self) -> Result<Summary> {
        let writer = self.pruner.finish()?;
        let calls = writer.calls();
        writer.close_for_exit()?;
        Ok(Summary { calls, ..self.summary })
    }
}
