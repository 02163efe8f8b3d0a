//! Decides which instructions get a thunk. A branch to it replaces each, but for a system call,
//! which stays and is reached from the thunks of the instructions that lead to it.

use std::collections::BTreeMap;

use callscope_code::module::{Module as _, Obstacle, Probe, Tactic, Want};
use callscope_model::FileAddress;
use rustc_hash::FxHashMap;

use crate::decode::{Op, Word};
use crate::emit::{Back, PatchPlan, Thunk};
use crate::module::Module;

/// The thunks chosen for one module.
pub struct Planner<'a> {
    module: &'a Module,
    /// Each wanted instruction, or why it can have no thunk.
    wanted: BTreeMap<FileAddress, Result<Word, Obstacle>>,
    /// For each jump back to an entry, where that entry's probes are.
    loops: FxHashMap<FileAddress, FileAddress>,
}

impl<'a> Planner<'a> {
    /// The ways to the `system_calls` must be among the `wants`.
    pub fn new(module: &'a Module, wants: &[Want], system_calls: &[FileAddress]) -> Planner<'a> {
        let mut loops = FxHashMap::default();
        let mut wanted = BTreeMap::new();
        for want in wants {
            loops.extend(want.loops.iter().map(|jump| (*jump, want.address)));
            for address in want.loops.iter().chain([&want.address]) {
                wanted.entry(*address).or_insert_with(|| module.check_movable(*address));
            }
        }
        for address in system_calls {
            if !module.ways_to_system_call(*address).is_empty() {
                wanted.insert(*address, module.check_place(*address));
            }
        }
        Planner { module, wanted, loops }
    }

    /// How a want was met, or why it was not.
    pub fn outcome(&self, want: &Want) -> Result<Tactic, Obstacle> {
        let word = |address| self.wanted.get(address).copied().unwrap_or(Err(Obstacle::Immovable));
        want.loops.iter().try_for_each(|jump| word(jump).map(drop))?;
        // Such a loop would never leave its thunk, to take a signal at an address of the program's.
        if want.loops.contains(&want.address) {
            return Err(Obstacle::NoRoom);
        }
        match word(&want.address)?.decode(want.address) {
            Op::SystemCall => Ok(Tactic::Redirect),
            _ => Ok(Tactic::Jump),
        }
    }

    /// `probes` are sorted by address, and each is at a want that was met.
    pub fn finish(&self, probes: &[Probe]) -> PatchPlan {
        let mut thunks = Vec::with_capacity(self.wanted.len());
        for (&address, word) in &self.wanted {
            let Ok(word) = *word else { continue };
            let first = probes.partition_point(|probe| probe.address < address);
            let own = || probes[first..].iter().take_while(|probe| probe.address == address);
            thunks.push(Thunk {
                address,
                word: word.0,
                probes: first..first + own().count(),
                entry_probes: own().take_while(|probe| probe.is_entry).count(),
                back: self.back(address),
                forbids_system_calls: self.module.may_use_scalable_vectors(address),
            });
        }
        PatchPlan { thunks }
    }

    fn back(&self, jump: FileAddress) -> Option<Box<Back>> {
        let entry = *self.loops.get(&jump)?;
        self.wanted.get(&entry)?.ok()?;
        let pads = self.module.pads_at(self.module.op(jump).jump_target()?);
        Some(Box::new(Back { entry, pads: pads.map(|word| word.0).collect() }))
    }
}
