//! An arena that is in place, indexed so that a program counter can be looked up in it.

use std::ops::Range;
use std::rc::Rc;

use callscope_model::Displaced;
use callscope_sys::PAGE;

use crate::protocol::ArenaPlan;

pub struct Arena {
    pub plan: Rc<ArenaPlan>,
    /// Sorted.
    patched: Vec<Range<u64>>,
}

impl Arena {
    pub fn new(plan: Rc<ArenaPlan>) -> Arena {
        let mut patched: Vec<_> = plan.patches.iter().map(|patch| patch.range()).collect();
        patched.sort_unstable_by_key(|range| range.start);
        Arena { plan, patched }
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
        let all = &self.plan.displaced;
        let at = all[..all.partition_point(|at| at.probes <= pc)].last()?;
        (at.probes == pc || at.instruction == pc).then_some(at)
    }

    /// The displaced instruction that came from this address.
    pub fn original(&self, pc: u64) -> Option<&Displaced> {
        let all = &self.plan.displaced;
        all.binary_search_by_key(&pc, |at| at.original).ok().map(|index| &all[index])
    }

    pub fn fixup(&self, pc: u64) -> Option<u64> {
        self.plan.fixups.iter().find(|(load, _)| *load == pc).map(|(_, then)| *then)
    }
}
