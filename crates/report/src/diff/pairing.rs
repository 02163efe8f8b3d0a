//! Which lane of one run is which of the other.
//!
//! Ids are handed out in rising order, so they say in what order processes, threads and goroutines
//! were made, however they were then scheduled.

use std::collections::{BTreeMap, VecDeque};
use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::run::{Names, Run, Track};

/// A thing of each run, or of only one.
pub type Pair<T> = [Option<T>; 2];

/// The indexes of the runs' tracks, in pairs.
pub fn pair_tracks(runs: [&Run; 2], names: &Names<'_>) -> Vec<Pair<u32>> {
    let track = |side: usize, index: u32| -> &Track { &runs[side].tracks[index as usize] };
    let first_function =
        |side: usize, index: &u32| names.number(side, track(side, *index).first_function);
    // A child has its parent's name until it calls exec, so a process is known by all its names.
    let program = |side: usize, tracks: &Vec<u32>| {
        let mut comms: Vec<&str> = tracks.iter().map(|index| &*track(side, *index).comm).collect();
        comms.sort_unstable();
        comms.dedup();
        (comms, first_function(side, &tracks[0]))
    };
    let processes = pair_up(runs.map(processes_of), program);
    let tracks =
        |process: Pair<Vec<u32>>| pair_up(process.map(Option::unwrap_or_default), first_function);
    processes.into_iter().flat_map(tracks).collect()
}

/// The tracks of each process, both in the order in which they were made.
fn processes_of(run: &Run) -> Vec<Vec<u32>> {
    let mut processes: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
    for (index, track) in (0..).zip(&run.tracks) {
        processes.entry(track.thread.pid).or_default().push(index);
    }
    for tracks in processes.values_mut() {
        tracks.sort_by_key(|index| {
            let track = &run.tracks[*index as usize];
            (track.goroutine.is_some(), track.goroutine.unwrap_or(track.thread.tid.into()))
        });
    }
    processes.into_values().collect()
}

/// Pairs things that have the same key, in order, and then those that are left, in order.
fn pair_up<T, Key: Eq + Hash>(
    [good, bad]: [Vec<T>; 2],
    key: impl Fn(usize, &T) -> Key,
) -> Vec<Pair<T>> {
    let mut by_key: FxHashMap<Key, VecDeque<usize>> = FxHashMap::default();
    for (index, thing) in bad.iter().enumerate() {
        by_key.entry(key(1, thing)).or_default().push_back(index);
    }
    let mut bad: Vec<Option<T>> = bad.into_iter().map(Some).collect();
    let mut pairs = Vec::new();
    for thing in good {
        let partner = by_key.get_mut(&key(0, &thing)).and_then(VecDeque::pop_front);
        pairs.push([Some(thing), partner.and_then(|index| bad[index].take())]);
    }
    let mut left = bad.into_iter().flatten();
    for [_, partner] in pairs.iter_mut().filter(|[_, partner]| partner.is_none()) {
        *partner = left.next();
    }
    pairs.extend(left.map(|thing| [None, Some(thing)]));
    pairs
}
