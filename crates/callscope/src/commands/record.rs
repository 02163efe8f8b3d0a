//! `callscope record`: writes a recording.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use callscope_model::{Consumer, Item, Summary};
use callscope_recording::Writer;
use callscope_report::summary_text;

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

    /// The recording to write
    #[arg(short, long, value_name = "FILE", default_value = crate::reading::DEFAULT_RECORDING)]
    output: PathBuf,
}

pub fn run(Args { options, output }: Args) -> Result<ExitCode> {
    let open = || {
        let writer = options
            .last
            .map_or_else(|| Writer::create(&output), |bytes| Writer::flight(&output, bytes))?;
        Ok(Recorder { writer, summary: Summary::default() })
    };
    session::run(&options, open, |summary| {
        say(format_args!("recorded {}: {}", output.display(), summary_text(&summary)))
    })
}

/// A recording, and the totals of what went into it.
struct Recorder {
    writer: Writer,
    summary: Summary,
}

impl Consumer for Recorder {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        match &item {
            Item::Lost { count, .. } => self.summary.lost += count,
            Item::Skipped(refusal) => self.summary.skipped.push(refusal.clone()),
            Item::Finish(finish) => self.summary.probed = finish.probed,
            _ => {}
        }
        self.writer.accept(item)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

impl Output for Recorder {
    fn consumer(&mut self) -> &mut dyn Consumer {
        self
    }

    fn started(&mut self, _: u64) -> Result<()> {
        Ok(self.writer.started()?)
    }

    fn dump(&mut self) -> Result<()> {
        Ok(self.writer.dump()?)
    }

    fn close(self) -> Result<Summary> {
        let calls = self.writer.calls();
        self.writer.close()?;
        Ok(Summary { calls, ..self.summary })
    }
}
