//! Resolves the kernel's share of a request, again whenever it or the loaded modules change.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Result, ensure};
use callscope_bpf::{Needs, ProbeKind, Refusals, Support, probed_late};
use callscope_elf::DebugSearch;
use callscope_kernel::{Kernel, Limits};
use callscope_model::{
    Consumer, Ids, Item, KERNEL_PID, ModuleBuild, Object, Reason, Refusal, Target,
};
use callscope_probe::{Provider, Request};
use callscope_report::escape;

use crate::say;
use crate::session::user::describe;

/// The upper half of the address space.
const KERNEL_ADDRESSES: std::ops::Range<u64> = 1 << 63..u64::MAX;

pub struct KernelProbes {
    pub kernel: Kernel,
    /// What the engine can attach. A failed trial may lower it.
    pub support: Support,
    /// The consumer has the symbols of the modules that are loaded now.
    symbols_sent: bool,
    /// The modules that had targets in the last resolution.
    probed_objects: HashSet<Arc<str>>,
    pub refusals: Refusals,
    notes: HashSet<String>,
    /// The builds of the awaited modules that have probes.
    builds: Vec<Arc<ModuleBuild>>,
}

impl KernelProbes {
    pub fn new(support: Support, search: &DebugSearch) -> KernelProbes {
        KernelProbes {
            kernel: Kernel::running(search),
            support,
            symbols_sent: false,
            probed_objects: HashSet::new(),
            refusals: Refusals::default(),
            notes: HashSet::new(),
            builds: Vec::new(),
        }
    }

    /// Fails if a probe matches nothing, unless loading a module may change that.
    pub fn resolve(
        &mut self,
        request: &Request,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<Vec<Target>> {
        if has_provider(request, Provider::Kernel) {
            self.support.kprobes()?;
        }
        let targets = self.resolve_leniently(request, ids, consumer)?;
        for refusal in self.kernel.unmatched() {
            ensure!(refusal.reason == Reason::ModuleNotLoaded, "{}", describe(&refusal));
            self.note(format!("{}; it will be probed once the module is loaded", refusal.message));
        }
        Ok(targets)
    }

    /// What the engine must have ready for these targets, and for the modules that are awaited.
    pub fn needs(&self, targets: &[Target]) -> Result<Needs> {
        let mut needs = Needs::of(targets, &self.kernel.module_builds());
        if !self.kernel.unmatched().is_empty() {
            needs.kinds.insert(ProbeKind::Function);
        }
        find_landmarks(&self.kernel, &mut needs)?;
        Ok(needs)
    }

    /// The targets, if modules have come or gone since the last time.
    pub fn refresh(
        &mut self,
        request: &Request,
        ids: &mut Ids,
        consumer: &mut dyn Consumer,
    ) -> Result<Option<Vec<Target>>> {
        if !self.kernel.refresh()? {
            return Ok(None);
        }
        log::info!("the loaded modules have changed, so the kernel probes are resolved again");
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
    ) -> Result<Vec<Target>> {
        let limits = self.limits(request)?;
        let resolution = self.kernel.resolve(request, &limits)?;
        log::info!(
            "the kernel probes come to {} targets and {} refusals, under {limits:?}",
            resolution.targets.len(),
            resolution.refusals.len()
        );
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
        Ok(resolution.targets)
    }

    /// Reads the kernel's symbols only if the request may probe functions, since that takes a while.
    fn limits(&self, request: &Request) -> Result<Limits> {
        let has_bare_syscall_trigger =
            request.probes.iter().all(|it| it.provider == Provider::Kernel)
                && request.triggers.iter().any(|it| it.provider == Provider::Syscall);
        let mut needs = Needs::default();
        if has_provider(request, Provider::Kernel) || has_bare_syscall_trigger {
            needs.kinds.insert(ProbeKind::Function);
            find_landmarks(&self.kernel, &mut needs)?;
        }
        Ok(Limits {
            multi: self.support.has_multi_kprobes(),
            most_functions: needs.landmarks.most_functions(),
        })
    }

    /// These builds now have their probes. Tells the user of those that replace another.
    pub fn announce(&mut self, builds: Vec<Arc<ModuleBuild>>) {
        for build in &builds {
            let mut earlier = self.builds.iter().filter(|old| old.name == build.name).peekable();
            if earlier.peek().is_some() && earlier.all(|old| old.id != build.id) {
                say(format_args!(
                    "{} was rebuilt, and its new probes are ready",
                    escape(&build.name)
                ));
            }
        }
        self.builds = builds;
    }

    pub fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            say(&note);
            self.notes.insert(note);
        }
    }
}

/// Looks up the places at which the kinds of probe in `needs` are tried.
pub fn find_landmarks(kernel: &Kernel, needs: &mut Needs) -> Result<()> {
    if needs.kinds.contains(&ProbeKind::Function) || needs.kinds.contains(&ProbeKind::Instruction) {
        needs.landmarks.find_functions(|name| kernel.symbol_address(name))?;
    }
    if needs.kinds.contains(&ProbeKind::Tracepoint) {
        needs.landmarks.find_tracepoints(|category, name| kernel.tracepoint_id(category, name))?;
    }
    Ok(())
}

fn has_provider(request: &Request, provider: Provider) -> bool {
    request.probes.iter().chain(&request.triggers).any(|spec| spec.provider == provider)
}
