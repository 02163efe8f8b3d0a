//! A cache that threads share.

use std::hash::{BuildHasher, Hash};
use std::sync::{Mutex, PoisonError};

use rustc_hash::{FxBuildHasher, FxHashMap};

/// Threads seldom want the same one of so many locks.
const SHARDS: usize = 32;

/// Results that are worked out without a lock held, so that the work can itself look things up.
pub(crate) struct Memo<K, V>(Box<[Shard<K, V>; SHARDS]>);

/// Each has a cache line of its own.
#[repr(align(64))]
struct Shard<K, V>(Mutex<FxHashMap<K, V>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Memo(Box::new([(); SHARDS].map(|()| Shard(Mutex::default()))))
    }
}

impl<K: Eq + Hash, V: Clone> Memo<K, V> {
    pub fn get(&self, key: K, compute: impl FnOnce() -> V) -> V {
        // A table goes by the lowest bits of the same hash, and by the highest.
        let Shard(shard) = &self.0[(FxBuildHasher.hash_one(&key) >> 32) as usize % SHARDS];
        let lock = || shard.lock().unwrap_or_else(PoisonError::into_inner);
        let known = lock().get(&key).cloned();
        known.unwrap_or_else(|| {
            let value = compute();
            lock().entry(key).or_insert(value).clone()
        })
    }
}
