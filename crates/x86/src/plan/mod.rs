//! Chooses, for each instruction that needs a probe, how control gets from it to a thunk.
//!
//! A *window* is a sequence of instructions that run in a thunk instead of in place. Nothing may
//! arrive in its middle. Its *door* is what stands at its first byte and leads to the thunk.

mod finish;
mod jump;
mod redirect;
mod short;
mod slots;

use std::collections::{BTreeMap, BTreeSet};

use callscope_code::module::{Obstacle, Tactic, Want};
use callscope_model::FileAddress;
use rustc_hash::FxHashSet;

use crate::body::Run;
use crate::emit::Route;
use crate::module::Module;

/// The length of `jmp rel32`.
pub(crate) const JUMP: u64 = 5;
/// The length of `jmp rel8`.
pub(crate) const SHORT_JUMP: u64 = 2;
/// How many windows without a door may lead to each other.
const REDIRECT_DEPTH: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Door {
    /// A jump to the thunk.
    Jump,
    /// A short jump to spare bytes nearby, which lead to the thunk.
    Hop(Route),
    /// The opcode of a short jump. Its offset is whatever byte comes next, so it has one place to go.
    Pun(Route),
    /// A one-byte `push` runs in place. The next window's door leads here, and the thunk pops again.
    Rewind,
    /// The bytes stay as they are, and what leads here is moved too. A way in that was missed
    /// therefore costs an event, and does no harm.
    Redirect { is_complete: bool },
    /// As `Redirect`, but the instruction is not copied: its thunk ends by jumping to it.
    SystemCall,
}

#[derive(Clone, Copy, Debug)]
struct Window {
    /// The end of its last instruction. The door may reach beyond, into padding.
    end: FileAddress,
    door: Door,
    /// Put before the door to give the pun before it a usable offset.
    prefix: Option<u8>,
}

impl Window {
    /// The whole of a short run.
    fn of(run: Run, door: Door) -> Window {
        Window { end: run.end(), door, prefix: None }
    }

    fn door_length(&self) -> u64 {
        u64::from(self.prefix.is_some())
            + match self.door {
                Door::Jump => JUMP,
                Door::Hop(_) => SHORT_JUMP,
                Door::Pun(_) => 1,
                Door::Rewind | Door::Redirect { .. } | Door::SystemCall => 0,
            }
    }
}

/// The windows chosen for one module. All its patch bytes are allotted together.
pub struct Planner<'a> {
    module: &'a Module,
    /// By first byte.
    windows: BTreeMap<FileAddress, Window>,
    /// The spare bytes that routes have taken: where each run of them starts and ends.
    slots: BTreeMap<FileAddress, FileAddress>,
    /// Bytes that are the offset of a pun, and must not change again.
    frozen: FxHashSet<FileAddress>,
    /// Addresses that no window may cross.
    cuts: FxHashSet<FileAddress>,
    /// Jumps back to an entry. Each needs a window with a door, other than the entry's: a loop that
    /// stayed in thunks would have no address in the module at which to take a signal.
    loops: BTreeSet<FileAddress>,
}

