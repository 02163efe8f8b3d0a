//! Keeps where a program's probes go, so that its next start needs no analysis.
//!
//! An *outcome* is all that analysis gave for one set of objects. Its key names all that it depends
//! on: this build of callscope, the request, and each object's file and debug file. The folder has
//! an index of outcomes for each request and program, and a file for each object's sites, which
//! outcomes share. The keeper compares every patch with the process's bytes in any case.

mod store;

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::sync::Arc;

use callscope_elf::{Elf, Stamp};
use callscope_model::Refusal;
use callscope_patch::MappedObject;
use callscope_sites::{ObjectSites, SavedSites};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use store::Store;

/// How many outcomes are kept in memory, and in one index. Each `dlopen` makes one.
const MOST_OUTCOMES: usize = 256;

/// What an outcome depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    /// The name of the index: a hash of the setting and the program.
    index: String,
    whole: String,
}

/// A process's objects, as the cache knows them.
pub struct Lookup {
    key: Key,
    /// The key lists them in this order, since that of their addresses differs from run to run.
    order: Vec<usize>,
}

/// What analysis gave for the objects of one process.
#[derive(Clone)]
pub struct Outcome {
    pub objects: Vec<Arc<ObjectSites>>,
    /// Those of the resolver.
    pub refusals: Vec<Refusal>,
}

/// An outcome in an index.
#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    key: String,
    /// The file of each object's sites.
    files: Vec<String>,
    refusals: Vec<Refusal>,
}

pub struct Cache {
    /// `None` if there is no folder to read. Processes of one trace still share outcomes.
    store: Option<Store>,
    /// This build of callscope can be told from others.
    can_save: bool,
    setting: String,
    /// Their objects are in the order of their keys.
    outcomes: HashMap<Key, Outcome>,
    /// The outcomes that are not yet in the folder.
    unsaved: Vec<Key>,
    /// The sites that have been read, by the name of their file.
    loaded: HashMap<String, Arc<ObjectSites>>,
}

impl Cache {
    /// `setting` must describe all that decides a trace's sites, other than its objects.
    pub fn open(setting: &str) -> Cache {
        let build = std::fs::metadata("/proc/self/exe").ok().map(|file| Stamp::of(&file));
        let store = Store::open().inspect_err(|error| log::info!("no cache is read: {error}"));
        Cache {
            store: store.ok(),
            can_save: build.is_some(),
            setting: format!("{build:?} {setting}"),
            outcomes: HashMap::new(),
            unsaved: Vec::new(),
            loaded: HashMap::new(),
        }
    }

    /// The first of the objects is the program. `history` is whatever earlier in the trace bears
    /// on them.
    pub fn lookup(&self, objects: &[MappedObject], history: &str) -> Lookup {
        let whole = format!("{} {history} {}", self.setting, describe(objects));
        Lookup { key: Key { index: self.index_name(objects), whole }, order: order_of(objects) }
    }

    /// Whether there is an outcome for this program, with whichever libraries.
    pub fn knows_program(&self, objects: &[MappedObject]) -> bool {
        let index = self.index_name(objects);
        self.outcomes.keys().any(|key| key.index == index) || !self.read_index(&index).is_empty()
    }

