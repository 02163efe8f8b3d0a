//! One trace's presence in the kernel.

use std::ffi::CString;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, io};

use callscope_model::{Consumer, Ids, Inbox, Item, ObjectId, Role, Site, Space, Target};
use rustc_hash::FxHashSet;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::abi::{Adopt, Config, RING_WORDS};
use crate::attach::{Attacher, Spot, UserFile};
use crate::kernel_sites::{KernelSites, spot_of};
use crate::load::{Loaded, Program};
use crate::probes::{Failure, Placed, Probe, ProbeSet};
use crate::reader::{Meaning, Reader, Rules};
use crate::ring::Ring;
use crate::support::Functions;
use crate::tables::Tables;
use crate::{Error, Support};

/// Whose events are recorded. Ids are those of the caller's pid namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// A process from its next exec on, and all that it starts.
    Command(u32),
    /// A process, and all that it starts from now on.
    Process(u32),
    /// Every task and every interrupt, except in this process.
    All,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub scope: Scope,
    /// Record only triggers and what runs inside them.
    pub triggered: bool,
    /// The patch engine follows the same threads, and reports their names and ends.
    pub patched: bool,
    /// [`Engine::set_uprobes`] will be used.
    pub uprobes: bool,
    /// Keep records in memory while the consumer is slow, rather than drop them.
    pub absorb_bursts: bool,
}

/// What is to be probed in the kernel.
#[derive(Default)]
pub struct KernelTargets {
    pub targets: Vec<Target>,
    /// The kernel's multi links take return hooks from a pool, as they do before Linux 6.14, and
    /// listing an address twice only enlarges that pool.
    pub pooled_return_hooks: bool,
}

/// The uprobes of one executable or library.
pub struct UserObject {
    pub id: ObjectId,
    pub path: PathBuf,
    /// The file addresses of its code.
    pub addresses: Range<u64>,
    /// The one process that is to get breakpoints, which its children then lack. With none, every
    /// process that maps the file is slowed, though only those in scope are recorded.
    pub pid: Option<u32>,
    pub uprobes: Vec<Uprobe>,
}

/// One instruction, and the sites that fire there in order.
pub struct Uprobe {
    pub address: u64,
    pub file_offset: u64,
    pub sites: Vec<Placed>,
}

/// Dropping it removes everything from the kernel.
pub struct Engine {
    kernel_sites: KernelSites,
    kernel_probes: ProbeSet,
    uprobes: ProbeSet,
    tables: Tables,
    loaded: Loaded,
    ring: Ring,
    reader: Reader,
    /// A buffer that is kept for its capacity.
    messages: Vec<u64>,
}

