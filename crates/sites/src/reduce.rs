//! Takes functions out of an object's sites, with no analysis.
//!
//! Their returns become hidden exits where other calls may end there. Hidden exits that only their
//! own calls needed stay, and never record.

use callscope_model::{FunctionId, Ids, Role};
use rustc_hash::FxHashSet;

use crate::registry::{Registry, SiteParts};
use crate::{ObjectSites, Point};

impl ObjectSites {
    /// `None` if its plan cannot be reduced.
    pub(crate) fn without(
        &self,
        gone: &FxHashSet<FunctionId>,
        file: usize,
        registry: &mut Registry,
        ids: &mut Ids,
    ) -> Option<ObjectSites> {
        let stays = |point: &Point| point.site.function.is_none_or(|id| !gone.contains(&id));
        let mut kept = Vec::with_capacity(self.points.len());
        for together in self.points.chunk_by(|a, b| a.address == b.address) {
            let mut has_exit = together.iter().any(|it| it.covers_hidden_exit && stays(it));
            for point in together {
                let becomes_hidden = point.covers_hidden_exit && !has_exit;
                has_exit |= becomes_hidden;
                kept.push(stays(point) || becomes_hidden);
            }
        }
        let plan = self.plan.reduced(&kept)?;

        let mut as_hidden_exit = |point: &Point| {
            let parts = SiteParts {
                role: Role::Return,
                function: None,
                trigger: false,
                capture: &point.site.capture,
                layout: point.site.layout,
            };
            let site = registry.site(file, parts, ids);
            Point { only_if_awaited: true, covers_hidden_exit: false, ..point.with_site(site) }
        };
        let points = self.points.iter().zip(kept).filter(|(_, is_kept)| *is_kept);
        let points = points.map(|(it, _)| if stays(it) { it.clone() } else { as_hidden_exit(it) });
        let functions = self.functions.iter().filter(|(id, _)| !gone.contains(id));
        Some(ObjectSites {
            points: points.collect(),
            plan,
            functions: functions.cloned().collect(),
            refusals: self.refusals.clone(),
        })
    }
}
