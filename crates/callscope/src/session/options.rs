//! The options that `trace` and `record` share, and what they come to.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use callscope_elf::DebugSearch;
use callscope_model::{Aggregation, Nanos, Selection};
use callscope_patch::Config;
use callscope_probe::{Provider, Request, Spec};
use callscope_sys::procfs;

use super::bpf::TaskFilter;
use super::sets::Sets;
use crate::rules::Deferred;
use crate::units;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum EngineChoice {
    /// Rewrite the program's code in memory, for syscall: probes too. Needs no privilege
    Patch,
    /// Use the kernel's uprobes. Needs root
    Uprobe,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum OnFull {
    /// The traced thread waits, and nothing is lost
    Wait,
    /// Events are dropped, and counted
    Drop,
}

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("target").required(true).args(["command", "pid", "all"])))]
pub struct Options {
    /// What to trace, as [PROVIDER:][OBJECT!]PLACE [CAPTURE]... [if CONDITION]. With none: every
    /// function of the program and of its own libraries, and the library calls that they make
    #[arg(value_name = "PROBE")]
    specs: Vec<Spec>,

    /// The command to run and trace, with its threads and children
    #[arg(last = true)]
    pub command: Vec<OsString>,

    /// Trace this running process, and leave it as it was. May be repeated
    #[arg(short, long, value_parser = crate::units::pid)]
    pub pid: Vec<u32>,

    /// With -p, also trace the descendants that are running already
    #[arg(long, conflicts_with_all = ["command", "all"])]
    pub children: bool,

    /// Run the command without address randomisation
    #[arg(long, conflicts_with_all = ["pid", "all"])]
    pub no_aslr: bool,

    /// Trace every process. Needs root
    #[arg(short, long)]
    pub all: bool,

    #[command(flatten)]
    pub tasks: TaskFilter,

    /// Also show the interrupts and softirqs that ran on the target's threads
    #[arg(long)]
    pub interrupts: bool,

    /// Also show the calls that were inlined into the probed functions, as hits. Needs debug info
    #[arg(long)]
    inlined: bool,

    /// Record when threads are off the CPU, and as root what wakes them
    #[arg(long)]
    pub sched: bool,

    /// Take out the probes that cost most, until the program is slowed by about this much, such as 10%
    #[arg(long, value_name = "PERCENT", value_parser = units::percentage)]
    pub budget: Option<f64>,

    /// Set if the engines may add calls up, and write no records.
    #[arg(skip)]
    pub aggregation: Option<Aggregation>,

    /// Record only while a thread is inside this function
    #[arg(short, long, value_name = "PROBE")]
    trigger: Vec<Spec>,

    /// Leave these functions out
    #[arg(short, long, value_name = "PROBE")]
    exclude: Vec<Spec>,

    /// Show this many levels
    #[arg(short = 'D', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    depth: Option<u32>,

    /// Keep only calls that took this long, such as 10us
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    min_time: Option<Duration>,

    /// Detach after this long, such as 5s
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub duration: Option<Duration>,

    /// Leave library calls out of the default probe set
    #[arg(long)]
    no_libcalls: bool,

    /// How user code is probed [default: patch, but uprobe for -a and for a running Go program]
    #[arg(long)]
    pub engine: Option<EngineChoice>,

    /// What happens when a buffer is full [default: wait for a command, else drop]
    #[arg(long, value_name = "ACTION")]
    on_full: Option<OnFull>,

    /// The size of each thread's buffer [default: 2M to wait, 8M to drop]
    #[arg(long, value_name = "SIZE", value_parser = ring_size)]
    buffer: Option<u64>,

    /// Keep only this much of the newest events, such as 64M, and write them on exit, on a crash
    /// and on SIGUSR1
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub last: Option<u64>,

    /// Read named probe sets from this TOML file
    #[arg(long, value_name = "FILE")]
    probes: Option<PathBuf>,

    /// Start with only these sets switched on. An empty list starts with none
    #[arg(long, value_name = "SET,...", value_delimiter = ',', requires = "probes")]
    only: Option<Vec<String>>,

    /// The name by which `enable`, `disable` and `sets` find this trace
    #[arg(long, requires = "probes")]
    pub name: Option<String>,

    /// Look for separate debug info here first
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
}

impl Options {
    pub fn sets(&self) -> Result<Sets> {
        self.probes
            .as_deref()
            .map_or(Ok(Sets::default()), |path| Sets::load(path, self.only.as_deref()))
    }

    /// The probes in force with these sets, less what only the engine can say.
    pub fn request(&self, sets: &Sets) -> Request {
        let user_triggered = self.trigger.is_empty() || self.trigger.iter().any(is_user);
        let probes = self.specs.iter().map(|spec| spec.split_probe().immediate);
        Request {
            probes: probes.chain(sets.in_force().cloned()).collect(),
            triggers: self.trigger.iter().map(|spec| spec.split_trigger().immediate).collect(),
            excludes: self.exclude.clone(),
            default_set: self.specs.is_empty() && self.probes.is_none() && user_triggered,
            has_sets: self.probes.is_some(),
            libcalls: !self.no_libcalls,
            inlined: self.inlined,
            vector_registers: false,
        }
    }

