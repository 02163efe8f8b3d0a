//! `callscope export`: writes a recording in another tool's format.

use std::io::BufWriter;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, bail};
use callscope_export as export;
use callscope_report::count_text;
use callscope_tree::Sink;

use super::table::RootChoice;
use crate::output::Destination;
use crate::reading::Input;
use crate::say;

const BUFFER_SIZE: usize = 256 << 10;

/// Write a recording in another tool's format
#[derive(clap::Args)]
#[command(mut_arg("color", |unused| unused.hide(true)))]
#[command(after_help = "\
Examples:
  callscope export -o trace.pftrace
  callscope export --to chrome -o slow.json --min-time 100us
  callscope export -o flame.svg -t handle_request
  callscope export app.callscope -o app.parquet")]
pub struct Args {
    #[command(flatten)]
    input: Input,

    /// The format to write [default: the one that the output's extension stands for]
    #[arg(long, value_name = "FORMAT")]
    to: Option<Format>,

    /// What the stacks of a flame graph, or folded ones, begin with
    #[arg(long, value_name = "FRAME", default_value = "auto")]
    root: RootChoice,

    #[command(flatten)]
    destination: Destination,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// A timeline for ui.perfetto.dev
    Perfetto,
    /// A timeline in Chrome's JSON trace format
    Chrome,
    /// A folder of CTF 1.8, for babeltrace2 and Trace Compass
    Ctf,
    /// Folded stacks, for flame graph tools
    Folded,
    /// A flame graph
    Svg,
    /// A row for each call, for DuckDB, ClickHouse or Spark
    Parquet,
}

impl Format {
    /// The format that files with this name are usually in.
    fn of_file(path: &Path) -> Option<Format> {
        Some(match &*path.extension()?.to_str()?.to_lowercase() {
            "pftrace" | "perfetto" | "perfetto-trace" => Format::Perfetto,
            "json" => Format::Chrome,
            "ctf" => Format::Ctf,
            "folded" => Format::Folded,
            "svg" => Format::Svg,
            "parquet" => Format::Parquet,
            _ => return None,
        })
    }
}

pub fn run(Args { input, to, root, destination }: Args) -> anyhow::Result<ExitCode> {
    let to = to.or_else(|| Format::of_file(destination.output.as_ref()?)).context(
        "name a format with --to, or an output that ends in .pftrace, .json, .ctf, .folded, .svg \
         or .parquet",
    )?;
    let reading = input.open(&input.file)?;
    let mut watched = false;
    let mut file = || -> anyhow::Result<export::Output> {
        let (writer, style) = destination.open_paged(&input.file, false)?;
        watched = style.watched;
        if watched && matches!(to, Format::Perfetto | Format::Parquet) {
            bail!("this format is not text: name a file with -o");
        }
        Ok(Box::new(BufWriter::with_capacity(BUFFER_SIZE, writer)))
    };
    let sink: Box<dyn Sink> = match to {
        Format::Perfetto => Box::new(export::perfetto(file()?)),
        Format::Chrome => Box::new(export::chrome(file()?)),
        Format::Folded => Box::new(export::folded(file()?, root.into())),
        Format::Svg => {
            Box::new(export::svg(file()?, root.into(), input.file.display().to_string()))
        }
        Format::Parquet => Box::new(export::parquet(file()?)?),
        Format::Ctf => {
            let folder = destination.output.as_ref().filter(|path| *path != "-");
            let folder = folder.context("a CTF trace is a folder: name it with -o")?;
            let sink = export::ctf(folder);
            Box::new(sink.with_context(|| format!("cannot write {}", folder.display()))?)
        }
    };
    let summary = reading.read(sink, !watched)?;
    if summary.lost > 0 {
        say(format_args!("the export lacks {}", count_text(summary.lost, "lost event")));
    }
    Ok(ExitCode::SUCCESS)
}
