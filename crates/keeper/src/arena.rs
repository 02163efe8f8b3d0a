//! An arena that is in place, indexed so that a program counter can be looked up in it.

use std::ops::Range;
use std::rc::Rc;

use callscope_contract::{Displaced, Patch};
use callscope_model::Address;
use callscope_sys::page_size;

use crate::protocol::ArenaPlan;

pub struct Arena {
    pub plan: Rc<ArenaPlan>,
    /// Sorted, each with its index among the plan's patches.
    patched: Vec<(Range<Address>, usize)>,
}

impl Arena {
    pub fn new(plan: Rc<ArenaPlan>) -> Arena {
        let mut patched: Vec<_> = plan.patches.iter().map(Patch::range).zip(0..).collect();
        patched.sort_unstable_by_key(|(range, _)| range.start);
        Arena { plan, patched }
    }

    /// The addresses mapped for it.
    pub fn range(&self) -> Range<Address> {
        self.plan.base..self.plan.base + (self.plan.code.len() as u64).next_multiple_of(page_size())
    }

    /// The patch that holds this address.
    pub fn patch_at(&self, address: Address) -> Option<&Patch> {
        let index = self.patched.partition_point(|(range, _)| range.end <= address);
        let (_, index) = self.patched.get(index).filter(|(range, _)| range.contains(&address))?;
        Some(&self.plan.patches[*index])
    }

    /// A copy that has only some of the patches.
    pub fn with_patches(&self, keep: impl FnMut(&Patch) -> bool) -> Arena {
        let mut plan = ArenaPlan::clone(&self.plan);
        plan.patches.retain(keep);
        Arena::new(Rc::new(plan))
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
