//! Joins the resolvers to the BPF engine.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use callscope_bpf::{Engine, Options, Support};
use callscope_model::{Consumer, Ids, Inbox, Item};
use callscope_probe::Request;

use super::probes::KernelProbes;
use super::uprobes::Uprobes;
use super::{Scope, Setup};
use crate::say;

/// How often to look for new modules and libraries.
const REFRESH_PERIOD: Duration = Duration::from_millis(100);
/// So many links take several seconds to close.
const SLOW_LINKS: usize = 100;

pub struct KernelSide {
    engine: Engine,
    kernel: KernelProbes,
    uprobes: Option<Uprobes>,
    request: Request,
    refreshed: Instant,
}

impl KernelSide {
    /// Resolves and attaches. Fails if a probe matches nothing and never can.
    pub fn start(
        setup: &Setup<'_>,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<KernelSide> {
        let (support, request) = (Support::detect()?, setup.request.clone());
        let mut kernel = KernelProbes::new(support, setup.search);
        let targets = kernel.resolve(&request, ids, consumer)?;
        let mut uprobes =
            setup.uprobes.then(|| Uprobes::new(setup, support, ids, consumer)).transpose()?;
        if let Some(uprobes) = &mut uprobes {
            uprobes.resolve(&request, ids, consumer)?;
        }
        let options = Options {
            scope: match setup.scope {
                Scope::Command { pid, .. } => callscope_bpf::Scope::Command(pid),
                Scope::Process(pid) => callscope_bpf::Scope::Process(pid),
                Scope::All => callscope_bpf::Scope::All,
            },
            triggered: !request.triggers.is_empty()
                && !uprobes.as_ref().is_some_and(Uprobes::has_go),
            patched: setup.patched,
            uprobes: setup.uprobes,
            absorb_bursts: setup.wait_when_full,
        };
        if !support.has_multi_kprobes() && targets.targets.len() >= SLOW_LINKS {
            say(
                "this kernel attaches and detaches probes one at a time, so this will take a while",
            );
        }
        let mut engine = Engine::start(support, options, targets, ids, consumer)?;
        if let Some(uprobes) = &mut uprobes {
            uprobes.place(&mut engine, ids, consumer)?;
        }
        Ok(KernelSide { engine, kernel, uprobes, request, refreshed: Instant::now() })
    }

    /// Passes on what has happened, without blocking. Returns whether there was a lot.
    pub fn poll(
        &mut self,
        inbox: &mut Inbox,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<bool> {
        if self.refreshed.elapsed() >= REFRESH_PERIOD {
            // What is attached goes on working, so code that cannot be probed ends nothing.
            if let Err(error) = self.refresh(ids, consumer) {
                say(format_args!("cannot probe newly loaded code: {error:#}"));
            }
            self.refreshed = Instant::now();
        }
        Ok(match &mut self.uprobes {
            Some(uprobes) => self.engine.poll(inbox, &mut uprobes.stacks.before(consumer))?,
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
            uprobes.resolve(request, ids, consumer)?;
            uprobes.place(&mut self.engine, ids, consumer)?;
        }
        self.engine.set_kernel_targets(targets, ids, consumer)?;
        self.request = request.clone();
        Ok(())
    }

    /// Stops recording and passes on what is left, losses too. Returns the functions probed.
    pub fn finish(mut self, inbox: &mut Inbox, consumer: &mut dyn Consumer) -> Result<u64> {
        for refusal in self.kernel.unmatched() {
            consumer.accept(Item::Skipped(Arc::new(refusal)))?;
        }
        let (mut probed, links) = (self.engine.probed(), self.engine.links());
        match &mut self.uprobes {
            Some(uprobes) => {
                probed += uprobes.probed();
                self.engine.stop(inbox, &mut uprobes.stacks.before(consumer))?;
            }
            None => self.engine.stop(inbox, consumer)?,
        }
        if links >= SLOW_LINKS {
            consumer.flush()?;
            say(format_args!("the trace is over; detaching {links} probes"));
        }
        Ok(probed)
    }

    fn refresh(&mut self, ids: &mut Ids, consumer: &mut dyn Consumer) -> Result<()> {
        if let Some(targets) = self.kernel.refresh(&self.request, ids, consumer)? {
            self.engine.set_kernel_targets(targets, ids, consumer)?;
        }
        if let Some(uprobes) = &mut self.uprobes {
            uprobes.refresh(&mut self.engine, ids, consumer)?;
        }
        Ok(())
    }
}
