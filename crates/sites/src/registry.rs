//! Gives ids to functions and sites, and makes sure that nothing is reported twice.

use std::collections::hash_map::Entry;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex, PoisonError};

use callscope_model::{
    Capture, Function, FunctionId, Ids, Layout, Refusal, Role, Site, SiteId, Space,
};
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

/// Makes a type compare and hash as its `key()` does. Tables of them are then small, which counts
/// in a program with 200,000 sites.
macro_rules! compare_by_key {
    ($type:ty) => {
        impl PartialEq for $type {
            fn eq(&self, other: &Self) -> bool {
                self.key() == other.key()
            }
        }
        impl Eq for $type {}
        impl Hash for $type {
            fn hash<H: Hasher>(&self, state: &mut H) {
                self.key().hash(state);
            }
        }
    };
}

/// A site, after the number of the file that its addresses are relative to. Its id does not count.
struct SiteKey(usize, Arc<Site>);
compare_by_key!(SiteKey);

impl SiteKey {
    fn key(&self) -> (usize, Option<FunctionId>, &Role, bool, *const Capture, Layout) {
        let Site { role, function, trigger, capture, layout, .. } = &*self.1;
        (self.0, *function, role, *trigger, Arc::as_ptr(capture), *layout)
    }
}

/// A function, of which only what the copies of one source function have in common counts.
struct SourceKey(Arc<Function>);
compare_by_key!(SourceKey);

impl SourceKey {
    fn key(&self) -> (&str, &str, Option<&str>, Option<u32>) {
        let Function { object, name, file, line, .. } = &*self.0;
        (object, name, file.as_deref(), *line)
    }
}

#[derive(Default)]
pub(crate) struct Registry {
    captures: Captures,
    functions: FxHashMap<Arc<Function>, FunctionId>,
    sources: FxHashSet<SourceKey>,
    sites: FxHashSet<SiteKey>,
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
                self.sources.insert(SourceKey(function.clone()));
                let id = *new.insert(ids.function());
                self.news.functions.push((id, function.clone()));
                (id, function)
            }
        }
    }

    pub fn site(&mut self, file: usize, parts: SiteParts<'_>, ids: &mut Ids) -> Arc<Site> {
        let SiteParts { role, function, trigger, capture, layout } = parts;
        let capture = capture.clone();
        let id = SiteId(0);
        let site = Site { id, role, space: Space::User, function, trigger, capture, layout };
        let mut key = SiteKey(file, Arc::new(site));
        if let Some(SiteKey(_, known)) = self.sites.get(&key) {
            return known.clone();
        }
        Arc::make_mut(&mut key.1).id = ids.site();
        let site = key.1.clone();
        self.sites.insert(key);
        self.news.sites.push(site.clone());
        site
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
