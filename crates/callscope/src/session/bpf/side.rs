//! Joins the resolvers to the BPF engine.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use callscope_bpf::{Engine, Options, ProbeKind, Support};
use callscope_contract::Inbox;
use callscope_model::{Consumer, Ids, Item, ModuleBuild, Place, Reason, Target};
use callscope_probe::Request;
use callscope_uprobes::{Subject, Uprobes};

use super::kernel::KernelProbes;
use super::{Scope, Setup};
use crate::say;
use crate::session::user::describe;

/// How often to look for new modules and libraries.
const REFRESH_PERIOD: Duration = Duration::from_millis(100);
/// So many links take about a second to close.
const NOTICEABLE_LINKS: usize = 20;
/// So many links take several seconds to close.
const SLOW_LINKS: usize = 100;

pub struct BpfSide {
    engine: Engine,
    kernel: KernelProbes,
    uprobes: Option<Uprobes>,
    request: Request,
    refreshed: Instant,
}

impl BpfSide {
    /// Whether this kernel and this user allow the engine to start.
    pub fn is_available() -> bool {
        Support::detect().inspect_err(|missing| log::info!("no BPF engine: {missing}")).is_ok()
    }

    /// Resolves and attaches. Fails if a probe matches nothing and never can.
    pub fn start(setup: &Setup<'_>, ids: &mut Ids, consumer: &mut dyn Consumer) -> Result<BpfSide> {
        let filter = setup.tasks.compile()?;
        let support = Support::detect()?;
        log::info!("the kernel offers {support:?}");
        let request = setup.request.clone();
        let mut kernel = KernelProbes::new(support, setup.search);
        let targets = kernel.resolve(&request, ids, consumer)?;
        let mut needs = kernel.needs(&targets)?;
        let mut uprobes = None;
        if setup.uprobes {
            needs.kinds.insert(ProbeKind::Uprobe);
            let subject = match setup.scope {
                Scope::Command { pid, program } => Subject::Command { pid, program },
                Scope::Process(pid) => Subject::Process(pid),
                Scope::All => Subject::All,
            };
            let mut found = Uprobes::new(subject, &request, setup.search, support, ids, consumer)?;
            found.resolve(&request, ids, consumer).map_err(explain)?;
            uprobes = Some(found);
        }
        // A condition that waits for a return is applied to the records, and so is nesting with
        // user calls. Probes that come later could have such a condition.
        let can_add_up = !setup.patched
            && !setup.uprobes
            && !request.has_sets
            && request.triggers.is_empty()
            && kernel.unmatched().is_empty()
            && targets.iter().all(|target| target.function.exit.keep_if.is_none());
        let options = Options {
            scope: match setup.scope {
                Scope::Command { pid, .. } => callscope_bpf::Scope::Command(pid),
                Scope::Process(pid) => callscope_bpf::Scope::Process(pid),
                Scope::All => callscope_bpf::Scope::All(filter),
            },
            triggered: !request.triggers.is_empty()
                && !uprobes.as_ref().is_some_and(Uprobes::has_go),
            interrupts: setup.interrupts,
            patched: setup.patched,
            absorb_bursts: setup.wait_when_full,
            aggregation: setup.aggregation.filter(|_| can_add_up),
        };
        let engine = Engine::start(support, &options, &needs, ids, consumer)?;
        let mut side = BpfSide { engine, kernel, uprobes, request, refreshed: Instant::now() };
        side.put_in_force(setup.request, targets, ids, consumer)?;
        if let Some(uprobes) = &mut side.uprobes {
            uprobes.place(&mut side.engine, ids, consumer)?;
        }
        side.refreshed = Instant::now();
        Ok(side)
    }

