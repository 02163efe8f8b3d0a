//! An arena that is in place, indexed so that a program counter can be looked up in it.

use std::ops::Range;

use callscope_contract::{Displaced, Patch};
use callscope_model::Address;

use crate::protocol::ArenaPlan;

#[derive(Clone)]
pub struct Arena {
    pub plan: ArenaPlan,
    /// The indexes of the plan's patches, in order of address.
    by_address: Vec<usize>,
}

impl Arena {
    pub fn new(plan: ArenaPlan) -> Arena {
        let mut by_address = Vec::from_iter(0..plan.patches.len());
        // They come as a few sorted runs, which this sort merges.
        by_address.sort_by_key(|index| plan.patches[*index].address);
        Arena { plan, by_address }
    }

    /// See [`ArenaPlan::moved`].
    pub fn moved(&self, base: Address, header: Address) -> Option<Arena> {
        Some(Arena { plan: self.plan.moved(base, header)?, by_address: self.by_address.clone() })
    }

    /// The addresses mapped for it.
    pub fn range(&self) -> Range<Address> {
        self.plan.range()
    }

    /// The patch that holds this address.
    pub fn patch_at(&self, address: Address) -> Option<&Patch> {
        let patch = |index: &usize| &self.plan.patches[*index];
        let next = self.by_address.partition_point(|index| patch(index).range().end <= address);
        self.by_address.get(next).map(patch).filter(|patch| patch.range().contains(&address))
    }

    /// A copy that has only some of the patches.
    pub fn with_patches(&self, keep: impl FnMut(&Patch) -> bool) -> Arena {
        let mut plan = self.plan.clone();
        plan.patches.retain(keep);
        Arena::new(plan)
    }

    /// The generated code from this address on.
    pub fn code_at(&self, pc: Address) -> Option<&[u8]> {
        let code = self.plan.code.get(pc.beyond(self.plan.base)? as usize..)?;
        (!code.is_empty()).then_some(code)
    }

    /// Whether this instruction is part of a stub or a probe, and so not the program's.
    pub fn is_instrumentation(&self, pc: Address) -> bool {
        self.plan.stubs.contains(&pc)
            || self.displaced_before(pc).is_some_and(|at| pc < at.instruction)
    }

    /// Whether a thread here is running code of ours, which a signal handler must not see.
    pub fn holds(&self, pc: Address) -> bool {
        let is_window_start = || self.original(pc).is_some_and(|at| at.first);
        self.range().contains(&pc) || (self.patch_at(pc).is_some() && !is_window_start())
    }

    /// The displaced instruction whose probes or copy start at this thunk address.
    pub fn displaced(&self, pc: Address) -> Option<&Displaced> {
        self.displaced_before(pc).filter(|at| at.probes == pc || at.instruction == pc)
    }

    fn displaced_before(&self, pc: Address) -> Option<&Displaced> {
        let all = &self.plan.displaced;
        all[..all.partition_point(|at| at.probes <= pc)].last()
    }

    /// The displaced instruction that came from this address.
    pub fn original(&self, pc: Address) -> Option<&Displaced> {
        let all = &self.plan.displaced;
        all.binary_search_by_key(&pc, |at| at.original).ok().map(|index| &all[index])
    }

    /// Where a stub goes on if its load at this address faults.
    pub fn fixup(&self, pc: Address) -> Option<Address> {
        self.plan.fixups.iter().find(|(load, _)| *load == pc).map(|(_, then)| *then)
    }
}
