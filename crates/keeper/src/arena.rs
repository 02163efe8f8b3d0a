//! An arena that is in place, indexed so that a program counter can be looked up in it.

use std::ops::Range;
use std::rc::Rc;

use callscope_model::{Displaced, Patch};
use callscope_sys::PAGE;

use crate::protocol::ArenaPlan;

pub struct Arena {
    pub plan: Rc<ArenaPlan>,
    /// Sorted, each with its index among the plan's patches.
    patched: Vec<(Range<u64>, usize)>,
}

impl Arena {
    pub fn new(plan: Rc<ArenaPlan>) -> Arena {
        let mut patched: Vec<_> = plan.patches.iter().map(Patch::range).zip(0..).collect();
        patched.sort_unstable_by_key(|(range, _)| range.start);
        Arena { plan, patched }
    }

    /// The addresses mapped for it.
    pub fn range(&self) -> Range<u64> {
        self.plan.base..self.plan.base + (self.plan.code.len() as u64).next_multiple_of(PAGE)
    }

    /// The patch that holds this address.
    pub fn patch_at(&self, address: u64) -> Option<&Patch> {
        let index = self.patched.partition_point(|(range, _)| range.end <= address);
        let (_, index) = self.patched.get(index).filter(|(range, _)| range.contains(&address))?;
        Some(&self.plan.patches[*index])
    }

    /// What a patch has replaced at this address.
    pub fn original_byte(&self, address: u64) -> Option<u8> {
        let patch = self.patch_at(address)?;
        patch.original.get((address - patch.address) as usize).copied()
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
