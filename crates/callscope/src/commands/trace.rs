//! `callscope trace`: prints calls as they happen.

use std::process::ExitCode;

use anyhow::Result;
use callscope_model::{Consumer, Summary};
use callscope_recording::{Reader, Writer};
use callscope_report::{Format, summary_text};
use callscope_tree::{Builder, Filter, Sink};

use crate::output::OutputArgs;
use crate::say;
use crate::session::{self, Options, Output};

/// Print calls as they happen
#[derive(clap::Args)]
#[command(
    override_usage = "callscope trace [PROBE]... [OPTIONS] <-- COMMAND [ARG]... | -p PID | -a>"
)]
#[command(after_help = "\
Examples:
  callscope trace -- ./fib 3
  callscope trace -t handle_request -D 3 -- ./server
  callscope trace 'server.c:214 $vars if req->size > 4096' -p 4242
  callscope trace -t main 'kernel:ext4!*' -- ls /mnt
  callscope trace syscall:openat syscall:read -- cat /etc/hostname")]
pub struct Args {
    #[command(flatten)]
    options: Options,

    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(Args { options, output }: Args) -> Result<ExitCode> {
    let is_json = output.format == Format::Json;
    let finish = move |summary: Summary| {
        if !is_json {
            say(summary_text(&summary));
        }
    };
    match options.last {
        None => session::run(
            &options,
            || Ok(Live(Builder::new(output.printer()?, Filter::default()))),
            finish,
        ),
        Some(bytes) => session::run(&options, || Flight::new(output.printer()?, bytes), finish),
    }
}

/// Prints as the records come.
struct Live(Builder<Box<dyn Sink>>);

impl Output for Live {
    fn consumer(&mut self) -> &mut dyn Consumer {
        &mut self.0
    }

    fn close(self) -> Result<Summary> {
        Ok(self.0.finish()?)
    }
}

/// Keeps the newest records in a temporary flight recording, and prints that when asked.
struct Flight {
    writer: Writer,
    folder: tempfile::TempDir,
    printer: Box<dyn Sink>,
}

impl Flight {
    const FILE: &str = "flight.callscope";

    fn new(printer: Box<dyn Sink>, bytes: u64) -> Result<Flight> {
        let folder = tempfile::tempdir()?;
        Ok(Flight {
            writer: Writer::flight(&folder.path().join(Self::FILE), bytes)?,
            folder,
            printer,
        })
    }

    fn print(&mut self) -> Result<Summary> {
        self.writer.dump()?;
        let mut builder = Builder::new(&mut self.printer, Filter::default());
        Reader::open(&self.folder.path().join(Self::FILE))?.replay(&mut builder)?;
        Ok(builder.finish()?)
    }
}

impl Output for Flight {
    fn consumer(&mut self) -> &mut dyn Consumer {
        &mut self.writer
    }

    fn dump(&mut self) -> Result<()> {
        self.print().map(drop)
    }

    fn close(mut self) -> Result<Summary> {
        self.print()
    }
}
