//! Checks the probe sets that start off, so that a slip is not found only when one is needed.

use std::sync::Arc;

use callscope_elf::Elf;
use callscope_kernel::{Kernel, Limits};
use callscope_model::{Reason, Refusal};
use callscope_probe::{Request, Resolver, objects_of};

use super::target::Decision;
use super::user::describe;
use crate::query::loaded_by;
use crate::say;

/// Warns of each probe that would match nothing if its set were switched on now.
pub fn check(decision: &Decision) {
    if decision.sets.dormant().next().is_none() {
        return;
    }
    let objects = user_objects(decision);
    let mut kernel = Kernel::running(&decision.search);
    for (name, specs) in decision.sets.dormant() {
        let request = Request { probes: specs.to_vec(), has_sets: true, ..Request::default() };
        let mut refusals = in_kernel(&mut kernel, &request);
        if !objects.is_empty() {
            let mut resolver = Resolver::new(Request { vector_registers: true, ..request });
            for (index, object) in objects.iter().enumerate() {
                resolver.resolve(object, index == 0);
            }
            refusals.extend(resolver.unmatched());
        }
        for refusal in refusals {
            say(format_args!("warning: in the set {name}: {}", describe(&refusal)));
        }
    }
}

/// The program and then its libraries. If they cannot be read, the engine will say why.
fn user_objects(decision: &Decision) -> Vec<Arc<Elf>> {
    match (&decision.program, decision.pids.first()) {
        _ if decision.user_engine.is_none() => Vec::new(),
        (Some(program), _) => objects_of(&program.binary, &decision.search).unwrap_or_default(),
        (None, Some(pid)) => loaded_by(*pid, decision.search.clone()).unwrap_or_default(),
        (None, None) => Vec::new(),
    }
}

fn in_kernel(kernel: &mut Kernel, request: &Request) -> Vec<Refusal> {
    // What the engine can attach is known only once it has started.
    let limits = Limits { multi: true, most_functions: None };
    if let Err(error) = kernel.resolve(request, &limits) {
        return vec![error.about("*", "vmlinux")];
    }
    let mut refusals = kernel.unmatched();
    refusals.retain(|refusal| refusal.reason != Reason::ModuleNotLoaded);
    refusals
}