    /// Makes `targets`, which `request` has been resolved to, the kernel probes in force.
    fn put_in_force(
        &mut self,
        request: &Request,
        mut targets: Vec<Target>,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<()> {
        self.engine.prepare(&self.kernel.needs(&targets)?)?;
        for workaround in self.engine.take_workarounds() {
            self.kernel.note(workaround);
        }
        // A slower kind of link takes fewer functions.
        if self.engine.support() != self.kernel.support {
            self.kernel.support = self.engine.support();
            targets = self.kernel.resolve(request, ids, consumer)?;
        }
        if !self.engine.support().has_multi_kprobes() && targets.len() >= SLOW_LINKS {
            let note = "this kernel attaches probes one at a time, so this will take a while";
            self.kernel.note(note.to_owned());
        } else if targets.iter().filter(|it| matches!(it.place, Place::Point { .. })).count()
            >= SLOW_LINKS
        {
            let note = "the kernel places probes on lines and inlined calls one at a time, so this \
                        may take a while";
            self.kernel.note(note.to_owned());
        }
        let kernel = &self.kernel.kernel;
        let builds = kernel.module_builds();
        let find = |build: &ModuleBuild| kernel.loaded_sections(build);
        let refusals = self.engine.set_kernel_targets(targets, &builds, find, ids, consumer)?;
        self.kernel.announce(builds);
        Ok(self.kernel.refusals.report(refusals, consumer)?)
    }

    /// Passes on what has happened, without blocking. Returns whether there was a lot.
    pub fn poll(
        &mut self,
        inbox: &mut Inbox,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<bool> {
        if self.refreshed.elapsed() >= REFRESH_PERIOD || self.kernel.kernel.has_rebuilt_module() {
            // What is attached goes on working, so code that cannot be probed ends nothing.
            if let Err(error) = self.refresh(ids, consumer) {
                say(format_args!("cannot probe newly loaded code: {error:#}"));
            }
            self.refreshed = Instant::now();
        }
        Ok(match &mut self.uprobes {
            Some(uprobes) => self.engine.poll(inbox, &mut uprobes.before(consumer))?,
            None => self.engine.poll(inbox, consumer)?,
        })
    }

    /// Puts another set of probes in force.
    pub fn switch(
        &mut self,
        request: &Request,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<()> {
        let targets = self.kernel.resolve(request, ids, consumer)?;
        if let Some(uprobes) = &mut self.uprobes {
            uprobes.resolve(request, ids, consumer).map_err(explain)?;
            uprobes.place(&mut self.engine, ids, consumer)?;
        }
        self.put_in_force(request, targets, ids, consumer)?;
        self.request = request.clone();
        Ok(())
    }

    /// Stops recording and passes on what is left, losses too. Returns the functions probed.
    pub fn finish(mut self, inbox: &mut Inbox, consumer: &mut dyn Consumer) -> Result<u64> {
        for refusal in self.kernel.unmatched() {
            consumer.accept(Item::Skipped(Arc::new(refusal)))?;
        }
        let mut probed = self.engine.probed();
        match &mut self.uprobes {
            Some(uprobes) => {
                probed += uprobes.probed();
                self.engine.stop(inbox, &mut uprobes.before(consumer))?;
            }
            None => self.engine.stop(inbox, consumer)?,
        }
        if self.engine.links() >= NOTICEABLE_LINKS
            && let Err(error) = self.engine.detach_in_background()
        {
            log::info!("{error}");
        }
        let links = self.engine.links();
        if links >= SLOW_LINKS {
            consumer.flush()?;
            say(format_args!("the trace is over; detaching {links} probes"));
        }
        Ok(probed)
    }

    fn refresh(&mut self, ids: &mut Ids, consumer: &mut dyn Consumer) -> Result<()> {
        if let Some(targets) = self.kernel.refresh(&self.request, ids, consumer)? {
            self.put_in_force(&self.request.clone(), targets, ids, consumer)?;
        }
        if let Some(uprobes) = &mut self.uprobes {
            uprobes.refresh(&mut self.engine, ids, consumer)?;
        }
        Ok(())
    }
}

/// Words a probe that matches nothing as every other refusal is worded.
fn explain(error: callscope_uprobes::Error) -> anyhow::Error {
    let callscope_uprobes::Error::Unmatched(refusal) = error else { return error.into() };
    let mut text = describe(&refusal);
    if refusal.reason == Reason::NotFound {
        text += "\ncallscope: for uprobes, a file that is loaded later must be named by its path, as \
                 in './plugin.so!*'";
    }
    anyhow!(text)
}
