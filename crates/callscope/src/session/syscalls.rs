//! `syscall:` probes on the patch engine, which needs no privilege.

use anyhow::{Result, bail};
use callscope_elf::DebugSearch;
use callscope_kernel::{Kernel, Limits};
use callscope_model::{Architecture, Reason, Refusal, Target};
use callscope_probe::{Provider, Request};

use super::user::describe;

/// What the `syscall:` probes of a request come to. Any object of a process may make these calls.
#[derive(Default)]
pub struct Syscalls {
    pub targets: Vec<Target>,
    /// Until they have been reported.
    pub refusals: Vec<Refusal>,
}

impl Syscalls {
    /// Fails if a probe matches nothing, or asks for what only the kernel has.
    pub fn resolve(request: &Request) -> Result<Syscalls> {
        let mut own = Request { has_sets: true, ..request.clone() };
        own.probes.retain(|spec| spec.provider == Provider::Syscall);
        own.triggers.retain(|spec| spec.provider == Provider::Syscall);
        let mut kernel = Kernel::running(&DebugSearch::default());
        let resolution = kernel.resolve(&own, &Limits::default())?;
        if let Some(unmatched) = kernel.unmatched().first() {
            bail!("{}", describe(unmatched));
        }
        let is_only_one = resolution.targets.len() == 1;
        let mut syscalls = Syscalls { targets: Vec::new(), refusals: resolution.refusals };
        for target in resolution.targets {
            match callscope_sites::syscall_target(target, Architecture::HOST) {
                Ok(target) => syscalls.targets.push(target),
                Err(refusal) if is_only_one || refusal.reason == Reason::BadCapture => {
                    bail!("cannot probe syscall:{}: {}", refusal.function, describe(&refusal))
                }
                Err(refusal) => syscalls.refusals.push(refusal),
            }
        }
        Ok(syscalls)
    }
}