impl Engine {
    /// Starts to follow the tasks in scope, with these kernel probes.
    pub fn start(
        support: Support,
        options: Options,
        kernel: KernelTargets,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<Engine, Error> {
        // Without multi links, each probe holds a descriptor. If the limit stays, some are refused.
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

        let mut programs = programs_for(&kernel.targets, &support)?;
        if options.uprobes {
            support.uprobes()?;
            programs.insert(Program::Uprobe);
        }
        let loaded = Loaded::new(support, config(&options), programs)?;
        let ring = Ring::map(loaded.map("ring")).map_err(Error::system("map the BPF ring"))?;
        if options.absorb_bursts {
            ring.absorb_bursts().map_err(Error::system("start a thread"))?;
        }

        let landing = Arc::new(Site {
            id: ids.site(),
            role: Role::Landing,
            space: Space::Kernel,
            function: None,
            trigger: false,
            capture: Arc::default(),
            layout: Default::default(),
        });
        let reader = Reader::new(Rules {
            patched: options.patched,
            has_uprobes: options.uprobes,
            returns_go_missing: support.functions != Functions::Session,
            landing: landing.id,
        });
        consumer.accept(Item::Site(landing))?;

        let mut engine = Engine {
            kernel_sites: KernelSites::default(),
            kernel_probes: ProbeSet::default(),
            uprobes: ProbeSet::default(),
            tables: Tables::default(),
            loaded,
            ring,
            reader,
            messages: Vec::new(),
        };
        engine.set_kernel_targets(kernel, ids, consumer)?;
        Ok(engine)
    }

    /// Makes these the kernel probes in force. Those that the kernel refuses are skipped.
    pub fn set_kernel_targets(
        &mut self,
        KernelTargets { targets, pooled_return_hooks }: KernelTargets,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<(), Error> {
        self.loaded.require(programs_for(&targets, &self.loaded.support)?)?;
        let probes = self.kernel_sites.define(targets, ids, consumer)?;
        for pair in probes.iter().flat_map(|probe| probe.sites.windows(2)) {
            if let [Placed { site: entry, .. }, Placed { site: exit, .. }] = pair
                && exit.role == Role::Return
            {
                self.reader.define(entry.id, Meaning::Entry { exit: exit.id });
                self.reader.define(exit.id, Meaning::Return);
            }
        }
        let attacher = Attacher { loaded: &self.loaded, pooled_return_hooks };
        let mut failures = self.kernel_probes.replace(&probes, &mut self.tables, &attacher)?;
        failures.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        for (spot, failure) in failures {
            consumer.accept(Item::Skipped(Arc::new(self.kernel_sites.refuse(spot, &failure))))?;
        }
        Ok(())
    }

    /// Makes these the uprobes in force. The consumer must know their sites and objects already.
    /// Returns the sites that could not be placed, each with the cause.
    pub fn set_uprobes(
        &mut self,
        objects: Vec<UserObject>,
    ) -> Result<Vec<(Arc<Site>, String)>, Error> {
        let mut probes = Vec::new();
        for object in objects {
            let path = CString::new(object.path.as_os_str().as_bytes());
            let path = path.map_err(Error::system("name a file for uprobes"))?;
            let file = Arc::new(UserFile { path, pid: object.pid });
            let identity = Arc::new((object.id, object.addresses));
            for Uprobe { address, file_offset, sites } in object.uprobes {
                for placed in &sites {
                    self.reader.define(placed.site.id, Meaning::Uprobe(Arc::clone(&identity)));
                }
                let spot = Spot::User(Arc::clone(&file), file_offset);
                probes.push(Probe { spot, address, sites });
            }
        }
        let attacher = Attacher { loaded: &self.loaded, pooled_return_hooks: false };
        let mut unplaced = Vec::new();
        for (spot, failure) in self.uprobes.replace(&probes, &mut self.tables, &attacher)? {
            let cause = match failure {
                Failure::Plan(unfit) => unfit.to_string(),
                Failure::Attach(error) => format!("the kernel refused a uprobe: {error}"),
            };
            let sites = probes.iter().filter(|probe| probe.spot == spot).flat_map(|p| &p.sites);
            unplaced.extend(sites.map(|placed| (Arc::clone(&placed.site), cause.clone())));
        }
        Ok(unplaced)
    }

    /// Passes on all that happened before this call. Returns whether there was so much that the
    /// caller should not rest. Small batches cost more, and contend with the writers.
    pub fn poll(&mut self, inbox: &mut Inbox, consumer: &mut dyn Consumer) -> io::Result<bool> {
        self.ring.take(&mut self.messages);
        self.reader.read(&self.messages, inbox, consumer)?;
        self.kernel_probes.detach_idle(&self.loaded, || self.reader.awaited_returns());
        self.uprobes.detach_idle(&self.loaded, FxHashSet::default);
        Ok(self.messages.len() >= RING_WORDS / 32)
    }

    /// How many kernel functions, syscalls and tracepoints have had a probe.
    pub fn probed(&self) -> u64 {
        self.kernel_sites.probed()
    }

    /// How many links must be closed one after another, each after a wait.
    pub fn links(&self) -> usize {
        self.kernel_probes.links() + self.uprobes.links()
    }

    /// Ends the trace: passes on what is left, losses too. Dropping the engine then detaches it.
    pub fn stop(&mut self, inbox: &mut Inbox, consumer: &mut dyn Consumer) -> io::Result<()> {
        let missed = self.kernel_probes.missed(&self.loaded) + self.loaded.missed_runs();
        let lost = self.ring.lost() + missed;
        self.ring.take(&mut self.messages);
        let time_ns = callscope_sys::clock::now_ns();
        self.reader.read(&self.messages, inbox, consumer)?;
        self.reader.finish(time_ns, lost, inbox, consumer)
    }
}

fn programs_for(targets: &[Target], support: &Support) -> Result<FxHashSet<Program>, Error> {
    let mut programs = FxHashSet::default();
    for spot in targets.iter().filter_map(|target| spot_of(&target.place)) {
        programs.extend(spot.programs(support)?);
    }
    Ok(programs)
}

fn config(options: &Options) -> Config {
    /// The inode number that the kernel always gives its initial pid namespace.
    const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;
    /// For the uprobe programs that are asleep in a page fault.
    const SPARE_RUNS: usize = 32;

    let (adopt, pid) = match options.scope {
        Scope::Command(pid) => (Adopt::AtExec, pid),
        Scope::Process(pid) => (Adopt::Process, pid),
        Scope::All => (Adopt::AllOthers, std::process::id()),
    };
    let namespace = fs::metadata("/proc/self/ns/pid").ok().map(|metadata| metadata.ino());
    let cpus = crate::sys::cpus();
    Config {
        pid_namespace: namespace.filter(|inode| *inode != INITIAL_PID_NAMESPACE).unwrap_or(0)
            as u32,
        pid,
        runs: (4 * cpus + SPARE_RUNS) as u32,
        adopt: adopt as u16,
        patched: options.patched.into(),
        triggered: options.triggered.into(),
    }
}
