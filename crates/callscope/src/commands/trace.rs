//! `callscope trace`: prints calls as they happen.

use std::io;
use std::process::ExitCode;
use std::rc::Rc;

use anyhow::Result;
use callscope_model::{Consumer, Item, Nanos, Summary};
use callscope_probe::Spec;
use callscope_recording::{Reader, Writer};
use callscope_report::{Format, summary_text};
use callscope_sys::clock;
use callscope_tree::{Builder, Filter, Sink};

use super::catch_up::CatchUp;
use crate::output::OutputArgs;
use crate::session::{self, Options, Output};
use crate::{rules, say};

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
  callscope trace --errors -- cat /etc/shadow
  callscope trace syscall:openat syscall:read -- cat /etc/hostname")]
pub struct Args {
    #[command(flatten)]
    options: Options,

    /// Show only calls that failed
    #[arg(long)]
    errors: bool,

    /// Do not show these functions, or what runs inside them
    #[arg(long, value_name = "PROBE")]
    hide: Vec<Spec>,

    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(Args { options, errors, hide, output }: Args) -> Result<ExitCode> {
    let is_json = output.format == Format::Json;
    if is_json && !options.command.is_empty() && output.destination.is_shared_pipe() {
        say(
            "the command's own output goes to the same pipe as the events; -o FILE keeps them apart",
        );
    }
    let finish = move |summary: Summary| {
        if !is_json {
            say(summary_text(&summary));
        }
    };
    let hidden = hide.iter().map(|spec| rules::rule(spec).map(Rc::new)).collect::<Result<_>>()?;
    let hidden = rules::tested_on_entry(hidden, "--hide")?;
    let filter = Filter { errors, hidden, ..options.deferred().filter()? };
    match options.last {
        None => session::run(
            &options,
            || Ok(Live::new(Builder::new(output.printer()?, filter))),
            finish,
        ),
        Some(bytes) => {
            session::run(&options, || Flight::new(output.printer()?, filter, bytes), finish)
        }
    }
}

/// Prints as the records come.
struct Live {
    builder: Builder<Box<dyn Sink>>,
    catch_up: CatchUp,
}

impl Live {
    fn new(builder: Builder<Box<dyn Sink>>) -> Live {
        Live { builder, catch_up: CatchUp::default() }
    }
}

impl Consumer for Live {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        self.builder.accept(item)
    }

    fn flush(&mut self) -> io::Result<()> {
        if let Some(time) = self.catch_up.due() {
            self.builder.catch_up(time)?;
        }
        self.builder.flush()
    }
}

impl Output for Live {
    fn consumer(&mut self) -> &mut dyn Consumer {
        self
    }

    fn close(self) -> Result<Summary> {
        Ok(self.builder.finish()?)
    }
}

/// Keeps the newest records in a temporary flight recording, and prints that when asked.
struct Flight {
    writer: Writer,
    folder: tempfile::TempDir,
    printer: Box<dyn Sink>,
    filter: Filter,
}

impl Flight {
    const FILE: &str = "flight.callscope";

    fn new(printer: Box<dyn Sink>, filter: Filter, bytes: u64) -> Result<Flight> {
        let folder = tempfile::tempdir()?;
        Ok(Flight {
            writer: Writer::create(&folder.path().join(Self::FILE))?.keeping_last(bytes),
            folder,
            printer,
            filter,
        })
    }

    fn print(&mut self) -> Result<Summary> {
        self.writer.dump(Nanos(clock::now_ns()))?;
        let mut builder = Builder::new(&mut self.printer, self.filter.clone());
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
