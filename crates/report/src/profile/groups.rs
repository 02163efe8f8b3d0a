//! The rows of a profile that has keys: one for each function and set of values.

use callscope_model::{CallTotals, Value};
use callscope_tree::{CallId, PerCall};
use rustc_hash::FxHashMap;

use super::key::{Key, Keyed};
use super::tally::Tally;
use crate::json::json_value;

/// About what a row takes besides its values, once its histogram has grown.
const ROW_BYTES: usize = 1024;

/// The value of each key, as far as it is known.
type KeyValues = Vec<Option<Value>>;

pub(super) struct Group {
    /// The index of its name in the profile.
    pub name: u32,
    /// Empty for the values that came after there was no more room.
    pub by: Vec<Value>,
    pub tally: Tally,
}

pub(super) struct Groups {
    keys: Vec<Key>,
    /// What the start of each open call said.
    open: PerCall<KeyValues>,
    /// By the name's index and the JSON of the values.
    indexes: FxHashMap<Vec<u8>, usize>,
    all: Vec<Group>,
    /// For each name's index and key's index, whether any call has had that key.
    seen: FxHashMap<u32, Vec<bool>>,
    bytes_left: usize,
    scratch: Vec<u8>,
}

impl Groups {
    pub fn new(keys: Vec<Key>, max_bytes: usize) -> Groups {
        Groups {
            keys,
            open: PerCall::default(),
            indexes: FxHashMap::default(),
            all: Vec::new(),
            seen: FxHashMap::default(),
            bytes_left: max_bytes,
            scratch: Vec::new(),
        }
    }

    pub fn wants_values(&self) -> bool {
        !self.keys.iter().all(Key::is_about_thread)
    }

    pub fn begin(&mut self, call: CallId, event: Keyed<'_>) {
        self.open.insert(call, self.keys.iter().map(|key| key.value_in(event)).collect());
    }

    /// A call is counted as it ends, since only then are all its values known. Gives its tally.
    pub fn end(&mut self, name: u32, call: CallId, event: Keyed<'_>) -> Option<&mut Tally> {
        let mut values = self.open.remove(call)?;
        for (key, value) in self.keys.iter().zip(&mut values).filter(|(_, value)| value.is_none()) {
            *value = key.value_in(event);
        }
        let tally = self.tally(name, values);
        tally.calls += 1;
        Some(tally)
    }

    pub fn hit(&mut self, name: u32, event: Keyed<'_>) {
        self.tally(name, self.keys.iter().map(|key| key.value_in(event)).collect()).hits += 1;
    }

    pub fn add_totals(&mut self, name: u32, totals: &CallTotals) {
        let values = self.keys.iter().map(|key| key.value_for(totals.thread, &totals.comm));
        self.tally(name, values.collect()).add_totals(totals, true);
    }

    /// The groups of the functions that have every key.
    pub fn iter(&self) -> impl Iterator<Item = &Group> {
        self.all.iter().filter(|group| !self.seen[&group.name].contains(&false))
    }

    /// The keys that no call has had, although there were calls.
    pub fn unknown_keys(&self) -> impl Iterator<Item = &Key> {
        let is_unknown =
            |index: usize| !self.seen.is_empty() && self.seen.values().all(|seen| !seen[index]);
        self.keys
            .iter()
            .enumerate()
            .filter(move |(index, _)| is_unknown(*index))
            .map(|(_, key)| key)
    }

    fn tally(&mut self, name: u32, values: KeyValues) -> &mut Tally {
        let seen = self.seen.entry(name).or_insert_with(|| vec![false; values.len()]);
        self.scratch.clear();
        self.scratch.extend(name.to_le_bytes());
        for (value, seen) in values.iter().zip(seen) {
            if let Some(value) = value {
                *seen = true;
                json_value(&mut self.scratch, value);
            }
            self.scratch.push(b',');
        }
        let index = match self.indexes.get(&self.scratch) {
            Some(index) => *index,
            None => self.add(name, values),
        };
        &mut self.all[index].tally
    }

    /// Makes a row for the values that `scratch` stands for, or finds the one for all further values.
    fn add(&mut self, name: u32, values: KeyValues) -> usize {
        let absent = || Value::Unavailable("the call has no such value".into());
        let mut by: Vec<Value> =
            values.into_iter().map(|value| value.unwrap_or_else(absent)).collect();
        if let Some(left) = self.bytes_left.checked_sub(ROW_BYTES + 4 * self.scratch.len()) {
            self.bytes_left = left;
        } else {
            // A value that has once gone without a row must not get one later.
            self.bytes_left = 0;
            by.clear();
            self.scratch.truncate(size_of_val(&name));
        }
        *self.indexes.entry(self.scratch.clone()).or_insert_with(|| {
            self.all.push(Group { name, by, tally: Tally::default() });
            self.all.len() - 1
        })
    }
}
