//! Syscall and tracepoint probes.

use std::collections::BTreeMap;

use callscope_probe::Provider;

use super::{Resolver, Wish};
use crate::Error;
use crate::event::{Catalogue, names_event};
use crate::probed::Probed;

impl Resolver<'_> {
    pub(super) fn events(&mut self, provider: Provider) -> Result<(), Error> {
        let wishes = self.wishes(provider);
        if wishes.is_empty() {
            return Ok(());
        }
        let object = Catalogue::object(provider);
        let catalogue = Catalogue::read(self.kernel, provider)?;
        let mut wanted = BTreeMap::<&str, Vec<Wish<'_>>>::new();
        for wish in wishes {
            if wish.trigger && provider == Provider::Tracepoint {
                self.unmatched.push(super::not_a_trigger().about(wish.spec.subject(), object));
                continue;
            }
            let mut names = catalogue.matching(wish.spec).peekable();
            if names.peek().is_none() {
                self.unmatched.push(catalogue.missing(wish.spec));
            }
            let is_excluded = |name| self.excludes(provider).any(|spec| names_event(spec, name));
            for name in names.filter(|name| wish.trigger || !is_excluded(name)) {
                wanted.entry(name).or_default().push(wish);
            }
        }
        let mut places = Vec::new();
        for (name, wishes) in wanted {
            let with_types = wishes.iter().any(|wish| wish.spec.reads_values());
            match catalogue.event(name) {
                Ok(event) => places.push((Probed::event(self.kernel, &*event, with_types), wishes)),
                Err(error) => self.resolution.refusals.push(error.about(name, object)),
            }
        }
        self.add(places.into_iter());
        Ok(())
    }
}
