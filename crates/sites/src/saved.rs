//! One object's sites in a form that another trace can use: with no ids of this one.

use std::borrow::Cow;
use std::sync::Arc;

use callscope_model::{Capture, Function, Ids, Layout, Refusal, Role};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::registry::{Registry, SiteParts};
use crate::{ObjectSites, PatchPlan, Point};

/// [`ObjectSites`] with indexes in place of ids. Only the same build of callscope can read it.
#[derive(Serialize, Deserialize)]
pub struct SavedSites<'a> {
    captures: Vec<Arc<Capture>>,
    functions: Vec<Arc<Function>>,
    sites: Vec<SavedSite>,
    /// Each one's site is an index into `sites`.
    points: Vec<Point<u32>>,
    plan: Cow<'a, PatchPlan>,
    refusals: Cow<'a, [Refusal]>,
}

#[derive(Serialize, Deserialize)]
struct SavedSite {
    role: Role,
    function: Option<u32>,
    trigger: bool,
    capture: u32,
    layout: Layout,
}

impl<'a> SavedSites<'a> {
    /// Equal sites are saved as equal bytes, whatever their ids.
    pub fn of(object: &'a ObjectSites) -> SavedSites<'a> {
        let (ids, functions): (Vec<_>, Vec<_>) = object.functions.iter().cloned().unzip();
        let function_indexes: FxHashMap<_, u32> = ids.into_iter().zip(0..).collect();
        let mut captures = Vec::new();
        let mut capture_indexes = FxHashMap::default();
        let mut sites = Vec::new();
        let mut site_indexes = FxHashMap::default();
        let mut points = Vec::with_capacity(object.points.len());
        for point in &object.points {
            let site = &point.site;
            let index = site_indexes.entry(site.id).or_insert_with(|| {
                let capture =
                    capture_indexes.entry(Arc::as_ptr(&site.capture)).or_insert_with(|| {
                        captures.push(site.capture.clone());
                        captures.len() as u32 - 1
                    });
                sites.push(SavedSite {
                    role: site.role.clone(),
                    function: site.function.map(|id| function_indexes[&id]),
                    trigger: site.trigger,
                    capture: *capture,
                    layout: site.layout,
                });
                sites.len() as u32 - 1
            });
            points.push(point.with_site(*index));
        }
        let plan = Cow::Borrowed(&object.plan);
        let refusals = Cow::Borrowed(&object.refusals[..]);
        SavedSites { captures, functions, sites, points, plan, refusals }
    }

    /// Gives the functions and sites this trace's ids, and reports the refusals.
    pub(crate) fn register(
        self,
        file: usize,
        registry: &mut Registry,
        ids: &mut Ids,
    ) -> ObjectSites {
        self.refusals.iter().for_each(|refusal| registry.refuse(refusal.clone()));
        registry.reserve(self.functions.len(), self.sites.len());
        let shared = registry.captures();
        let captures: Vec<_> = self.captures.iter().map(|it| shared.share(it)).collect();
        let functions: Vec<_> =
            self.functions.into_iter().map(|it| registry.function(it, ids)).collect();
        let mut sites = Vec::with_capacity(self.sites.len());
        for SavedSite { role, function, trigger, capture, layout } in self.sites {
            let function = function.map(|index| functions[index as usize].0);
            let capture = &captures[capture as usize];
            let parts = SiteParts { role, function, trigger, capture, layout };
            sites.push(registry.site(file, parts, ids));
        }
        let points = self.points.iter().map(|it| it.with_site(sites[it.site as usize].clone()));
        ObjectSites {
            points: points.collect(),
            plan: self.plan.into_owned(),
            functions,
            refusals: self.refusals.into_owned(),
        }
    }
}
