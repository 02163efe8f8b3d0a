//! Line probes.

use std::collections::BTreeMap;
use std::sync::Arc;

use callscope_dwarf::Body;
use callscope_model::{Reason, Refusal};
use callscope_probe::Position;
use callscope_probe::source::Spot;

use super::{Kind, Match, Search};
use crate::image::Image;

impl<'a> Search<'a, '_> {
    /// The lines that work. If the spec is for one line, also the copies of it that do not.
    pub(super) fn lines(&self) -> Result<Vec<Match<'a>>, Refusal> {
        let attempt = self.line_copies();
        let line = match self.spec.position {
            Position::Lines { first, last } if first == last => first,
            _ => return attempt.map(without_vetoed_lines),
        };
        let refusal = match attempt {
            Ok(copies) if copies.iter().any(|copy| copy.objection.is_none()) => return Ok(copies),
            Ok(copies) => match copies.iter().find_map(Match::refusal) {
                Some(refusal) => refusal,
                None => return Ok(copies),
            },
            Err(refusal) => refusal,
        };
        let is_about_the_line =
            matches!(refusal.reason, Reason::NoCodeAtLine | Reason::UnsafeToProbe);
        let remedy = is_about_the_line.then(|| self.nearest_lines(line)).flatten();
        Err(Refusal { remedy: remedy.unwrap_or(refusal.remedy), ..refusal })
    }

    /// Every copy of the spec's lines, whether or not it can be probed.
    pub fn line_copies(&self) -> Result<Vec<Match<'a>>, Refusal> {
        let mut matches = Vec::new();
        let mut refusals = Vec::new();
        for (image, points) in self.points()? {
            match points {
                Err(refusal) => {
                    refusals.push(Refusal { object: image.name.to_string(), ..refusal })
                }
                Ok(spots) => {
                    for spot in spots {
                        matches.extend(self.at_spot(image, spot)?);
                    }
                }
            }
        }
        // That other images lack the file says less than that one has no code at the line.
        let telling = refusals.into_iter().min_by_key(|refusal| refusal.reason == Reason::NotFound);
        match telling {
            Some(refusal) if matches.is_empty() => Err(refusal),
            _ => Ok(matches),
        }
    }

    /// What each image with debug info has at the spec's lines.
    fn points(&self) -> Result<Vec<(&'a Image, Points)>, Refusal> {
        if self.spec.function.is_none() {
            self.require_debug_info(self.searched())?;
            let in_image = |image: &'a Image| {
                Some((image, Spot::of_lines(&image.debug().ok()?.lines, self.spec, Vec::new())))
            };
            return Ok(self.searched().filter_map(in_image).collect());
        }
        let functions = self.functions()?;
        self.require_debug_info(functions.iter().map(|found| found.image))?;
        let own =
            functions.iter().filter_map(|found| Some((found.image, Body::of(found.subprogram()?))));
        let bodies: Vec<(&Image, Arc<Body>)> = own.chain(self.inlined_calls(&functions)).collect();
        let in_image = |image: &'a Image| {
            let here = bodies.iter().filter(|(home, _)| home.name == image.name);
            let here: Vec<_> = here.map(|(_, body)| body.clone()).collect();
            if here.is_empty() {
                return None;
            }
            Some((image, Spot::of_lines(&image.debug().ok()?.lines, self.spec, here)))
        };
        Ok(self.searched().filter_map(in_image).collect())
    }

    /// Offers the lines on each side of `line` that a kprobe can go on.
    fn nearest_lines(&self, line: u32) -> Option<String> {
        let function = self.spec.function.as_ref()?;
        let working = Search::new(self.images, &self.spec.every_line()).lines().ok()?;
        let offset = |found: &Match<'_>| match &found.kind {
            Kind::Line(point) if found.objection.is_none() => {
                point.line?.checked_sub(point.body.line?)
            }
            _ => None,
        };
        let offsets = || working.iter().filter_map(offset);
        let nearest =
            [offsets().filter(|at| *at < line).max(), offsets().filter(|at| *at > line).min()];
        Some(match nearest {
            [Some(before), Some(after)] => {
                format!(
                    "the nearest lines that work are {function}:{before} and {function}:{after}"
                )
            }
            [before, after] => {
                format!("the nearest line that works is {function}:{}", before.or(after)?)
            }
        })
    }
}

type Points = Result<Vec<Spot>, Refusal>;

/// A line that would fire only for some of its copies is left out, like a line with no code. If
/// that leaves none, they all stay, to give the reason.
fn without_vetoed_lines(mut matches: Vec<Match<'_>>) -> Vec<Match<'_>> {
    let line = |copy: &Match<'_>| match &copy.kind {
        Kind::Line(point) => (point.file.clone(), point.line),
        _ => (None, None),
    };
    let mut works = BTreeMap::new();
    for copy in &matches {
        let is_vetoed = copy.objection.as_ref().is_some_and(|o| o.reason == Reason::UnsafeToProbe);
        *works.entry(line(copy)).or_insert(true) &= !is_vetoed;
    }
    if works.values().any(|works| *works) {
        matches.retain(|copy| works[&line(copy)]);
    }
    matches
}
