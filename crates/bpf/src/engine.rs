//! One trace's presence in the kernel.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Instant;

use callscope_contract::Inbox;
use callscope_model::{
    Consumer, Ids, Item, ModuleBuild, Nanos, Reason, Refusal, Role, Site, Space, Target,
};
use rustc_hash::FxHashSet;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::abi::{RING_IN_INTERRUPTS, RING_LOST, RING_TOO_DEEP, RING_WORDS};
use crate::attach::{Attacher, Spot, UserFile};
use crate::kernel_sites::{KernelSites, refusal, spot_of};
use crate::landmarks::ReturnHooks;
use crate::load::{Loaded, Program};
use crate::modules::Modules;
use crate::omissions::{Omissions, Skipped};
use crate::probes::{Placed, Probe, ProbeSet};
use crate::reader::{Meaning, Reader, Rules};
use crate::ring::Ring;
use crate::support::Functions;
use crate::tables::{self, Tables};
use crate::tallies::Tallies;
use crate::trial::Trial;
use crate::withhold::{MissingRegister, withhold};
use crate::{Error, Needs, Options, ProbeKind, Support, Uprobe, UserObject};

/// The programs, probes and ring of one trace. Dropping it removes everything from the kernel.
pub struct Engine {
    kernel_sites: KernelSites,
    kernel_probes: ProbeSet,
    uprobes: ProbeSet,
    modules: Modules,
    /// Set if calls are added up in the kernel.
    tallies: Option<Tallies>,
    tables: Tables,
    loaded: Loaded,
    ring: Ring,
    reader: Reader,
    /// Taken from the ring, and not yet read.
    messages: Vec<u64>,
    /// The kinds of probe that have passed their trial.
    trusted: BTreeSet<ProbeKind>,
    return_hooks: ReturnHooks,
    /// What failed its trial, and was replaced by something else.
    workarounds: Vec<String>,
    /// What the kernel had skipped when the first probes came into force, which is no loss.
    skipped_at_start: Option<Skipped>,
}

impl Engine {
    /// Starts to follow the tasks in scope, and prepares for these kinds of probe.
    pub fn start(
        support: Support,
        options: &Options,
        needs: &Needs,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<Engine, Error> {
        // Without multi links, each probe holds a descriptor.
        let files = getrlimit(Resource::Nofile);
        if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })
        {
            log::info!("cannot raise the limit on open files, so probes may be refused: {error}");
        }

        let mut config = options.config()?;
        config.shadow_stack = uses_shadow_stack(&support, needs).into();
        let loaded = Loaded::new(support, config, programs_for(&needs.kinds, &support)?)?;
        if let Some(name) = options.filter().and_then(|filter| filter.name.as_ref()) {
            let bytes: Vec<u32> = (0..256).collect();
            tables::update(&loaded, "name_steps", &bytes, &name.steps[..])?;
        }
        let ring = Ring::map(loaded.map("ring")).map_err(Error::system("map the BPF ring"))?;
        if options.absorb_bursts {
            ring.absorb_bursts().map_err(Error::system("start a thread"))?;
        }

