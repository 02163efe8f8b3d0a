//! The calls that were inlined into the probed functions.

use callscope_model::Reason;
use callscope_probe::Provider;
use callscope_probe::source::Spot;

use super::functions::Wanted;
use super::{MOST_SINGLE_KPROBES, Resolver};
use crate::Error;
use crate::places::{Kind, Match, Search};
use crate::select::{self, Found};

impl<'a> Resolver<'a> {
    /// The places at which those calls begin, less the ones in `named`, which have probes already.
    pub(super) fn inlined_calls(
        &mut self,
        wanted: &Wanted<'a>,
        named: &[&Match<'a>],
    ) -> Result<Vec<Match<'a>>, Error> {
        let images = self.kernel.images()?;
        let everything = callscope_probe::Spec::everything();
        let search = Search::new(images, &everything);
        let mut places = Vec::new();
        for (host, wishes) in wanted.values() {
            let is_only_trigger = !wishes.is_empty() && wishes.iter().all(|wish| wish.trigger);
            if is_only_trigger && !self.request.probes.is_empty() {
                continue;
            }
            for spot in self.spots_in(host) {
                match search.at_spot(host.image, spot) {
                    Ok(Some(place)) if named.iter().any(|other| is_same(&place, other)) => {}
                    Ok(Some(place)) => match place.refusal() {
                        Some(refusal) => self.resolution.refusals.push(refusal),
                        None => places.push(place),
                    },
                    Ok(None) => {}
                    Err(refusal) => self.resolution.refusals.push(refusal),
                }
            }
            // Counting them all could take minutes.
            if places.len() > MOST_SINGLE_KPROBES {
                return Err(too_many());
            }
        }
        Ok(places)
    }

    /// Reports an image that has no debug info.
    fn spots_in(&mut self, host: &Found<'a>) -> Vec<Spot> {
        let debug = match host.image.debug() {
            Ok(debug) => debug,
            Err(error) => {
                let note = format!("--inlined shows nothing of {}: {error}", host.image.name);
                if !self.resolution.notes.contains(&note) {
                    self.resolution.notes.push(note);
                    self.resolution.refusals.push(error.about("--inlined", &host.image.name));
                }
                return Vec::new();
            }
        };
        let Some(function) = host.subprogram() else { return Vec::new() };
        let mut spots = Spot::of_calls_inlined_into(&debug.lines, function.into());
        for spec in self.excludes(Provider::Kernel) {
            if let Some(name) = &spec.function
                && select::is_searched(host.image, spec)
            {
                spots.retain(|spot| !spot.point().is_some_and(|it| name.matches(&it.body.name)));
            }
        }
        spots
    }
}

fn is_same(one: &Match<'_>, other: &Match<'_>) -> bool {
    let (Kind::Inlined(own), Kind::Inlined(others)) = (&one.kind, &other.kind) else {
        return false;
    };
    one.found.address() == other.found.address()
        && own.address == others.address
        && own.body.die == others.body.die
}

fn too_many() -> Error {
    Error::new(
        Reason::Unsupported,
        format!(
            "more than {MOST_SINGLE_KPROBES} calls were inlined into these functions, which is too \
             many to probe at once"
        ),
        "with --inlined, probe fewer functions, as in 'kernel:ext4!*htree*', or leave some inlined \
         ones out, as in --exclude 'kernel:*atomic*'",
    )
}
