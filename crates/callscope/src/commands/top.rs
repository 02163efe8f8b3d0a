//! `callscope top`: the table of `report`, live, with nothing recorded.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use callscope_model::{Consumer, Item, Summary};
use callscope_report::profile::{Grouping, Profile};
use callscope_report::{Style, count_text, summary_text};
use callscope_tree::Builder;

use super::table::{Format, TableArgs, check_keys};
use crate::output::{Destination, Writer};
use crate::session::{self, Options, Output};
use crate::{say, units};

/// What the rows of `--by` may take. Most sets of values need about a kilobyte.
const MAX_ROW_BYTES: usize = 32 << 20;
/// How often a terminal is drawn again, unless the user says.
const DEFAULT_INTERVAL: Duration = Duration::from_secs(1);
/// Goes to the top left of a terminal, and erases all that is below.
const CLEAR: &str = "\x1b[H\x1b[J";

/// Print a row for each function while the target runs, and record nothing
#[derive(clap::Args)]
#[command(
    override_usage = "callscope top [PROBE]... [OPTIONS] <-- COMMAND [ARG]... | -p PID | -a>"
)]
#[command(mut_arg("last", |unused| unused.hide(true)))]
#[command(after_help = "\
Examples:
  callscope top -p 4242 --sort self
  callscope top handle --by command --hist -- ./server
  callscope top -a kernel:vfs_read --by comm --duration 10s")]
pub struct Args {
    #[command(flatten)]
    options: Options,

    #[command(flatten)]
    table: TableArgs,

    /// How often to print, such as 5s [default: 1s at a terminal, else once, at the end]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    interval: Option<Duration>,

    #[command(flatten)]
    destination: Destination,
}

pub fn run(Args { options, table, interval, destination }: Args) -> Result<ExitCode> {
    table.check()?;
    ensure!(options.last.is_none(), "top keeps no events, so --last does not apply");
    ensure!(interval.is_none_or(|it| !it.is_zero()), "--interval must be more than zero");
    let filter = options.deferred().filter()?;
    let open = || {
        let (writer, style) = destination.open()?;
        let is_in_place = style.watched && table.format == Format::Text;
        let interval = interval.or(is_in_place.then_some(DEFAULT_INTERVAL));
        let profile = Profile::new(Grouping::Functions).by(&table.by, MAX_ROW_BYTES);
        let screen = Screen { table: &table, writer, style, is_in_place, has_printed: false };
        let builder = Builder::new(profile, filter);
        Ok(Top { builder, screen, interval, started: None, printed: Instant::now(), lost: 0 })
    };
    session::run(&options, open, |summary| say(summary_text(&summary)))
}

/// Adds calls up as they come, and prints the figures so far from time to time.
struct Top<'a> {
    builder: Builder<Profile>,
    screen: Screen<'a>,
    interval: Option<Duration>,
    started: Option<Instant>,
    printed: Instant,
    lost: u64,
}

impl Top<'_> {
    fn print_if_due(&mut self) -> io::Result<()> {
        let (Some(interval), Some(started)) = (self.interval, self.started) else { return Ok(()) };
        if self.printed.elapsed() < interval {
            return Ok(());
        }
        let heading = format!(
            "After {:.1} s, {} lost",
            started.elapsed().as_secs_f64(),
            count_text(self.lost, "event")
        );
        self.screen.print(self.builder.sink(), Some(&heading))?;
        self.printed = Instant::now();
        Ok(())
    }
}

impl Consumer for Top<'_> {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        if let Item::Lost { count, .. } = item {
            self.lost += count;
        }
        self.builder.accept(item)?;
        // A busy trace is never flushed.
        self.print_if_due()
    }

    fn flush(&mut self) -> io::Result<()> {
        self.print_if_due()
    }
}

impl Output for Top<'_> {
    fn consumer(&mut self) -> &mut dyn Consumer {
        self
    }

    fn started(&mut self, _: u64) -> Result<()> {
        self.printed = Instant::now();
        self.started = Some(self.printed);
        Ok(())
    }

    fn close(mut self) -> Result<Summary> {
        let (profile, summary) = self.builder.finish_with_sink()?;
        check_keys(&profile)?;
        self.screen.print(&profile, None)?;
        Ok(summary)
    }
}

/// Where the tables go.
struct Screen<'a> {
    table: &'a TableArgs,
    writer: Writer,
    style: Style,
    /// Each table takes the place of the last.
    is_in_place: bool,
    has_printed: bool,
}

impl Screen<'_> {
    /// The last table has no heading, and is never cut to the height of a terminal.
    fn print(&mut self, profile: &Profile, heading: Option<&str>) -> io::Result<()> {
        let mut out = Vec::new();
        let mut height = usize::MAX;
        if self.is_in_place {
            if let Some((columns, rows)) = self.writer.terminal_size() {
                self.style.width = Some(columns);
                if heading.is_some() {
                    // The heading takes a line, and the cursor another.
                    height = rows.saturating_sub(2);
                }
            }
            if heading.is_some() || self.has_printed {
                out.extend(CLEAR.bytes());
            }
        } else if self.has_printed && self.table.format != Format::Json {
            out.push(b'\n');
        }
        if let (Some(heading), Format::Text) = (heading, self.table.format) {
            writeln!(out, "{heading}")?;
        }
        let table = self.table.render(profile.rows(), None, self.style);
        out.extend(table.split_inclusive(|byte| *byte == b'\n').take(height).flatten());
        self.has_printed = true;
        self.writer.write_all(&out)
    }
}
