//! Joins the resolvers to the BPF engine.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use callscope_bpf::{Engine, Options, Support};
use callscope_model::{Consumer, Ids, Inbox, Item};
use callscope_probe::Request;

use super::probes::{KernelProbes, has_kernel_functions};
use super::{Scope, Setup};
use crate::say;

/// How often to look for new modules and libraries.
const REFRESH_PERIOD: Duration = Duration::from_millis(100);

pub struct KernelSide {
    engine: Engine,
    kernel: KernelProbes,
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
        let mut kernel = KernelProbes::new(support, setup.search)?;
        let targets = kernel.resolve(&request, ids, consumer)?;
        let options = Options {
            scope: match setup.scope {
                Scope::Command { pid, .. } => callscope_bpf::Scope::Command(pid),
                Scope::Process(pid) => callscope_bpf::Scope::Process(pid),
                Scope::All => callscope_bpf::Scope::All,
            },
            triggered: !request.triggers.is_empty(),
            patched: setup.patched,
            uprobes: setup.uprobes,
            absorb_bursts: matches!(setup.scope, Scope::Command { .. }),
            pooled_return_hooks: has_kernel_functions(&request) && kernel.has_pooled_return_hooks(),
        };
        let engine = Engine::start(support, options, targets, ids, consumer)?;
        Ok(KernelSide { engine, kernel, request, refreshed: Instant::now() })
    }

    /// Passes on what has happened, without blocking. Returns whether there was anything.
    pub fn poll(
        &mut self,
        inbox: &mut Inbox,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<bool> {
        if self.refreshed.elapsed() >= REFRESH_PERIOD {
            // What is attached goes on working, so a module that cannot be probed ends nothing.
            if let Err(error) = self.refresh(ids, consumer) {
                say(format_args!("cannot follow a change of modules: {error:#}"));
            }
            self.refreshed = Instant::now();
        }
        Ok(self.engine.poll(inbox, consumer)?)
    }

    /// Puts another set of probes in force.
    pub fn switch(
        &mut self,
        request: &Request,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<()> {
        let targets = self.kernel.resolve(request, ids, consumer)?;
        self.engine.set_kernel_targets(targets, ids, consumer)?;
        self.request = request.clone();
        Ok(())
    }

    /// Stops recording and passes on what is left, losses too. Returns the functions probed.
    pub fn finish(
        self,
        inbox: &mut Inbox,
        _: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<u64> {
        for refusal in self.kernel.unmatched() {
            consumer.accept(Item::Skipped(Arc::new(refusal)))?;
        }
        let probed = self.engine.probed();
        self.engine.finish(inbox, consumer)?;
        Ok(probed)
    }

    fn refresh(&mut self, ids: &mut Ids, consumer: &mut dyn Consumer) -> Result<()> {
        if let Some(targets) = self.kernel.refresh(&self.request, ids, consumer)? {
            self.engine.set_kernel_targets(targets, ids, consumer)?;
        }
        Ok(())
    }
}
