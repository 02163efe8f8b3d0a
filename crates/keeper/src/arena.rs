//! An arena that is in place, indexed so that a program counter can be looked up in it.

use std::ops::Range;

use callscope_sys::PAGE;
use rustc_hash::FxHashMap;

use crate::protocol::{ArenaPlan, Displaced};

pub struct Arena {
    pub plan: ArenaPlan,
    /// Sorted.
    patched: Vec<Range<u64>>,
    by_thunk: FxHashMap<u64, usize>,
    by_original: FxHashMap<u64, usize>,
}

impl Arena {
    pub fn new(plan: ArenaPlan) -> Arena {
        let mut patched: Vec<_> = plan.patches.iter().map(|patch| patch.range()).collect();
        patched.sort_unstable_by_key(|range| range.start);
        let numbered = || plan.displaced.iter().enumerate();
        let by_thunk = numbered()
            .flat_map(|(index, at)| [(at.probes, index), (at.instruction, index)])
            .collect();
        let by_original = numbered().map(|(index, at)| (at.original, index)).collect();
        Arena { plan, patched, by_thunk, by_original }
    }

    /// The addresses mapped for it.
    pub fn range(&self) -> Range<u64> {
        self.plan.base..self.plan.base + (self.plan.code.len() as u64).next_multiple_of(PAGE)
    }

    /// The patched bytes that hold this address.
    pub fn patch_at(&self, address: u64) -> Option<&Range<u64>> {
        let index = self.patched.partition_point(|range| range.end <= address);
        self.patched.get(index).filter(|range| range.contains(&address))
    }

    /// Whether a thread here is running code of ours, which a signal handler must not see.
    pub fn holds(&self, pc: u64) -> bool {
        self.range().contains(&pc)
            || self.patch_at(pc).is_some() && self.original(pc).is_none_or(|at| !at.first)
    }

    /// The displaced instruction whose probes or copy start at this thunk address.
    pub fn displaced(&self, pc: u64) -> Option<&Displaced> {
        self.by_thunk.get(&pc).map(|index| &self.plan.displaced[*index])
    }

    /// The displaced instruction that came from this address.
    pub fn original(&self, pc: u64) -> Option<&Displaced> {
        self.by_original.get(&pc).map(|index| &self.plan.displaced[*index])
    }

    pub fn fixup(&self, pc: u64) -> Option<u64> {
        self.plan.fixups.iter().find(|(load, _)| *load == pc).map(|(_, then)| *then)
    }
}

impl crate::protocol::Patch {
    pub(crate) fn range(&self) -> Range<u64> {
        self.address..self.address + self.replacement.len() as u64
    }
}
