//! `callscope top`: the table of `report`, live, with nothing recorded.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use callscope_model::{Aggregation, Consumer, Function, FunctionId, Item, Summary};
use callscope_report::profile::{Column, Grouping, Key, Profile};
use callscope_report::{Style, count_text, summary_text};
use callscope_sys::signals;
use callscope_tree::Builder;
use rustc_hash::FxHashMap;

use super::sort_keys::{self, Keyboard};
use super::table::{Format, TableArgs, check_keys};
use crate::output::{Destination, Writer};
use crate::session::{self, Options, Output};
use crate::{say, units};

/// What the rows of `--by` may take. Most sets of values need about a kilobyte.
const MAX_ROW_BYTES: usize = 32 << 20;
/// How often a terminal is drawn again, unless the user says.
const DEFAULT_INTERVAL: Duration = Duration::from_secs(1);
/// How often the keyboard is looked at.
const KEY_PERIOD: Duration = Duration::from_millis(50);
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
  callscope top --count --no-libcalls -- ./app
  callscope top handle --by command --hist -- ./server
  callscope top -a kernel:vfs_read --by comm --duration 10s")]
pub struct Args {
    #[command(flatten)]
    options: Options,

    #[command(flatten)]
    table: TableArgs,

    /// Only count calls, which reads no clock and costs the target far less
    #[arg(long, conflicts_with_all = ["hist", "sched"])]
    count: bool,

    /// How often to print, such as 5s [default: 1s at a terminal, else once, at the end]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    interval: Option<Duration>,

    #[command(flatten)]
    destination: Destination,
}

pub fn run(
    Args { mut options, mut table, count, interval, destination }: Args,
) -> Result<ExitCode> {
    table.check()?;
    table.check_sort(options.sched)?;
    if count {
        table.counts_only = true;
        if table.sort == Column::Total {
            table.sort = Column::Calls;
        }
        ensure!(!table.sort.is_time(), "--count reads no clock, so it cannot sort by a time");
    }
    if table.by.iter().all(Key::is_about_thread) {
        options.allow(Aggregation {
            by_comm: table.by.contains(&Key::Comm),
            by_pid: table.by.contains(&Key::Pid),
            by_tid: table.by.contains(&Key::Tid),
            timed: !count,
        });
    }
    ensure!(options.last.is_none(), "top keeps no events, so --last does not apply");
    ensure!(interval.is_none_or(|it| !it.is_zero()), "--interval must be more than zero");
    let filter = options.deferred().filter()?;
    let open = || {
        let (writer, style) = destination.open()?;
        let is_in_place = style.watched && table.format == Format::Text;
        let interval = interval.or(is_in_place.then_some(DEFAULT_INTERVAL));
        let profile = Profile::new(Grouping::Functions).by(&table.by, MAX_ROW_BYTES);
        let has_command = !options.command.is_empty();
        let has_column =
            |it: &Column| !(count && it.is_time()) && (options.sched || !it.needs_scheduling());
        Ok(Top {
            builder: Builder::new(profile, filter),
            functions: FxHashMap::default(),
            screen: Screen { table, writer, style, is_in_place, has_printed: false },
            keyboard: if is_in_place { Keyboard::open(has_command, has_column) } else { None },
            can_quit: !has_command,
            interval,
            started: None,
            printed: Instant::now(),
            polled: Instant::now(),
            lost: 0,
            added_calls: 0,
        })
    };
    session::run(&options, open, |summary| say(summary_text(&summary)))
}

/// Adds calls up as they come, and prints the figures so far from time to time.
struct Top {
    builder: Builder<Profile>,
    functions: FxHashMap<FunctionId, Arc<Function>>,
    screen: Screen,
    keyboard: Option<Keyboard>,
    /// A command is the user's foreground job, which ends only when it chooses to.
    can_quit: bool,
    interval: Option<Duration>,
    started: Option<Instant>,
    printed: Instant,
    /// When the keyboard was last looked at.
    polled: Instant,
    lost: u64,
    /// The calls that the engines have added up themselves.
    added_calls: u64,
}

impl Top {
    /// Acts on a key, if one is waiting. Returns whether the table has changed.
    fn take_key(&mut self) -> bool {
        let Some(keyboard) = &mut self.keyboard else { return false };
        if self.polled.elapsed() < KEY_PERIOD {
            return false;
        }
        self.polled = Instant::now();
        match keyboard.take(self.screen.table.sort) {
            Some(sort_keys::Key::SortBy(column)) => {
                self.screen.table.sort = column;
                return true;
            }
            Some(sort_keys::Key::Quit) if self.can_quit => {
                signals::send(std::process::id(), libc::SIGINT)
            }
            _ => {}
        }
        false
    }

    fn print_if_due(&mut self) -> io::Result<()> {
        let (Some(interval), Some(started)) = (self.interval, self.started) else { return Ok(()) };
        if !self.take_key() && self.printed.elapsed() < interval {
            return Ok(());
        }
        let mut heading = format!(
            "After {:.1} s, {} lost",
            started.elapsed().as_secs_f64(),
            count_text(self.lost, "event")
        );
        if self.keyboard.is_some() {
            heading +=
                &format!(". Sorted by {}: < and > change that", self.screen.table.sort.name());
            if self.can_quit {
                heading += ", q quits";
            }
        }
        self.screen.print(self.builder.sink(), Some(&heading))?;
        self.printed = Instant::now();
        Ok(())
    }
}

impl Consumer for Top {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        match &item {
            Item::Lost { count, .. } => self.lost += count,
            Item::Function(id, function) => drop(self.functions.insert(*id, function.clone())),
            Item::Skipped(refusal) => self.builder.sink().note(refusal),
            Item::Totals(totals) if let Some(function) = self.functions.get(&totals.function) => {
                self.added_calls += totals.calls;
                self.builder.sink().add_totals(function, totals);
            }
            _ => {}
        }
        self.builder.accept(item)?;
        // A busy trace is never flushed.
        self.print_if_due()
    }

    fn flush(&mut self) -> io::Result<()> {
        self.print_if_due()
    }
}

impl Output for Top {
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
        Ok(Summary { calls: summary.calls + self.added_calls, ..summary })
    }
}

/// Where the tables go.
struct Screen {
    table: TableArgs,
    writer: Writer,
    style: Style,
    /// Each table takes the place of the last.
    is_in_place: bool,
    has_printed: bool,
}

impl Screen {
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