    /// Whether the trace may ever probe user code, and whether it may ever probe the kernel.
    pub fn sides(&self, sets: &Sets) -> (bool, bool) {
        let specs = || self.specs.iter().chain(&self.trigger).chain(sets.all());
        (self.request(sets).default_set || specs().any(is_user), !specs().all(is_user))
    }

    /// Whether the only probes that are the kernel's are of system calls.
    pub fn needs_only_syscalls(&self, sets: &Sets) -> bool {
        let specs = self.specs.iter().chain(&self.trigger).chain(sets.all());
        specs.filter(|spec| !is_user(spec)).all(|spec| spec.provider == Provider::Syscall)
    }

    /// Whether the trace may ever probe Python functions.
    pub fn probes_python(&self, sets: &Sets) -> bool {
        let mut specs = self.specs.iter().chain(&self.trigger).chain(sets.all());
        specs.any(|spec| spec.provider == Provider::Python)
    }

    pub fn selection(&self) -> Selection {
        let min_time = self.min_time.map(|time| Nanos(time.as_nanos() as u64));
        Selection { triggered: !self.trigger.is_empty(), depth: self.depth, min_time }
    }

    /// What the engines leave to whoever reads the stream.
    pub fn deferred(&self) -> Deferred {
        Deferred::new(&self.trigger, &self.specs)
    }

    /// Lets the engines add calls up, unless some option needs each call as an event.
    pub fn allow(&mut self, aggregation: Aggregation) {
        self.aggregation = (!self.examines_each_call()).then_some(aggregation);
    }

    /// Whether stubs are to keep counters.
    fn counts(&self) -> bool {
        // A condition may be about the result, and these providers' calls are known by their frames.
        let is_countable = |spec: &Spec| match spec.provider {
            Provider::User => !spec.reads_values(),
            provider => matches!(provider, Provider::Kernel | Provider::Tracepoint),
        };
        self.aggregation.is_some_and(|aggregation| !aggregation.timed)
            && self.probes.is_none()
            && self.specs.iter().all(is_countable)
    }

    /// Whether a flight recorder needs nothing of the records that it gives up, and the target has
    /// room for large rings.
    fn may_leave_records_in_rings(&self) -> bool {
        const LARGEST: u64 = 128 << 20;
        let mut pids = self.pid.iter().copied().chain([std::process::id()]);
        self.last.is_some_and(|bytes| bytes <= LARGEST)
            && self.buffer.is_none()
            && self.specs.iter().all(is_user)
            // Only the first call of a Python function has its name.
            && self.specs.iter().all(|spec| spec.provider != Provider::Python)
            && self.probes.is_none()
            && !self.examines_each_call()
            && pids.all(|pid| procfs::address_space_limit(pid).is_none())
    }

    /// Whether some option needs each call as an event.
    fn examines_each_call(&self) -> bool {
        self.selection() != Selection::default()
            || !self.deferred().probes.is_empty()
            || self.sched
            || self.budget.is_some()
    }

    /// What to try when events have been lost.
    pub fn advice_on_loss(&self) -> String {
        let mut options = vec!["fewer probes, with -t or -e"];
        if self.budget.is_none() && !self.all {
            options.push("--budget 10%");
        }
        if self.config(false).drops {
            options.extend(["a larger --buffer", "--on-full wait"]);
        }
        format!("to lose fewer events, try {}", options.join("; "))
    }

    pub fn search(&self) -> Result<DebugSearch> {
        for dir in &self.debug_dir {
            ensure!(dir.is_dir(), "--debug-dir {}: no such folder", dir.display());
        }
        Ok(DebugSearch { dirs: self.debug_dir.clone(), root: None })
    }

    pub fn config(&self, patches_syscalls: bool) -> Config {
        let drops = self.on_full.map_or(self.command.is_empty(), |action| action == OnFull::Drop);
        let keeps = self.last.filter(|_| self.may_leave_records_in_rings());
        let ring_bytes = match keeps {
            // A quarter more is skimmed at a time, and the thread must have room meanwhile.
            Some(bytes) => (bytes + bytes / 2).next_power_of_two().max(8 << 20),
            None => self.buffer.unwrap_or(if drops { 8 << 20 } else { 2 << 20 }),
        };
        let gated = self.trigger.iter().any(|spec| is_user(spec) || patches_syscalls);
        Config { ring_bytes, gated, drops, counts: self.counts(), keeps }
    }
}

pub fn is_user(spec: &Spec) -> bool {
    spec.provider.is_user()
}

fn ring_size(text: &str) -> Result<u64, String> {
    let bytes = units::size(text)?.next_power_of_two();
    let fits = (128 << 10..=1 << 30).contains(&bytes);
    fits.then_some(bytes).ok_or_else(|| "expected a size from 128K to 1G".to_owned())
}
