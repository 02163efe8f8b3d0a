//! What the commands that read a recording share: its name, the filters and the progress bar.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{bail, ensure};
use callscope_model::{Function, Item, Nanos, Summary};
use callscope_probe::{Spec, did_you_mean, nearest_names};
use callscope_recording::Reader;
use callscope_report::{FunctionTest, count_text, escape};
use callscope_tree::{Builder, Filter, Rule, Sink, ThreadRule};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::rules::{self, Deferred};
use crate::{say, units};

pub const DEFAULT_RECORDING: &str = "trace.callscope";
/// A recording with fewer blocks is read before a progress bar could be.
const BLOCKS_WORTH_A_BAR: usize = 64;

/// A recording, and the part of it that is wanted.
#[derive(clap::Args)]
pub struct Input {
    /// The recording, or - for standard input
    #[arg(default_value = DEFAULT_RECORDING)]
    pub file: PathBuf,

    /// Keep only these functions: [PROVIDER:][OBJECT!]FUNCTION[@SOURCE] [if CONDITION]
    #[arg(value_name = "PROBE")]
    pub probes: Vec<Spec>,

    #[command(flatten)]
    filters: Filters,
}

/// The options that narrow a recording.
#[derive(clap::Args)]
pub struct Filters {
    /// Keep only this function's calls, and what runs inside them
    #[arg(short, long, value_name = "PROBE", help_heading = "Filters")]
    trigger: Vec<Spec>,

    /// Leave these functions out
    #[arg(short, long, value_name = "PROBE", help_heading = "Filters")]
    exclude: Vec<Spec>,

    /// Leave these functions out, with all that runs inside them
    #[arg(long, value_name = "PROBE", help_heading = "Filters")]
    hide: Vec<Spec>,

    /// Keep N levels
    #[arg(short = 'D', long, value_name = "N", help_heading = "Filters")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    depth: Option<u32>,

    /// Keep only calls that took this long, such as 10us
    #[arg(long, value_name = "TIME", value_parser = units::duration, help_heading = "Filters")]
    min_time: Option<Duration>,

    /// Keep only these threads, by id or by name
    #[arg(long, visible_alias = "tid", value_name = "THREAD", value_delimiter = ',')]
    #[arg(help_heading = "Filters")]
    thread: Vec<String>,

    /// Keep only these processes
    #[arg(long, value_name = "PID", value_delimiter = ',', help_heading = "Filters")]
    pid: Vec<u32>,

    /// Leave out calls that ended before this time, counted from the start of the trace
    #[arg(long, value_name = "TIME", value_parser = units::duration, help_heading = "Filters")]
    since: Option<Duration>,

    /// Leave out calls that began after this time
    #[arg(long, value_name = "TIME", value_parser = units::duration, help_heading = "Filters")]
    until: Option<Duration>,

    /// Keep only calls that failed
    #[arg(long, help_heading = "Filters")]
    errors: bool,
}

impl Input {
    /// Opens a recording and checks the filters, so that mistakes show before any output is made.
    pub fn open(&self, path: &Path) -> anyhow::Result<Reading> {
        self.filters.open(path, &self.probes)
    }
}

impl Filters {
    /// As [`Input::open`]. If there are any `probes`, only their calls are kept.
    pub fn open(&self, path: &Path, probes: &[Spec]) -> anyhow::Result<Reading> {
        if self.until.is_some_and(|until| Some(until) < self.since) {
            bail!("--until is earlier than --since");
        }
        let reader = Reader::open(if path == "-" { Path::new("/dev/stdin") } else { path })?;
        let deferred = reader.definitions()?.find_map(|item| match item {
            Item::Start(start) => Some(Deferred::of_recording(&start)),
            _ => None,
        });
        let mut reading = Reading { reader, filter: Filter::default(), searches: Vec::new() };
        let nanoseconds = |time: Option<Duration>| time.map(|time| Nanos(time.as_nanos() as u64));
        let threads = self.thread.iter().map(|thread| {
            thread.parse().map_or_else(|_| ThreadRule::Comm(thread.clone()), ThreadRule::Tid)
        });
        reading.filter = Filter {
            probes: reading.rules(probes)?,
            triggers: reading.rules(&self.trigger)?,
            excludes: reading.exclusions(&self.exclude, "--exclude")?,
            hidden: reading.exclusions(&self.hide, "--hide")?,
            threads: threads.chain(self.pid.iter().copied().map(ThreadRule::Pid)).collect(),
            depth: self.depth,
            min_time: nanoseconds(self.min_time),
            since: nanoseconds(self.since),
            until: nanoseconds(self.until),
            errors: self.errors,
            ..deferred.unwrap_or_default().filter()?
        };
        Ok(reading)
    }
}

