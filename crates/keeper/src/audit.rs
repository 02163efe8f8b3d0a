//! Looking whether the patches of a running process still catch its calls.
//!
//! A program can drop its own code pages, map them again, write over them, or run a second mapping
//! of them. Each space is looked at now and then, before it is left, and as its main thread exits.

use std::ops::Range;
use std::time::{Duration, Instant};

use callscope_model::Address;
use callscope_sys::procfs::{self, Mapping};

use crate::pages::{Found, Pages};
use crate::protocol::{Event, Miss};
use crate::space::Space;
use crate::spaces::Spaces;
use crate::tools::Tools;

/// How often each space is looked at, if that takes little time.
const PERIOD: Duration = Duration::from_secs(1);
/// The time between two audits is at least this many times what the first took.
const REST: u32 = 100;

/// Takes the spaces in turn.
pub struct Audits {
    due: Instant,
    count: usize,
}

impl Audits {
    pub fn new() -> Audits {
        Audits { due: Instant::now() + PERIOD, count: 0 }
    }

    /// Audits one space if it is time to. Returns how long until the next is due.
    pub fn advance(&mut self, spaces: &mut Spaces, tools: &mut Tools) -> Duration {
        let start = Instant::now();
        if start >= self.due {
            let total = spaces.all().len().max(1);
            if let Some(space) = spaces.all().nth(self.count % total) {
                audit(space, tools);
            }
            self.count += 1;
            self.due = Instant::now() + (PERIOD / total as u32).max(REST * start.elapsed());
        }
        self.due.saturating_duration_since(start)
    }
}

/// Reports the patches that have stopped working since the last look.
pub fn audit(space: &mut Space, tools: &mut Tools) {
    // An edit that is on its way may be for objects that have been unloaded.
    if space.added.arenas.is_empty() || space.job.is_some() {
        return;
    }
    let mut misses = changed_patches(space);
    let tid = space.members().first().copied();
    // If the mappings cannot be read, what was found stands.
    if let Some(mappings) = tid.and_then(|tid| procfs::mappings(tid).ok()) {
        // Memory that is not code has taken the place of an unloaded library.
        let is_code = |mapping: &Mapping| mapping.executable || mapping.inode != 0;
        misses.retain(|(address, _)| mapping_at(&mappings, *address).is_some_and(is_code));
        misses.extend(duplicated_patches(space, &mappings));
    }
    misses.retain(|(address, _)| space.added.missing.insert(*address));
    if !misses.is_empty() {
        log::info!("process {}: {} patches no longer see every call", space.pid(), misses.len());
        tools.link.tell(&Event::Missing(space.id, misses));
    }
}

fn changed_patches(space: &Space) -> Vec<(Address, Miss)> {
    let mut misses = Vec::new();
    for arena in &space.added.arenas {
        let pages = Pages::read(&space.memory, &arena.plan.patches);
        for patch in &arena.plan.patches {
            match pages.find(patch) {
                Found::Original => misses.push((patch.address, Miss::Vanished)),
                Found::Other => misses.push((patch.address, Miss::Overwritten)),
                Found::Replacement | Found::Nothing => {}
            }
        }
    }
    misses
}

/// The patches whose bytes of a file are also mapped as code where they are not patched.
fn duplicated_patches(space: &Space, mappings: &[Mapping]) -> Vec<(Address, Miss)> {
    let code: Vec<&Mapping> = mappings.iter().filter(|it| it.executable && it.inode != 0).collect();
    let mut misses = Vec::new();
    // A library that has been loaded twice is patched twice.
    for copy in code.iter().filter(|copy| !copy.is_beside_its_data(mappings)) {
        let copied = file_range(copy);
        for first in code.iter().filter(|it| it.inode == copy.inode && it.path == copy.path) {
            let mapped = file_range(first);
            let start = mapped.start.max(copied.start);
            let end = mapped.end.min(copied.end);
            if first.range == copy.range || start >= end {
                continue;
            }
            let address_of = |offset: u64| Address(first.range.start) + (offset - first.offset);
            let twice = address_of(start)..address_of(end);
            let patches = space.added.arenas.iter().flat_map(|arena| &arena.plan.patches);
            let patches = patches.filter(|patch| twice.contains(&patch.address));
            misses.extend(patches.map(|patch| (patch.address, Miss::Duplicated)));
        }
    }
    misses
}

fn file_range(mapping: &Mapping) -> Range<u64> {
    mapping.offset..mapping.offset + (mapping.range.end - mapping.range.start)
}

fn mapping_at(mappings: &[Mapping], address: Address) -> Option<&Mapping> {
    let index = mappings.partition_point(|mapping| mapping.range.end <= address.0);
    mappings.get(index).filter(|mapping| mapping.contains(address))
}