impl<'a> Planner<'a> {
    /// Finds a window for as many of `wants` as it can.
    pub fn new(module: &'a Module, wants: &[Want]) -> Planner<'a> {
        let mut planner = Planner {
            module,
            windows: BTreeMap::new(),
            slots: BTreeMap::new(),
            frozen: FxHashSet::default(),
            cuts: FxHashSet::default(),
            loops: wants.iter().flat_map(|want| &want.loops).copied().collect(),
        };
        wants.iter().for_each(|want| planner.part_from_loops(want));
        let mut left: Vec<FileAddress> = wants.iter().map(|want| want.address).collect();
        left.extend(&planner.loops);
        left.sort_unstable();
        left.dedup();

        // Each tactic is tried everywhere before the next, which would use up the bytes it needs.
        left.retain(|address| !planner.attempt(*address, |it, run| it.jump(run, *address, JUMP)));
        // Slots may run out, so they go first to what cannot be redirected.
        let (needy, others): (Vec<FileAddress>, Vec<FileAddress>) =
            left.iter().partition(|address| !planner.is_tiny_and_redirectable(**address));
        planner.pun_entries(&needy);
        for address in needy.into_iter().chain(others) {
            planner.attempt(address, Planner::hop);
        }
        // A pun depends on the byte after it, so that is settled first.
        for address in left.into_iter().rev() {
            planner.cover(address, REDIRECT_DEPTH);
        }
        planner
    }

    /// How a want was met, or why it was not.
    pub fn outcome(&self, want: &Want) -> Result<Tactic, Obstacle> {
        want.loops.iter().try_for_each(|source| self.tactic(*source).map(drop))?;
        if want.loops.contains(&want.address) {
            return Err(Obstacle::NoRoom);
        }
        self.tactic(want.address)
    }

    fn tactic(&self, address: FileAddress) -> Result<Tactic, Obstacle> {
        if self.module.is_sealed(address) {
            return Err(Obstacle::Sealed);
        }
        let listing =
            self.module.listing(self.module.part_at(address).ok_or(Obstacle::NotAnInstruction)?);
        if listing.undecodable {
            return Err(Obstacle::Undecodable);
        }
        let index = listing.index_at(address).ok_or(Obstacle::NotAnInstruction)?;
        if self.module.is_restartable(&listing.instructions[index]) {
            return Err(Obstacle::Restartable);
        }
        let Some((start, window)) = self.window_holding(address) else {
            return Err(self.run_at(address).map_or(Obstacle::Immovable, |_| Obstacle::NoRoom));
        };
        Ok(match window.door {
            Door::Jump if (start, window.end) == (address, listing.instructions[index].end()) => {
                Tactic::Jump
            }
            Door::Jump => Tactic::Window,
            Door::Hop(_) => Tactic::Hop,
            Door::Pun(_) => Tactic::Pun,
            Door::Rewind => Tactic::Rewind,
            Door::Redirect { is_complete: true } | Door::SystemCall => Tactic::Redirect,
            Door::Redirect { is_complete: false } => Tactic::DirectCallsOnly,
        })
    }

    /// Keeps the jumps back to an entry out of the entry's window.
    fn part_from_loops(&mut self, want: &Want) {
        if let Some(first_loop) = want.loops.iter().copied().filter(|it| *it > want.address).min()
            && let Some(run) = self.run_at(want.address)
            && first_loop < run.end()
        {
            let mut starts = run.instructions.iter().map(|instruction| instruction.address);
            self.cuts.extend(starts.find(|start| *start >= first_loop.min(want.address + JUMP)));
        }
    }

    fn window_holding(&self, address: FileAddress) -> Option<(FileAddress, &Window)> {
        let (start, window) = self.windows.range(..=address).next_back()?;
        (address < window.end).then_some((*start, window))
    }

    /// The run around the instruction that starts at `address`, less any padding that slots took.
    fn run_at(&self, address: FileAddress) -> Option<Run<'a>> {
        let (body, index) = self.module.locate(address)?;
        let mut run = body.run(index, |at| self.cuts.contains(&at))?;
        run.limit = self.slot_in(run.end()..run.limit).map_or(run.limit, |at| run.end().max(at));
        Some(run)
    }

    /// Whether `address` is in a window, after trying `tactic` if it was not.
    fn attempt(
        &mut self,
        address: FileAddress,
        tactic: impl FnOnce(&mut Self, Run<'a>) -> bool,
    ) -> bool {
        self.window_holding(address).is_some()
            || self.run_at(address).is_some_and(|run| tactic(self, run))
    }

    /// Tries every tactic.
    fn cover(&mut self, address: FileAddress, depth: u32) -> bool {
        self.attempt(address, |planner, run| {
            // A function may have thousands of callers, and a label has few.
            let is_label = !planner.starts_function(run.start());
            planner.jump(run, address, JUMP)
                || planner.hop(run)
                || planner.hop_past_next(run)
                || is_label && planner.redirect(run, depth)
                || planner.pun(run)
                || planner.jump_over_endbr(run)
                || planner.rewind(run)
                || !is_label && planner.redirect(run, depth)
        })
    }

    fn starts_function(&self, address: FileAddress) -> bool {
        let part = self.module.part_at(address).filter(|part| part.is_function && !part.is_cold);
        part.is_some_and(|part| self.module.past_endbr(part.range.start) == address)
    }
}
