//! `callscope record`: writes a recording.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use callscope_model::{Consumer, Item, Record, Role, Summary};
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
    #[arg(short, long, value_name = "FILE", default_value = "trace.callscope")]
    output: PathBuf,
}

pub fn run(Args { options, output }: Args) -> Result<ExitCode> {
    let open = || {
        let writer = options
            .last
            .map_or_else(|| Writer::create(&output), |bytes| Writer::flight(&output, bytes))?;
        Ok(Recorder { writer, summary: Summary::default(), begins_call: Vec::new() })
    };
    session::run(&options, open, |summary| {
        say(format_args!("recorded {}: {}", output.display(), summary_text(&summary)))
    })
}

/// A recording, and the totals of what went into it.
struct Recorder {
    writer: Writer,
    summary: Summary,
    /// By site id.
    begins_call: Vec<bool>,
}

impl Consumer for Recorder {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        match &item {
            Item::Site(site) => {
                let index = site.id.0 as usize;
                self.begins_call.resize(self.begins_call.len().max(index + 1), false);
                self.begins_call[index] = matches!(site.role, Role::Entry | Role::LibraryCall);
            }
            Item::Records { words, .. } => {
                let is_call = |record: &Record<'_>| {
                    self.begins_call.get(record.site().0 as usize) == Some(&true)
                };
                self.summary.calls += Record::all(words).filter(is_call).count() as u64;
            }
            Item::Repeat { site, .. } if self.begins_call.get(site.0 as usize) == Some(&true) => {
                self.summary.calls = self.summary.calls.saturating_sub(1);
            }
            Item::Lost { count, .. } => self.summary.lost += count,
            Item::Skipped(refusal) => self.summary.skipped.push(refusal.clone()),
            Item::Finish { probed, .. } => self.summary.probed = *probed,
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
        self.writer.close()?;
        Ok(self.summary)
    }
}