/// A probe, and the names that it has failed to match: `None` once it has matched one.
type Search = (Spec, Rc<RefCell<Option<BTreeSet<Box<str>>>>>);

pub struct Reading {
    reader: Reader,
    filter: Filter,
    searches: Vec<Search>,
}

impl Reading {
    /// The rule that a probe stands for. If it matches no function, the user is told.
    fn rule(&mut self, spec: &Spec) -> anyhow::Result<Rule> {
        let Rule { matches: is_place, condition } = rules::rule(spec)?;
        let missed = Rc::new(RefCell::new(Some(BTreeSet::new())));
        self.searches.push((spec.clone(), missed.clone()));
        let matches = Box::new(move |function: &Function| {
            let is_match = is_place(function);
            if is_match {
                missed.take();
            } else if let Some(names) = &mut *missed.borrow_mut() {
                names.insert(function.name.clone());
            }
            is_match
        });
        Ok(Rule { matches, condition })
    }

    /// The test for a probe that may name only functions. `user` is what takes it.
    pub fn function_test(&mut self, spec: &Spec, user: &str) -> anyhow::Result<FunctionTest> {
        ensure!(!spec.reads_values(), "'{spec}': {user} takes only a function");
        Ok(self.rule(spec)?.matches)
    }

    fn rules(&mut self, specs: &[Spec]) -> anyhow::Result<Vec<Rc<Rule>>> {
        specs.iter().map(|spec| self.rule(spec).map(Rc::new)).collect()
    }

    fn exclusions(&mut self, specs: &[Spec], option: &str) -> anyhow::Result<Vec<Rc<Rule>>> {
        rules::tested_on_entry(self.rules(specs)?, option)
    }

    /// The recording, unless a filter or one of its own conditions leaves out any of its calls.
    pub fn into_whole(self) -> Result<Reader, Box<Reading>> {
        if self.filter.keeps_all() { Ok(self.reader) } else { Err(Box::new(self)) }
    }

    /// Gives the call tree to `sink`. Progress shows if it is wanted and there is a terminal.
    pub fn read(self, sink: impl Sink, progress: bool) -> anyhow::Result<Summary> {
        let blocks = self.reader.blocks().len();
        let bar = if progress && blocks >= BLOCKS_WORTH_A_BAR {
            let style = ProgressStyle::with_template("reading {wide_bar} {percent:>3}% {eta:>4}")?;
            ProgressBar::new(blocks as u64).with_style(style).with_finish(ProgressFinish::AndClear)
        } else {
            ProgressBar::hidden()
        };
        let mut builder = Builder::new(sink, self.filter);
        let mut playback = self.reader.play()?;
        while playback.advance(&mut builder).map_err(own_error)? {
            bar.set_position(playback.blocks_done() as u64);
        }
        let damage = playback.finish(&mut builder).map_err(own_error)?;
        bar.finish_and_clear();
        // This drops the sink, and so waits for any pager, before the warnings are printed.
        let summary = builder.finish()?;
        if !damage.is_empty() {
            say(damage);
        }
        self.searches.iter().filter_map(unmatched).for_each(say);
        Ok(summary)
    }
}

/// Tells the user if a recording lacks events, and what follows from that.
pub fn warn_of_loss(path: &Path, summary: &Summary, consequence: &str) {
    if summary.lost != 0 {
        let lost = count_text(summary.lost, "event");
        say(format_args!("{} lacks {lost}, so {consequence}", path.display()));
    }
}

/// An error of the output says what it is by itself.
fn own_error(error: callscope_recording::Error) -> anyhow::Error {
    match error {
        callscope_recording::Error::Consumer(own) => own.into(),
        other => other.into(),
    }
}

fn unmatched((spec, missed): &Search) -> Option<String> {
    let names = missed.take()?;
    let nearest = nearest_names(spec.subject(), names.iter().map(|name| &**name));
    let hint = did_you_mean(&nearest).map(|hint| format!(": {hint}")).unwrap_or_default();
    Some(escape(&format!("'{spec}' matches no function of the recording{hint}")).into_owned())
}
