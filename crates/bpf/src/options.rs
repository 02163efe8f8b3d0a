//! What the engine is asked to do.

use std::collections::BTreeSet;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, fs};

use callscope_model::{Aggregation, FileAddress, ModuleBuild, ObjectId, Target};

use crate::abi::{ANY_UID, Adopt, Config, Interrupts};
use crate::kernel_sites::spot_of;
use crate::{Error, Filter, Landmarks, Placed, tallies};

/// Whose events are recorded. Ids are those of the caller's pid namespace.
#[derive(Clone, Debug)]
pub enum Scope {
    /// A process from its next exec on, and all that it starts.
    Command(u32),
    /// A process, and all that it starts from now on.
    Process(u32),
    /// Every task that passes the filter, except in this process.
    All(Filter),
}

/// What holds for the whole of a trace.
#[derive(Clone, Debug)]
pub struct Options {
    /// Whose events are recorded.
    pub scope: Scope,
    /// Record only triggers and what runs inside them.
    pub triggered: bool,
    /// Also record the interrupts that arrive while a task in scope runs.
    pub interrupts: bool,
    /// The patch engine follows the same threads, and reports their names and ends.
    pub patched: bool,
    /// Keep records in memory while the consumer is slow, rather than drop them.
    pub absorb_bursts: bool,
    /// Add calls up in the kernel, and pass on totals in place of records. The trace must have no
    /// triggers, no uprobes and no condition that waits for a return.
    pub aggregation: Option<Aggregation>,
}

impl Options {
    /// The least that an engine can be started with: enough to try the probes.
    pub fn for_no_task() -> Options {
        Options {
            // The task with this id never calls exec.
            scope: Scope::Command(0),
            triggered: false,
            interrupts: false,
            patched: false,
            absorb_bursts: false,
            aggregation: None,
        }
    }

    pub(crate) fn filter(&self) -> Option<&Filter> {
        match &self.scope {
            Scope::All(filter) if !filter.is_empty() => Some(filter),
            _ => None,
        }
    }

    pub(crate) fn config(&self) -> Result<Config, Error> {
        /// For the uprobe programs that are asleep in a page fault.
        const SPARE_RUNS: usize = 32;

        let (adopt, pid) = match self.scope {
            Scope::Command(pid) => (Adopt::AtExec, pid),
            Scope::Process(pid) => (Adopt::Process, pid),
            Scope::All(_) => (Adopt::AllOthers, std::process::id()),
        };
        let filter = self.filter();
        let interrupts = if self.interrupts {
            Interrupts::Inside
        } else if adopt == Adopt::AllOthers && filter.is_none() {
            Interrupts::Apart
        } else {
            Interrupts::LeftOut
        };
        let name = filter.and_then(|filter| filter.name.as_ref());
        Ok(Config {
            cgroup: filter.and_then(|filter| filter.cgroup).unwrap_or(0),
            tally: tallies::setting(self.aggregation),
            uid: filter.and_then(|filter| filter.uid).unwrap_or(ANY_UID),
            name_loops: name.map_or(0, |name| name.loops),
            name_end: name.map_or(0, |name| name.end),
            pid_namespace: pid_namespace()?,
            pid,
            runs: (4 * crate::sys::cpus() + SPARE_RUNS) as u32,
            adopt: adopt as u8,
            interrupts: interrupts as u8,
            filtered: filter.is_some().into(),
            counts_skips: (interrupts != Interrupts::LeftOut).into(),
            shadow_stack: 0,
            never: 0,
            patched: self.patched.into(),
            triggered: self.triggered.into(),
        })
    }
}

/// The inode of this process's pid namespace, or 0 for the initial one.
fn pid_namespace() -> Result<u32, Error> {
    /// The inode number that the kernel always gives its initial pid namespace.
    const INITIAL: u64 = 0xefff_fffc;
    match fs::metadata("/proc/self/ns/pid") {
        Ok(metadata) if metadata.ino() == INITIAL => Ok(0),
        Ok(metadata) => Ok(metadata.ino() as u32),
        // The kernel is built without them.
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(0),
        Err(error) => Err(Error::system("find callscope's pid namespace")(error)),
    }
}

/// The kinds of probe. Each has programs and links of its own, and so a trial of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum ProbeKind {
    /// The entry and the return of a kernel function.
    Function,
    /// One kernel instruction.
    Instruction,
    /// A function or an instruction of a module that may come and go.
    Awaited,
    /// The entry and the return of a system call.
    Syscall,
    /// One of the kernel's tracepoints.
    Tracepoint,
    /// One instruction of a program or a library.
    Uprobe,
}

impl fmt::Display for ProbeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            ProbeKind::Function => "probes on kernel functions",
            ProbeKind::Instruction => "probes on kernel lines",
            ProbeKind::Awaited => "probes that wait for a module",
            ProbeKind::Syscall => "syscall probes",
            ProbeKind::Tracepoint => "tracepoint probes",
            ProbeKind::Uprobe => "uprobes",
        })
    }
}

/// What must be ready before some probes can be placed.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    /// The kinds of those probes.
    pub kinds: BTreeSet<ProbeKind>,
    /// Where each of these kinds is tried.
    pub landmarks: Landmarks,
}

impl Needs {
    /// The kinds of probe that these targets take, with no landmarks yet. `builds` are those of the
    /// awaited modules.
    pub fn of(targets: &[Target], builds: &[Arc<ModuleBuild>]) -> Needs {
        let spots = targets.iter().filter_map(|target| spot_of(&target.place, builds));
        Needs { kinds: spots.map(|spot| spot.kind()).collect(), landmarks: Landmarks::default() }
    }
}

/// The uprobes of one executable or library.
pub struct UserObject {
    /// What the consumer knows it by.
    pub id: ObjectId,
    /// A path at which the kernel finds the file.
    pub path: PathBuf,
    /// Where its code is.
    pub addresses: Range<FileAddress>,
    /// The one process that is to get breakpoints, which its children then lack. With none, every
    /// process that maps the file is slowed, though only those in scope are recorded.
    pub pid: Option<u32>,
    /// Its probed instructions.
    pub uprobes: Vec<Uprobe>,
}

/// One instruction, and the sites that fire there.
pub struct Uprobe {
    /// Where the object's tables say that the instruction is.
    pub address: FileAddress,
    /// Where its bytes are in the file.
    pub file_offset: u64,
    /// Where in the file a counter is that the kernel is to keep raised, or zero for none.
    pub semaphore: u64,
    /// The sites, in the order in which they fire.
    pub sites: Vec<Placed>,
}
