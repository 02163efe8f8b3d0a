//! Finds the entries of a table by name, without keeping the names.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

/// Each name's hash and its entry's number, sorted.
#[derive(Default)]
pub struct NameIndex(Box<[(u32, u32)]>);

impl NameIndex {
    /// In ascending order. Some may have another name, so the caller must compare.
    pub fn candidates(&self, name: &str) -> impl Iterator<Item = usize> + use<'_> {
        let wanted = hash(name);
        let rest = &self.0[self.0.partition_point(|(hash, _)| *hash < wanted)..];
        rest.iter().take_while(move |(hash, _)| *hash == wanted).map(|(_, entry)| *entry as usize)
    }
}

impl<Name: AsRef<str>> FromIterator<(usize, Name)> for NameIndex {
    fn from_iter<I: IntoIterator<Item = (usize, Name)>>(entries: I) -> NameIndex {
        let hashed = entries.into_iter().map(|(entry, name)| (hash(name.as_ref()), entry as u32));
        let mut index: Box<[_]> = hashed.collect();
        index.sort_unstable();
        NameIndex(index)
    }
}

fn hash(name: &str) -> u32 {
    FxBuildHasher.hash_one(name) as u32
}
