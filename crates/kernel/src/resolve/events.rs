//! Syscall and tracepoint probes.

use std::collections::BTreeMap;

use callscope_probe::Provider;

use super::{Resolver, Wish};
use crate::Error;
use crate::event::{Catalogue, names_event};

impl Resolver<'_> {
    pub(super) fn events(&mut self, provider: Provider) -> Result<(), Error> {
        let wishes = self.wishes(provider);
        if wishes.is_empty() {
            return Ok(());
        }
        let catalogue = Catalogue::read(&self.kernel.system, provider)?;
        let mut wanted = BTreeMap::<&str, Vec<Wish<'_>>>::new();
        for wish in wishes {
            let mut names = catalogue.matching(wish.spec).peekable();
            if names.peek().is_none() {
                self.unmatched.push(catalogue.missing(wish.spec));
            }
            let is_excluded = |name| self.excludes(provider).any(|spec| names_event(spec, name));
            for name in names.filter(|name| wish.trigger || !is_excluded(name)) {
                wanted.entry(name).or_default().push(wish);
            }
        }
        for (name, wishes) in wanted {
            match catalogue.event(name) {
                Ok(event) => {
                    let mut target = event.target();
                    target.trigger = wishes.iter().any(|wish| wish.trigger);
                    self.resolution.targets.push(target);
                }
                Err(error) => {
                    self.resolution.refusals.push(error.about(name, Catalogue::object(provider)));
                }
            }
        }
        Ok(())
    }
}
