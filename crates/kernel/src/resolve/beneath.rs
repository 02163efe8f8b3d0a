//! Everything that a kernel trigger calls.

use std::cell::RefCell;
use std::collections::BTreeMap;

use callscope_model::Reason;
use callscope_probe::{Pattern, Provider, Spec};
use rustc_hash::FxHashSet;

use super::Resolver;
use super::functions::Wanted;
use crate::Error;
use crate::closure;
use crate::event::names_event;
use crate::select::{self, Found};
use crate::syscall;

/// How many of a trigger's direct callees are probed where not all functions can be.
const MOST_REACHED: usize = 150;

impl<'a> Resolver<'a> {
    /// Adds the callees of the triggers, if the user has not chosen other probes.
    ///
    /// Where not all functions can be probed, the user is asked to name the modules that indirect
    /// calls lead to, so there whole modules add to the callees and do not replace them.
    pub(super) fn beneath_triggers(
        &mut self,
        excluded: &FxHashSet<u64>,
        wanted: &mut Wanted<'a>,
    ) -> Result<(), Error> {
        let is_call = |spec: &Spec| matches!(spec.provider, Provider::Kernel | Provider::Syscall);
        if !self.request.triggers.iter().any(is_call)
            || self.request.has_sets
            || !self.request.probes.iter().all(is_whole_module)
            || self.unmatched.len() >= self.request.triggers.len() + self.request.probes.len()
        {
            return Ok(());
        }
        let everything = self.everything()?;
        if everything.is_some() && !self.request.probes.is_empty() {
            return Ok(());
        }

        let unsafe_ones = RefCell::new(BTreeMap::new());
        let accept = |found: &Found<'a>| {
            if excluded.contains(&found.address()) {
                return false;
            }
            let objection = found.objection(false);
            if let Ok(Some(error)) = &objection
                && matches!(error.reason, Reason::UnsafeToProbe | Reason::Blacklisted)
                && found.image.is_traceable(found.code) == Ok(true)
            {
                unsafe_ones.borrow_mut().insert(found.address(), found.refusal(error.clone()));
            }
            objection == Ok(None)
        };
        let callees = match everything {
            Some(everything) => everything,
            None => self.closure(wanted, accept)?,
        };
        for found in callees.into_iter().filter(accept) {
            wanted.entry(found.address()).or_insert((found, Vec::new()));
        }
        let left_out = unsafe_ones.take().into_iter().filter(|(at, _)| !wanted.contains_key(at));
        self.resolution.refusals.extend(left_out.map(|(_, refusal)| refusal));
        Ok(())
    }

    /// Every function that has an ftrace site, since a call through a pointer may lead anywhere.
    /// `None` if they cannot all be probed at once.
    fn everything(&self) -> Result<Option<Vec<Found<'a>>>, Error> {
        if !self.limits.multi {
            return Ok(None);
        }
        let any = Pattern::new("*");
        let mut all = Vec::new();
        for found in self.kernel.images()?.iter().flat_map(|image| select::functions(image, &any)) {
            if found.image.is_traceable(found.code)? {
                all.push(found);
            }
        }
        let fits = self.limits.most_functions.is_none_or(|most| all.len() <= most);
        Ok(fits.then_some(all))
    }

    fn closure(
        &mut self,
        wanted: &Wanted<'a>,
        accept: impl Fn(&Found<'a>) -> bool,
    ) -> Result<Vec<Found<'a>>, Error> {
        let images = self.kernel.images()?;
        let (triggers, probes): (Vec<_>, Vec<_>) =
            wanted.values().partition(|(_, wishes)| wishes.iter().any(|wish| wish.trigger));
        let [mut roots, probes] =
            [triggers, probes].map(|all| all.iter().map(|(found, _)| *found).collect::<Vec<_>>());
        let handlers = self.syscall_handlers()?;
        roots.extend(&handlers);

        let mut callees = closure::reached(images, &roots, MOST_REACHED, accept)?;
        if probes.is_empty() {
            let disks = self.kernel.system.disk_file_systems();
            let module = disks.iter().find(|name| images.iter().any(|image| *image.name == **name));
            let why = if self.limits.multi {
                "with so many possible CPUs, probing every function would take too much of this \
                 kernel's memory"
            } else {
                "this kernel has no multi links"
            };
            self.resolution.notes.push(format!(
                "{why}, so only the nearest {} functions that the trigger reaches by \
                 direct calls are traced; to follow calls through pointers, add the modules that \
                 they lead to, for example 'kernel:{}!*'",
                callees.len(),
                module.map_or("ext4", String::as_str),
            ));
        }
        // The calls in a module's file lead nowhere until it is loaded.
        for root in roots.iter().filter(|root| root.image.origin.build().is_some()) {
            callees.extend(select::functions(root.image, &Pattern::new("*")));
        }
        callees.extend(handlers.into_iter().chain(closure::bridges(images, &probes)?));
        Ok(callees)
    }

    /// The functions that the syscalls among the triggers start in.
    fn syscall_handlers(&self) -> Result<Vec<Found<'a>>, Error> {
        let image = &*self.kernel.images()?[0];
        let triggers = self.wishes(Provider::Syscall);
        let is_trigger = |name| triggers.iter().any(|wish| names_event(wish.spec, name));
        let names = syscall::ALL.iter().map(|syscall| syscall.name).filter(|name| is_trigger(name));
        let handler = |name| match name {
            "umount2" => "umount",
            "sendfile" => "sendfile64",
            same => same,
        };
        let symbols = names.map(handler).flat_map(|name| {
            ["", "new"]
                .map(|new| format!("{}{new}{name}", callscope_arch::Linux::HOST.handler_prefix))
        });
        let code = symbols.filter_map(|symbol| image.symbols.named(&symbol).next());
        Ok(code.map(|code| Found { image, code }).collect())
    }
}

/// `kernel:MODULE!*`.
fn is_whole_module(spec: &Spec) -> bool {
    let takes_all = spec.function.as_ref().is_some_and(|pattern| pattern.as_str() == "*");
    spec.provider == Provider::Kernel && spec.object.is_some() && spec.source.is_none() && takes_all
}