    /// `restore` gives this trace's ids to the saved sites of the object with that index.
    pub fn recall(
        &mut self,
        Lookup { key, order }: &Lookup,
        mut restore: impl FnMut(usize, SavedSites<'static>) -> Arc<ObjectSites>,
    ) -> Option<Outcome> {
        let known = self.outcomes.get(key).cloned();
        let Outcome { objects, refusals } =
            known.or_else(|| self.read(key, |position, saved| restore(order[position], saved)))?;
        let mut objects: Vec<_> = order.iter().zip(objects).collect();
        objects.sort_unstable_by_key(|(index, _)| **index);
        Some(Outcome { objects: objects.into_iter().map(|(_, sites)| sites).collect(), refusals })
    }

    fn read(
        &mut self,
        key: &Key,
        mut restore: impl FnMut(usize, SavedSites<'static>) -> Arc<ObjectSites>,
    ) -> Option<Outcome> {
        let entry = self.read_index(&key.index).into_iter().find(|it| it.key == key.whole)?;
        let store = self.store.as_ref()?;
        let mut unread: Vec<_> = entry.files.iter().enumerate().collect();
        unread.retain(|(_, name)| !self.loaded.contains_key(*name));
        let read = |(_, name): &(usize, &String)| postcard::from_bytes(&store.read(name)?).ok();
        let saved: Vec<SavedSites> = unread.par_iter().map(read).collect::<Option<_>>()?;
        for ((object, name), saved) in unread.into_iter().zip(saved) {
            self.loaded.insert(name.clone(), restore(object, saved));
        }
        let objects = entry.files.iter().map(|name| self.loaded[name].clone()).collect();
        let outcome = Outcome { objects, refusals: entry.refusals };
        self.keep(key, &outcome);
        Some(outcome)
    }

    /// Keeps an outcome for this trace, and for [`Cache::save`].
    pub fn remember(&mut self, Lookup { key, order }: Lookup, outcome: Outcome) {
        let objects = order.iter().map(|index| outcome.objects[*index].clone()).collect();
        if self.keep(&key, &Outcome { objects, ..outcome }) {
            self.unsaved.push(key);
        }
    }

    /// Lets go of the outcomes for a file that has been deleted.
    pub fn forget(&mut self, elf: &Elf) {
        let stamp = format!("{:?}", elf.stamp());
        self.outcomes.retain(|key, _| !key.whole.contains(&stamp));
        self.unsaved.retain(|key| self.outcomes.contains_key(key));
    }

    /// Writes the new outcomes to the folder. A failure costs only the next trace's time.
    pub fn save(&self) {
        if self.can_save
            && !self.unsaved.is_empty()
            && let Err(error) = Store::create().and_then(|store| self.save_to(&store))
        {
            log::info!("the cache was not written: {error}");
        }
    }

    fn keep(&mut self, key: &Key, outcome: &Outcome) -> bool {
        let has_room = self.outcomes.len() < MOST_OUTCOMES;
        if has_room {
            self.outcomes.insert(key.clone(), outcome.clone());
        }
        has_room
    }

    fn save_to(&self, store: &Store) -> io::Result<()> {
        let mut names: HashMap<_, _> =
            self.loaded.iter().map(|(name, sites)| (address_of(sites), name.clone())).collect();
        let objects = self.unsaved.iter().flat_map(|key| &self.outcomes[key].objects);
        let new: HashMap<_, _> = objects.map(|sites| (address_of(sites), sites)).collect();
        let write = |(address, sites): (&usize, &&Arc<ObjectSites>)| {
            let bytes = postcard::to_stdvec(&SavedSites::of(sites)).map_err(io::Error::other)?;
            let name = name_for(&bytes);
            store.write(&name, &bytes)?;
            Ok((*address, name))
        };
        let unwritten = new.par_iter().filter(|(address, _)| !names.contains_key(address));
        let written: Vec<_> = unwritten.map(write).collect::<io::Result<_>>()?;
        names.extend(written);

        let mut indexes: HashMap<&str, Vec<Entry>> = HashMap::new();
        for key in &self.unsaved {
            let outcome = &self.outcomes[key];
            let files = outcome.objects.iter().map(|it| names[&address_of(it)].clone()).collect();
            let index = indexes.entry(&key.index).or_insert_with(|| self.read_index(&key.index));
            index.retain(|entry| entry.key != key.whole);
            let refusals = outcome.refusals.clone();
            index.insert(0, Entry { key: key.whole.clone(), files, refusals });
            index.truncate(MOST_OUTCOMES);
        }
        for (name, index) in indexes {
            store.write(name, &postcard::to_stdvec(&index).map_err(io::Error::other)?)?;
        }
        store.trim()
    }

    fn index_name(&self, objects: &[MappedObject]) -> String {
        let program = objects.first().map(|it| (it.elf.path(), it.elf.stamp()));
        name_for(format!("{} {program:?}", self.setting).as_bytes())
    }

    fn read_index(&self, name: &str) -> Vec<Entry> {
        let bytes = self.store.as_ref().and_then(|store| store.read(name));
        bytes.and_then(|bytes| postcard::from_bytes(&bytes).ok()).unwrap_or_default()
    }
}

/// Names these very versions of some objects, and of their debug files.
pub fn describe(objects: &[MappedObject]) -> String {
    let one = |MappedObject { elf, is_program, .. }: &MappedObject| {
        let debug_file = elf.local_debug_file().map(|file| file.stamp());
        format!("{:?}", (elf.path(), is_program, elf.build_id(), elf.stamp(), debug_file))
    };
    order_of(objects).into_iter().map(|index| one(&objects[index])).collect()
}

fn order_of(objects: &[MappedObject]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..objects.len()).collect();
    order.sort_by_key(|index| objects[*index].elf.path());
    order
}

fn name_for(contents: &[u8]) -> String {
    let mut hasher = DefaultHasher::new();
    hasher.write(contents);
    format!("{:016x}", hasher.finish())
}

fn address_of(sites: &Arc<ObjectSites>) -> usize {
    Arc::as_ptr(sites).addr()
}
