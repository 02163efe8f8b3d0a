//! Gives ids to functions and sites, and makes sure that nothing is reported twice.

use std::sync::Arc;

use callscope_model::{Capture, Function, FunctionId, Ids, Layout, Refusal, Role, Site, Space};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Placement;
use crate::claim::Draft;

/// All that makes a site, with the file that its addresses are relative to.
type SiteKey = (usize, Role, Option<FunctionId>, bool, Arc<Capture>, Layout);
/// Object, name, file and line: what the copies of one source function have in common.
type SourceKey = (Arc<str>, Box<str>, Option<Arc<str>>, Option<u32>);

#[derive(Default)]
pub(crate) struct Registry {
    functions: FxHashMap<Arc<Function>, FunctionId>,
    sources: FxHashSet<SourceKey>,
    sites: FxHashMap<SiteKey, Arc<Site>>,
    refusals: FxHashSet<Refusal>,
    /// What has not been reported yet.
    news: Placement,
}

impl Registry {
    pub fn function(&mut self, function: &Function, ids: &mut Ids) -> FunctionId {
        if let Some(id) = self.functions.get(function) {
            return *id;
        }
        let Function { object, name, file, line, .. } = function;
        self.sources.insert((object.clone(), name.clone(), file.clone(), *line));
        let id = ids.function();
        let function = Arc::new(function.clone());
        self.functions.insert(function.clone(), id);
        self.news.functions.push((id, function));
        id
    }

    pub fn site(
        &mut self,
        file: usize,
        function: Option<FunctionId>,
        draft: &Draft,
        ids: &mut Ids,
    ) -> Arc<Site> {
        let Draft { ref role, trigger, ref capture, layout, .. } = *draft;
        let key = (file, role.clone(), function, trigger, capture.clone(), layout);
        let site = self.sites.entry(key).or_insert_with(|| {
            let id = ids.site();
            let role = role.clone();
            let capture = capture.clone();
            let site = Site { id, role, space: Space::User, function, trigger, capture, layout };
            let site = Arc::new(site);
            self.news.sites.push(site.clone());
            site
        });
        site.clone()
    }

    pub fn refuse(&mut self, refusal: Refusal) {
        if self.refusals.insert(refusal.clone()) {
            self.news.refusals.push(refusal);
        }
    }

    pub fn source_functions(&self) -> usize {
        self.sources.len()
    }

    pub fn take_news(&mut self) -> Placement {
        std::mem::take(&mut self.news)
    }
}
