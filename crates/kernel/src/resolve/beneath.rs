//! Everything that a kernel trigger calls.

use callscope_probe::{Pattern, Provider, Spec};
use rustc_hash::FxHashSet;

use super::Resolver;
use super::functions::Wanted;
use crate::Error;
use crate::closure;
use crate::event::names_event;
use crate::select::{self, Found};
use crate::syscall;

/// How many of a trigger's direct callees are probed where there are no multi links.
const MOST_REACHED: usize = 150;

impl<'a> Resolver<'a> {
    /// Adds the callees of the triggers, if the user has not chosen other probes.
    ///
    /// Without multi links the user is asked to name the modules that indirect calls lead to, so
    /// there whole modules add to the callees and do not replace them.
    pub(super) fn beneath_triggers(
        &mut self,
        excluded: &FxHashSet<u64>,
        wanted: &mut Wanted<'a>,
    ) -> Result<(), Error> {
        let is_call = |spec: &Spec| matches!(spec.provider, Provider::Kernel | Provider::Syscall);
        let adds = |spec| !self.limits.multi && is_whole_module(spec);
        if !self.request.triggers.iter().any(is_call)
            || self.request.has_sets
            || !self.request.probes.iter().all(adds)
            || self.unmatched.len() >= self.request.triggers.len() + self.request.probes.len()
        {
            return Ok(());
        }
        let accept = |found: &Found<'_>| {
            !excluded.contains(&found.address()) && matches!(found.objection(false), Ok(None))
        };
        let callees =
            if self.limits.multi { self.everything()? } else { self.closure(wanted, accept)? };
        for found in callees.into_iter().filter(accept) {
            wanted.entry(found.address()).or_insert((found, Vec::new()));
        }
        Ok(())
    }

    /// A call through a pointer may lead anywhere, and the gate keeps the rest quiet.
    fn everything(&self) -> Result<Vec<Found<'a>>, Error> {
        let any = Pattern::new("*");
        Ok(self.kernel.images()?.iter().flat_map(|image| select::functions(image, &any)).collect())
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
            self.resolution.notes.push(format!(
                "this kernel has no multi links, so only the nearest {} functions that the trigger reaches by \
                 direct calls are traced; to follow calls through pointers, add the modules that \
                 they lead to, for example 'kernel:{}!*'",
                callees.len(),
                module.map_or("ext4", String::as_str),
            ));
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
        let symbols = names
            .map(handler)
            .flat_map(|name| [format!("__x64_sys_{name}"), format!("__x64_sys_new{name}")]);
        let code = symbols.filter_map(|symbol| image.symbols.named(&symbol).next());
        Ok(code.map(|code| Found { image, code }).collect())
    }
}

/// `kernel:MODULE!*`.
fn is_whole_module(spec: &Spec) -> bool {
    let takes_all = spec.function.as_ref().is_some_and(|pattern| pattern.as_str() == "*");
    spec.provider == Provider::Kernel && spec.object.is_some() && spec.source.is_none() && takes_all
}
