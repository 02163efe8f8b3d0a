//! Gives ids to functions and sites, and makes sure that nothing is reported twice.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, PoisonError};

use callscope_model::{Capture, Function, FunctionId, Ids, Layout, Refusal, Role, Site, Space};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Placement;

/// Keeps one of each capture. A large program has few different ones, and very many sites.
#[derive(Default)]
pub(crate) struct Captures(Mutex<FxHashSet<Arc<Capture>>>);

impl Captures {
    /// The one that is equal to this. Two that it has returned are equal only if they are the same.
    pub fn share(&self, capture: &Arc<Capture>) -> Arc<Capture> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = all.get(capture) {
            return known.clone();
        }
        all.insert(capture.clone());
        capture.clone()
    }
}

/// All that makes a site.
pub(crate) struct SiteParts<'a> {
    pub role: Role,
    pub function: Option<FunctionId>,
    pub trigger: bool,
    /// From [`Captures::share`].
    pub capture: &'a Arc<Capture>,
    pub layout: Layout,
}

/// The file that a site's addresses are relative to, and its parts, with the capture's address.
type SiteKey = (usize, Role, Option<FunctionId>, bool, usize, Layout);
/// Object, name, file and line: what the copies of one source function have in common.
type SourceKey = (Arc<str>, Box<str>, Option<Arc<str>>, Option<u32>);

#[derive(Default)]
pub(crate) struct Registry {
    captures: Captures,
    functions: FxHashMap<Arc<Function>, FunctionId>,
    sources: FxHashSet<SourceKey>,
    sites: FxHashMap<SiteKey, Arc<Site>>,
    refusals: FxHashSet<Refusal>,
    /// What has not been reported yet.
    news: Placement,
}

impl Registry {
    pub fn captures(&self) -> &Captures {
        &self.captures
    }

    /// Makes room for this many more of each.
    pub fn reserve(&mut self, functions: usize, sites: usize) {
        self.functions.reserve(functions);
        self.sources.reserve(functions);
        self.sites.reserve(sites);
    }

    pub fn function(
        &mut self,
        function: Arc<Function>,
        ids: &mut Ids,
    ) -> (FunctionId, Arc<Function>) {
        match self.functions.entry(function) {
            Entry::Occupied(known) => (*known.get(), known.key().clone()),
            Entry::Vacant(new) => {
                let function = new.key().clone();
                let Function { object, name, file, line, .. } = &*function;
                self.sources.insert((object.clone(), name.clone(), file.clone(), *line));
                let id = *new.insert(ids.function());
                self.news.functions.push((id, function.clone()));
                (id, function)
            }
        }
    }

    pub fn site(&mut self, file: usize, parts: SiteParts<'_>, ids: &mut Ids) -> Arc<Site> {
        let SiteParts { role, function, trigger, capture, layout } = parts;
        let key = (file, role.clone(), function, trigger, Arc::as_ptr(capture).addr(), layout);
        let site = self.sites.entry(key).or_insert_with(|| {
            let id = ids.site();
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
