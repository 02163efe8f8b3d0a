//! Where printed output goes, and how it looks there.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use callscope_report::{Format, Style};
use callscope_tree::Sink;
use clap::ColorChoice;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use rustix::fs::{FileType, Stat, fstat};

use crate::pager::Pager;

/// How a call tree is printed.
#[derive(clap::Args)]
pub struct OutputArgs {
    /// An indented tree, a JSON object a line, or the layout of SystemTap's para-callgraph
    #[arg(long, default_value = "tree")]
    #[arg(value_parser = PossibleValuesParser::new(Format::NAMES).try_map(|name| name.parse::<Format>()))]
    pub format: Format,

    /// Print every call of a long run, and the whole of a long value
    #[arg(long)]
    no_fold: bool,

    /// In JSON, add an event for each fork, new thread, exec, signal and exit
    #[arg(long)]
    lifecycle: bool,

    #[command(flatten)]
    pub destination: Destination,
}

impl OutputArgs {
    pub fn printer(&self) -> anyhow::Result<Box<dyn Sink>> {
        let (file, style) = self.destination.open()?;
        Ok(self.printer_to(file, style))
    }

    pub fn printer_to(&self, writer: Writer, style: Style) -> Box<dyn Sink> {
        let style = Style { unfolded: self.no_fold, ..style };
        let format = match self.format {
            Format::Json if self.lifecycle => Format::JsonWithMilestones,
            other => other,
        };
        callscope_report::printer(format, Box::new(writer), style)
    }
}

#[derive(clap::Args)]
pub struct Destination {
    /// Write to this file, not to standard output
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,

    /// When to use colour. `auto` means at a terminal, unless NO_COLOR is set
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    color: ColorChoice,
}

impl Destination {
    /// Whether it is standard output, which a command inherits, and that is a pipe.
    pub fn is_shared_pipe(&self) -> bool {
        let is_pipe = |status: Stat| FileType::from_raw_mode(status.st_mode) == FileType::Fifo;
        self.output.as_ref().is_none_or(|path| path == "-")
            && fstat(io::stdout()).is_ok_and(is_pipe)
    }

    /// An unbuffered writer, and the style that suits it.
    pub fn open(&self) -> anyhow::Result<(Writer, Style)> {
        let (file, name) = match self.output.as_ref().filter(|path| *path != "-") {
            Some(path) => (create_private(path), path.display().to_string()),
            None => (
                io::stdout().as_fd().try_clone_to_owned().map(File::from),
                "standard output".into(),
            ),
        };
        let file = file.with_context(|| format!("cannot write {name}"))?;
        let watched = file.is_terminal();
        let colour = match self.color {
            ColorChoice::Always => true,
            ColorChoice::Never => false,
            ColorChoice::Auto => {
                let declined = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
                watched && !declined && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
            }
        };
        let writer = Writer { file, name, _pager: None };
        let width = writer.terminal_size().map(|(columns, _)| columns);
        Ok((writer, Style { colour, watched, width, unfolded: false }))
    }

    /// Fails if the output is this recording.
    pub fn spare(&self, recording: &Path) -> anyhow::Result<()> {
        let identity = |path: &Path| path.metadata().map(|file| (file.dev(), file.ino())).ok();
        if self
            .output
            .as_deref()
            .and_then(identity)
            .is_some_and(|own| Some(own) == identity(recording))
        {
            bail!("the output would overwrite the recording {}", recording.display());
        }
        Ok(())
    }

    /// For what is read from `recording`. At a terminal the output goes through a pager if one is
    /// wanted, and long lines are then the pager's to deal with.
    pub fn open_paged(&self, recording: &Path, wanted: bool) -> anyhow::Result<(Writer, Style)> {
        self.spare(recording)?;
        let (writer, style) = self.open()?;
        let pages = wanted && style.watched && self.output.is_none();
        Ok(match pages.then(Pager::start).flatten() {
            Some((pager, input)) => {
                let file = OwnedFd::from(input).into();
                (
                    Writer { file, name: "to the pager".into(), _pager: Some(pager) },
                    Style { width: None, ..style },
                )
            }
            None => (writer, style),
        })
    }
}

fn create_private(path: &Path) -> io::Result<File> {
    callscope_recording::Destination::open(path)?.claim()
}

/// A file whose errors say which one it is.
pub struct Writer {
    file: File,
    name: String,
    /// Reads from `file`, and so is dropped after it.
    _pager: Option<Pager>,
}

impl Writer {
    /// Its columns and its rows just now, if it is a terminal that has a size.
    pub fn terminal_size(&self) -> Option<(usize, usize)> {
        let size = rustix::termios::tcgetwinsize(&self.file).ok()?;
        (size.ws_col != 0).then_some((size.ws_col.into(), size.ws_row.into()))
    }
}

/// The formats of a command that prints something other than a tree or a table.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum TextOrJson {
    Text,
    Json,
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.file.write(bytes) {
                // The traced program shares standard output, and may have made it non-blocking.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let writable =
                        rustix::event::PollFd::new(&self.file, rustix::event::PollFlags::OUT);
                    rustix::event::poll(&mut [writable], None)?;
                }
                Err(error) => {
                    let message = format!("cannot write {}: {error}", self.name);
                    return Err(io::Error::new(error.kind(), message));
                }
                Ok(written) => return Ok(written),
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
