//! `kernel:` probes.

use std::collections::BTreeMap;

use callscope_probe::Provider;
use rustc_hash::FxHashSet;

use super::{Resolver, Wish};
use crate::Error;
use crate::places::{Kind, Match, Search, only_inlined};
use crate::probed::{Probed, Typing};
use crate::select::Found;

/// The functions to probe by address, each with the specs that ask for it. One that is there only
/// because a trigger may call it has none.
pub(super) type Wanted<'a> = BTreeMap<u64, (Found<'a>, Vec<Wish<'a>>)>;

impl<'a> Resolver<'a> {
    pub(super) fn functions(&mut self) -> Result<(), Error> {
        let mut excluded = FxHashSet::default();
        for spec in self.excludes(Provider::Kernel) {
            match Search::new(self.kernel.images()?, spec).functions() {
                Ok(functions) => excluded.extend(functions.iter().map(Found::address)),
                Err(refusal) => self.unmatched.push(refusal),
            }
        }
        let mut wanted = Wanted::new();
        let mut points = Vec::new();
        for wish in self.wishes(Provider::Kernel) {
            let mut matches = self.probeable(wish);
            matches.retain(|place| wish.trigger || !excluded.contains(&place.found.address()));
            for Match { found, .. } in
                matches.extract_if(.., |place| matches!(place.kind, Kind::Call))
            {
                wanted.entry(found.address()).or_insert((found, Vec::new())).1.push(wish);
            }
            points.push((wish, matches));
        }
        self.beneath_triggers(&excluded, &mut wanted)?;
        let named: Vec<&Match<'a>> = points.iter().flat_map(|(_, matches)| matches).collect();
        let mut inlined = Vec::new();
        if self.request.inlined && !wanted.is_empty() {
            inlined = self.inlined_calls(&wanted, &named)?;
        }
        self.check_count(wanted.len(), named.len() + inlined.len())?;
        let awaited = wanted.values().filter(|(found, _)| found.image.origin.build().is_some());
        super::check_awaited_count(awaited.count())?;

        let kernel = self.kernel;
        let typing = Typing::for_functions(wanted.len());
        let calls = wanted
            .into_values()
            .map(|(found, wishes)| (Probed::call(kernel, found, typing), wishes));
        let points = points.iter().flat_map(|(wish, matches)| {
            matches.iter().map(move |place| (Probed::new(kernel, place, typing), vec![*wish]))
        });
        self.add(calls.chain(points));
        for place in &inlined {
            self.resolution.targets.push(Probed::new(kernel, place, typing).into_target());
        }
        Ok(())
    }

    /// The places of a spec that can be probed. The others are reported.
    fn probeable(&mut self, wish: Wish<'a>) -> Vec<Match<'a>> {
        let images = self.kernel.images_or_refusal(wish.spec);
        let mut matches = match images.and_then(|images| self.kernel.matches_in(images, wish.spec))
        {
            Ok(matches) => matches,
            Err(refusal) => {
                self.unmatched.push(refusal);
                return Vec::new();
            }
        };
        let is_call = |place: &Match<'_>| matches!(place.kind, Kind::Call);
        for place in matches.iter_mut().filter(|place| wish.trigger && !is_call(place)) {
            let name = place.name();
            let host = place.found.name();
            place.objection = Some(match place.kind {
                Kind::Inlined(_) => only_inlined(name, host, "exit"),
                _ => super::not_a_trigger(),
            });
        }
        let refused = matches.extract_if(.., |place| place.objection.is_some());
        let refusals: Vec<_> = refused.filter_map(|place| place.refusal()).collect();
        // One function that cannot be probed does not stop the others, but a slip should be fixed.
        if matches.is_empty() && (wish.trigger || !wish.spec.is_call()) {
            self.unmatched.extend(refusals.into_iter().next());
        } else {
            self.resolution.refusals.extend(refusals);
        }
        let mut warnings: Vec<_> = matches.iter().filter_map(Match::warning).collect();
        warnings.dedup();
        self.resolution.refusals.extend(warnings);
        matches
    }
}
