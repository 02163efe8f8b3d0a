//! Resolves the kernel's share of a request, again whenever it or the loaded modules change.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Result, ensure};
use callscope_bpf::{KernelTargets, Support};
use callscope_elf::DebugSearch;
use callscope_kernel::{Kernel, Limits};
use callscope_model::{Consumer, Ids, Item, KERNEL_PID, Object, Reason, Refusal};
use callscope_probe::{Provider, Request};

use super::refusals::{Refusals, probed_late};
use crate::say;
use crate::session::user::describe;

/// The upper half of the address space.
const KERNEL_ADDRESSES: std::ops::Range<u64> = 1 << 63..u64::MAX;

pub struct KernelProbes {
    kernel: Kernel,
    support: Support,
    /// The consumer has the symbols of the modules that are loaded now.
    symbols_sent: bool,
    /// The modules that had targets in the last resolution.
    probed_objects: HashSet<Arc<str>>,
    refusals: Refusals,
    notes: HashSet<String>,
}

impl KernelProbes {
    pub fn new(support: Support, search: &DebugSearch) -> KernelProbes {
        let (kernel, (probed_objects, refusals, notes)) =
            (Kernel::running(search), Default::default());
        KernelProbes { kernel, support, symbols_sent: false, probed_objects, refusals, notes }
    }

    /// Fails if a probe matches nothing, unless loading a module may change that.
    pub fn resolve(
        &mut self,
        request: &Request,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<KernelTargets> {
        if has_kernel_functions(request) {
            self.support.kprobes()?;
        }
        let targets = self.resolve_leniently(request, ids, consumer)?;
        for refusal in self.kernel.unmatched() {
            ensure!(refusal.reason == Reason::ModuleNotLoaded, "{}", describe(&refusal));
            self.note(format!("{}; it will be probed once the module is loaded", refusal.message));
        }
        Ok(targets)
    }

    /// The targets, if modules have come or gone since the last time.
    pub fn refresh(
        &mut self,
        request: &Request,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<Option<KernelTargets>> {
        if !self.kernel.refresh()? {
            return Ok(None);
        }
        self.symbols_sent = false;
        let before = std::mem::take(&mut self.probed_objects);
        let targets = self.resolve_leniently(request, ids, consumer)?;
        let late = self.probed_objects.difference(&before).map(|module| {
            let remedy = format!("to see its first calls too, run `modprobe {module}` beforehand");
            probed_late(module, remedy)
        });
        self.refusals.report(late.collect(), consumer)?;
        Ok(Some(targets))
    }

    /// Why probes still have no target.
    pub fn unmatched(&self) -> Vec<Refusal> {
        self.kernel.unmatched()
    }

    fn resolve_leniently(
        &mut self,
        request: &Request,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<KernelTargets> {
        let limits = Limits { multi: self.support.has_multi_kprobes() };
        let resolution = self.kernel.resolve(request, &limits)?;
        resolution.notes.into_iter().for_each(|note| self.note(note));
        self.refusals.report(resolution.refusals, consumer)?;
        let objects = resolution.targets.iter().map(|target| Arc::clone(&target.function.object));
        self.probed_objects = objects.collect();
        if resolution.names_code && !self.symbols_sent {
            self.symbols_sent = true;
            let id = ids.object();
            let symbols = self.kernel.symbols();
            let object = Object { id, path: Box::default(), build_id: Box::default(), symbols };
            consumer.accept(Item::Object(Arc::new(object)))?;
            consumer.accept(Item::Mapped {
                pid: KERNEL_PID,
                object: id,
                bias: 0,
                range: KERNEL_ADDRESSES,
            })?;
        }
        // This function went away with the pool.
        let pooled_return_hooks = has_kernel_functions(request)
            && self.kernel.symbol_address("fprobe_exit_handler").is_some();
        Ok(KernelTargets { targets: resolution.targets, pooled_return_hooks })
    }

    fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            say(&note);
            self.notes.insert(note);
        }
    }
}

fn has_kernel_functions(request: &Request) -> bool {
    request.probes.iter().chain(&request.triggers).any(|spec| spec.provider == Provider::Kernel)
}