        let tallies = options.aggregation.map(|_| Tallies::map(&loaded)).transpose();
        let tallies = tallies.map_err(Error::system("map the table of sums"))?;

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
            has_uprobes: needs.kinds.contains(&ProbeKind::Uprobe),
            returns_go_missing: support.functions != Functions::Session,
            landing: landing.id,
        });
        consumer.accept(Item::Site(landing))?;

        let mut engine = Engine {
            kernel_sites: KernelSites::default(),
            kernel_probes: ProbeSet::default(),
            uprobes: ProbeSet::default(),
            modules: Modules::default(),
            tallies,
            tables: Tables::default(),
            loaded,
            ring,
            reader,
            messages: Vec::new(),
            trusted: BTreeSet::new(),
            return_hooks: ReturnHooks::default(),
            workarounds: Vec::new(),
            skipped_at_start: None,
        };
        engine.prepare(needs)?;
        Ok(engine)
    }

    /// Loads and tries the kinds of probe that have not been used yet. A kind of link that fails is
    /// replaced by a slower one, which changes [`Self::support`]. Any other failure is an error.
    pub fn prepare(&mut self, needs: &Needs) -> Result<(), Error> {
        loop {
            let untried: Vec<ProbeKind> = needs.kinds.difference(&self.trusted).copied().collect();
            if untried.is_empty() {
                return Ok(());
            }
            if untried.contains(&ProbeKind::Function) {
                self.return_hooks = needs.landmarks.return_hooks;
                self.loaded.config.shadow_stack = uses_shadow_stack(&self.support(), needs).into();
            }
            if untried.contains(&ProbeKind::Awaited) {
                self.reader.expect_missing_returns();
            }
            self.loaded.require(programs_for(&untried, &self.support())?)?;

            let start = Instant::now();
            let trial = Trial {
                loaded: &self.loaded,
                tables: &mut self.tables,
                ring: &self.ring,
                landmarks: &needs.landmarks,
                others: &mut self.messages,
            };
            let faults = trial.run(&untried)?;
            log::info!("tried {untried:?} in {:.0?}; faults: {faults:?}", start.elapsed());
            let has_passed = |kind: &ProbeKind| faults.iter().all(|(failed, _)| failed != kind);
            self.trusted.extend(untried.into_iter().filter(has_passed));
            for (kind, fault) in faults {
                self.work_around(kind, fault)?;
            }
        }
    }

    fn work_around(&mut self, kind: ProbeKind, fault: String) -> Result<(), Error> {
        let failed = self.loaded.support.functions;
        let (ProbeKind::Function, Some(next)) = (kind, failed.next_best()) else {
            return Err(Error::FailedTrial { kind, fault });
        };
        self.workarounds.push(format!(
            "this kernel's {} cannot be trusted (tried on a known call, {fault}), so {} are used",
            failed.description(),
            next.description()
        ));
        self.loaded.support.functions = next;
        self.reader.expect_missing_returns();
        Ok(())
    }

    /// The means that the engine uses, as far as the trials have left them.
    pub fn support(&self) -> Support {
        self.loaded.support
    }

    /// What has failed its trial and been replaced since the last call, a sentence each.
    pub fn take_workarounds(&mut self) -> Vec<String> {
        std::mem::take(&mut self.workarounds)
    }

    /// Whether a probe on a function sees all registers, and not only those of its arguments and
    /// its result. It is known once the engine is prepared for such probes.
    pub fn gives_functions_all_registers(&self) -> bool {
        !self.support().has_multi_kprobes() || self.return_hooks != ReturnHooks::ShadowStack
    }

    /// Makes these the kernel probes in force, and returns why some are not. The engine must have
    /// been prepared for their kinds. `builds` are those of the awaited modules, and `find` gives
    /// the anchors of the sections of one that is loaded.
    pub fn set_kernel_targets(
        &mut self,
        mut targets: Vec<Target>,
        builds: &[Arc<ModuleBuild>],
        find: impl Fn(&ModuleBuild) -> Option<Vec<u64>>,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<Vec<Refusal>, Error> {
        let mut refusals = Vec::new();
        let all_registers = self.gives_functions_all_registers();
        targets.retain_mut(|target| {
            if !builds.is_empty() && spot_of(&target.place, builds).is_none() {
                let message =
                    "the kernel cannot tell it from another function of its name".to_owned();
                let remedy = "rename one of them";
                refusals.push(refusal(&target.function, Reason::Unsupported, message, remedy));
                return false;
            }
            let Err(MissingRegister(why)) = withhold(target, all_registers) else { return true };
            let message = format!("the condition needs a register that cannot be read: {why}");
            let remedy = "test a parameter, a field or the result";
            refusals.push(refusal(&target.function, Reason::BadCapture, message, remedy));
            false
        });

        self.modules.watch(&self.loaded, builds)?;
        let probes = self.kernel_sites.define(targets, builds, ids, consumer)?;
        for pair in probes.iter().flat_map(|probe| probe.sites.windows(2)) {
            if let [Placed { site: entry, .. }, Placed { site: exit, .. }] = pair
                && exit.role == Role::Return
            {
                self.reader.define(entry.id, Meaning::Entry { exit: exit.id });
                self.reader.define(exit.id, Meaning::Return);
            }
        }
        let start = Instant::now();
        let pads_pools = self.return_hooks != ReturnHooks::ShadowStack;
        let attacher = Attacher { loaded: &self.loaded, pads_pools };
        let mut failures = self.kernel_probes.replace(&probes, &mut self.tables, &attacher)?;
        self.modules.admit(&self.loaded, builds, find)?;
        if self.skipped_at_start.is_none() && !probes.is_empty() {
            self.skipped_at_start = Some(Skipped::so_far(&self.loaded, &self.kernel_probes)?);
        }
        log::info!(
            "{} kernel places are probed through {} links after {:.0?}; {} were refused",
            probes.len() - failures.len(),
            self.kernel_probes.links(),
            start.elapsed(),
            failures.len()
        );
        failures.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        for (spot, failure) in failures {
            refusals.push(self.kernel_sites.refuse(spot, &failure));
        }
        Ok(refusals)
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
            for Uprobe { address, file_offset, semaphore, sites } in object.uprobes {
                for placed in &sites {
                    self.reader.define(placed.site.id, Meaning::Uprobe(Arc::clone(&identity)));
                }
                let spot = Spot::User(Arc::clone(&file), file_offset, semaphore);
                probes.push(Probe { spot, address, sites });
            }
        }
        log::info!("placing {} uprobes", probes.len());
        let attacher = Attacher { loaded: &self.loaded, pads_pools: false };
        let mut unplaced = Vec::new();
        for (spot, failure) in self.uprobes.replace(&probes, &mut self.tables, &attacher)? {
            let sites = probes.iter().filter(|probe| probe.spot == spot).flat_map(|p| &p.sites);
            unplaced.extend(sites.map(|placed| (Arc::clone(&placed.site), failure.to_string())));
        }
        Ok(unplaced)
    }

    /// Passes on all that happened before this call. Returns whether there was so much that the
    /// caller should not rest. Small batches cost more, and contend with the writers.
    pub fn poll(&mut self, inbox: &mut Inbox, consumer: &mut dyn Consumer) -> Result<bool, Error> {
        self.ring.take(&mut self.messages);
        let is_busy = self.messages.len() >= RING_WORDS / 32;
        self.reader.read(&self.messages, inbox, consumer)?;
        self.messages.clear();
        if let Some(tallies) = self.tallies.as_mut().filter(|tallies| tallies.is_due()) {
            tallies.read(&self.ring, consumer)?;
        }
        self.kernel_probes.detach_idle(&self.loaded, || self.reader.awaited_returns())?;
        self.uprobes.detach_idle(&self.loaded, FxHashSet::default)?;
        Ok(is_busy)
    }

    /// How many kernel functions, syscalls and tracepoints have had a probe.
    pub fn probed(&self) -> u64 {
        self.kernel_sites.probed()
    }

    /// How many links must be closed one after another, each after a wait.
    pub fn links(&self) -> usize {
        self.kernel_probes.links() + self.uprobes.links()
    }

    /// After [`Self::stop`]: turns the single kprobes off, and leaves it to another process to take
    /// them out, which the kernel does one at a time.
    pub fn detach_in_background(&mut self) -> Result<(), Error> {
        let links = self.kernel_probes.take_single_kprobes(&mut self.tables, &self.loaded.support);
        self.tables.write(&self.loaded)?;
        if links.is_empty() {
            return Ok(());
        }
        let handed = self.loaded.with_janitor(|janitor| janitor.take(links));
        handed.map_err(Error::system("start a process to remove the probes"))
    }

    /// Ends the trace: passes on what is left, and says what was lost or left out. Dropping the
    /// engine then detaches it.
    pub fn stop(&mut self, inbox: &mut Inbox, consumer: &mut dyn Consumer) -> Result<(), Error> {
        let skipped = Skipped::so_far(&self.loaded, &self.kernel_probes)?
            .since(self.skipped_at_start.unwrap_or_default());
        log::info!("the kernel ran no program for {skipped:?}");
        let mut lost = self.ring.total(RING_LOST) + 2 * skipped.calls_without_hook;
        let mut omissions = Omissions {
            in_interrupts: self.ring.total(RING_IN_INTERRUPTS),
            too_deep: self.ring.total(RING_TOO_DEEP),
            preempted: skipped.preempted,
            during_probes: 0,
        };
        if self.loaded.follows_every_task() {
            lost += skipped.during_probes;
        } else {
            omissions.during_probes = skipped.during_probes;
        }
        if self.return_hooks == ReturnHooks::ShadowStack {
            omissions.too_deep += skipped.calls_without_hook;
        }

        self.ring.take(&mut self.messages);
        let time = Nanos(callscope_sys::clock::now_ns());
        self.reader.read(&self.messages, inbox, consumer)?;
        if let Some(tallies) = &mut self.tallies {
            tallies.read(&self.ring, consumer)?;
        }
        self.reader.finish(time, lost, inbox, consumer)?;
        for refusal in omissions.refusals().into_iter().chain(self.modules.refusals(&self.loaded)?)
        {
            consumer.accept(Item::Skipped(Arc::new(refusal)))?;
        }
        Ok(())
    }
}

fn uses_shadow_stack(support: &Support, needs: &Needs) -> bool {
    needs.kinds.contains(&ProbeKind::Function)
        && support.has_multi_kprobes()
        && needs.landmarks.return_hooks == ReturnHooks::ShadowStack
}

fn programs_for<'a>(
    kinds: impl IntoIterator<Item = &'a ProbeKind>,
    support: &Support,
) -> Result<Vec<Program>, Error> {
    let mut programs = Vec::new();
    for kind in kinds {
        programs.extend(Program::for_kind(*kind, support)?);
    }
    Ok(programs)
}
