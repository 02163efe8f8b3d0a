//! Probes on the calls of kernel functions.

use std::collections::BTreeMap;

use callscope_probe::{Provider, Spec};
use rustc_hash::FxHashSet;

use super::{Resolver, Wish};
use crate::Error;
use crate::call::{self, Signature};
use crate::select::{self, Found};

/// The functions to probe by address, each with the specs that ask for it. One that is there only
/// because a trigger may call it has none.
pub(super) type Wanted<'a> = BTreeMap<u64, (Found<'a>, Vec<Wish<'a>>)>;

impl<'a> Resolver<'a> {
    pub(super) fn functions(&mut self) -> Result<(), Error> {
        let mut wanted = Wanted::new();
        let mut excluded = FxHashSet::default();
        for spec in self.excludes(Provider::Kernel) {
            excluded.extend(self.matching(spec)?.iter().map(Found::address));
        }
        for wish in self.wishes(Provider::Kernel) {
            self.want(wish, &excluded, &mut wanted)?;
        }
        self.beneath_triggers(&excluded, &mut wanted)?;
        self.check_count(wanted.len())?;
        for (found, wishes) in wanted.into_values() {
            let mut target = call::target(found, Signature::from_btf(found).as_ref());
            target.trigger = wishes.iter().any(|wish| wish.trigger);
            self.resolution.targets.push(target);
        }
        Ok(())
    }

    fn matching(&self, spec: &Spec) -> Result<Vec<Found<'a>>, Error> {
        let images = select::images(self.kernel.images()?, spec);
        Ok(images
            .flat_map(|image| spec.function.iter().flat_map(|p| select::functions(image, p)))
            .collect())
    }

    fn want(
        &mut self,
        wish: Wish<'a>,
        excluded: &FxHashSet<u64>,
        wanted: &mut Wanted<'a>,
    ) -> Result<(), Error> {
        let mut matches = self.matching(wish.spec)?;
        if matches.is_empty() {
            self.unmatched.push(self.kernel.missing(self.kernel.images()?, wish.spec));
        }
        matches.retain(|found| wish.trigger || !excluded.contains(&found.address()));
        let mut refusals = Vec::new();
        for found in &matches {
            match found.objection(!wish.spec.is_glob())? {
                Some(objection) => refusals.push(found.refusal(objection)),
                None => wanted.entry(found.address()).or_insert((*found, Vec::new())).1.push(wish),
            }
        }
        if wish.trigger && refusals.len() == matches.len() {
            self.unmatched.extend(refusals.into_iter().next());
        } else {
            self.resolution.refusals.extend(refusals);
        }
        Ok(())
    }
}
