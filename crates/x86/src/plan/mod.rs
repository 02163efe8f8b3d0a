//! Chooses, for each instruction that needs a probe, how control gets from it to a thunk.
//!
//! A *window* is a sequence of instructions that run in a thunk instead of in place. Nothing may
//! arrive in its middle. Its *door* is what stands at its first byte and leads to the thunk.

mod finish;
mod slots;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;

use rustc_hash::FxHashSet;

use crate::Obstacle;
use crate::body::{Arrival, Run};
use crate::module::Module;

pub use finish::Probe;

/// The length of `jmp rel32`.
pub(crate) const JUMP: u64 = 5;
/// The length of `jmp rel8`.
pub(crate) const SHORT_JUMP: u64 = 2;
/// How many windows without a door may lead to each other.
const REDIRECT_DEPTH: u32 = 3;
/// Prefixes that change nothing about a direct jump.
#[rustfmt::skip]
const IDLE_PREFIXES: [u8; 24] = [
    0x26, 0x2e, 0x36, 0x3e, 0x40, 0x41, 0x42, 0x43, 0x44, 0x45, 0x46, 0x47,
    0x48, 0x49, 0x4a, 0x4b, 0x4c, 0x4d, 0x4e, 0x4f, 0x64, 0x65, 0x67, 0xf2,
];

/// An instruction that is to run in a thunk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Want {
    pub address: u64,
    /// If it is a function's entry: the jumps back to it, which must not count as calls.
    pub loops: Vec<u64>,
}

/// How an instruction is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Tactic {
    Jump,
    Window,
    Hop,
    Pun,
    Redirect,
    /// As `Redirect`, but there are other ways in, which are not seen.
    DirectCallsOnly,
}

impl fmt::Display for Tactic {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Tactic::Jump => "a jump replaces the instruction",
            Tactic::Window => "a jump replaces it and its neighbours",
            Tactic::Hop => "a short jump leads to a jump nearby",
            Tactic::Pun => "a short jump that shares a byte with the next instruction",
            Tactic::Redirect => "every branch to it is redirected",
            Tactic::DirectCallsOnly => "its direct callers are redirected",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Door {
    /// A jump to the thunk.
    Jump,
    /// A short jump to a *slot*: five spare bytes nearby, which hold the jump to the thunk.
    Hop { slot: u64 },
    /// The opcode of a short jump. Its offset is whatever byte comes next, which fixes the slot.
    Pun { slot: u64 },
    /// The bytes stay as they are, and what leads here is moved too. A way in that was missed
    /// therefore costs an event, and does no harm.
    Redirect { is_complete: bool },
}

#[derive(Clone, Copy, Debug)]
struct Window {
    /// The end of its last instruction. The door may reach beyond, into padding.
    end: u64,
    door: Door,
    /// Put before the door to give the pun before it a usable offset.
    prefix: Option<u8>,
}

impl Window {
    fn door_length(&self) -> u64 {
        u64::from(self.prefix.is_some())
            + match self.door {
                Door::Jump => JUMP,
                Door::Hop { .. } => SHORT_JUMP,
                Door::Pun { .. } => 1,
                Door::Redirect { .. } => 0,
            }
    }
}

/// The windows chosen for one module. All its patch bytes are allotted together.
pub struct Planner<'a> {
    module: &'a Module,
    /// By first byte.
    windows: BTreeMap<u64, Window>,
    slots: BTreeSet<u64>,
    /// Bytes that are the offset of a pun, and must not change again.
    frozen: FxHashSet<u64>,
    /// Addresses that no window may cross.
    cuts: FxHashSet<u64>,
    /// Jumps back to an entry. Each needs a window with a door, other than the entry's: a loop that
    /// stayed in thunks would have no address in the module at which to take a signal.
    loops: BTreeSet<u64>,
}

impl<'a> Planner<'a> {
    /// Finds a window for as many of `wants` as it can.
    pub fn new(module: &'a Module, wants: &[Want]) -> Planner<'a> {
        let mut planner = Planner {
            module,
            windows: BTreeMap::new(),
            slots: BTreeSet::new(),
            frozen: FxHashSet::default(),
            cuts: FxHashSet::default(),
            loops: wants.iter().flat_map(|want| &want.loops).copied().collect(),
        };
        wants.iter().for_each(|want| planner.part_from_loops(want));
        let mut left: Vec<u64> = wants.iter().map(|want| want.address).collect();
        left.extend(&planner.loops);
        left.sort_unstable();
        left.dedup();

        // Each tactic is tried everywhere before the next, which would use up the bytes it needs.
        left.retain(|address| !planner.attempt(*address, |it, run| it.jump(run, *address, JUMP)));
        // Slots may run out, so they go first to what cannot be redirected.
        left.sort_by_cached_key(|address| planner.can_redirect(*address));
        left.retain(|address| !planner.attempt(*address, Planner::hop));
        // A pun depends on the byte after it, so that is settled first.
        left.sort_unstable();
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

    fn tactic(&self, address: u64) -> Result<Tactic, Obstacle> {
        let listing =
            self.module.listing(self.module.part_at(address).ok_or(Obstacle::NotAnInstruction)?);
        if listing.undecodable {
            return Err(Obstacle::Undecodable);
        }
        let index = listing.index_at(address).ok_or(Obstacle::NotAnInstruction)?;
        let Some((start, window)) = self.window_holding(address) else {
            return Err(self.run_at(address).map_or(Obstacle::Immovable, |_| Obstacle::NoRoom));
        };
        Ok(match window.door {
            Door::Jump if (start, window.end) == (address, listing.instructions[index].end()) => {
                Tactic::Jump
            }
            Door::Jump => Tactic::Window,
            Door::Hop { .. } => Tactic::Hop,
            Door::Pun { .. } => Tactic::Pun,
            Door::Redirect { is_complete: true } => Tactic::Redirect,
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

    fn window_holding(&self, address: u64) -> Option<(u64, &Window)> {
        let (start, window) = self.windows.range(..=address).next_back()?;
        (address < window.end).then_some((*start, window))
    }

    /// The run around the instruction that starts at `address`, less any padding that slots took.
    fn run_at(&self, address: u64) -> Option<Run<'a>> {
        let body = self.module.body(self.module.part_at(address)?);
        let mut run = body.run(body.listing.index_at(address)?, |at| self.cuts.contains(&at))?;
        let taken = self.slots.range(run.end().saturating_sub(JUMP - 1)..run.limit).next();
        run.limit = taken.map_or(run.limit, |slot| run.end().max(*slot));
        Some(run)
    }

    /// Whether `address` is in a window, after trying `tactic` if it was not.
    fn attempt(&mut self, address: u64, tactic: impl FnOnce(&mut Self, Run<'a>) -> bool) -> bool {
        self.window_holding(address).is_some()
            || self.run_at(address).is_some_and(|run| tactic(self, run))
    }

    /// Tries every tactic.
    fn cover(&mut self, address: u64, depth: u32) -> bool {
        self.attempt(address, |planner, run| {
            // A function may have thousands of callers, and a label has few.
            let is_label = !planner.starts_function(run.start());
            planner.jump(run, address, JUMP)
                || planner.hop(run)
                || planner.hop_past_next(run)
                || is_label && planner.redirect(run, depth)
                || planner.pun(run)
                || !is_label && planner.redirect(run, depth)
        })
    }

    fn starts_function(&self, address: u64) -> bool {
        let part = self.module.part_at(address).filter(|part| part.is_function && !part.is_cold);
        part.is_some_and(|part| self.module.past_endbr(part.range.start) == address)
    }

    /// Opens a window of at least `room` bytes around `address`, with a jump for its door.
    fn jump(&mut self, run: Run<'a>, address: u64, room: u64) -> bool {
        let instructions = run.instructions;
        let mut first = run.index_holding(address);
        let mut last = first;
        loop {
            let next = instructions.get(last + 1);
            if next.map_or(run.limit, |next| next.address) - instructions[first].address >= room {
                return self.open(run, instructions[first].address..instructions[last].end());
            }
            match next {
                // A call is moved only as a last resort.
                Some(next) if !next.is_call() || first == 0 => last += 1,
                _ if first > 0 => first -= 1,
                _ => return false,
            }
        }
    }

    /// Makes `span` of `run` a window with a jump, joined with those that it touches.
    fn open(&mut self, run: Run<'a>, mut span: Range<u64>) -> bool {
        let ends_in_call = |end: u64| run.instructions[run.index_holding(end - 1)].is_call();
        let touches = |(start, window): &(&u64, &Window)| {
            let overlaps = **start < span.end && span.start < window.end;
            // Joining saves two jumps, but a long window cannot be entered by its call.
            overlaps || span.start <= window.end && !ends_in_call(window.end.max(span.end))
        };
        let near = self.windows.range(run.start()..run.end().min(span.end + 1));
        let joined: Vec<(u64, Window)> = near.filter(touches).map(|(at, it)| (*at, *it)).collect();
        if joined.iter().any(|(_, window)| window.door != Door::Jump) {
            return false;
        }
        for (start, window) in &joined {
            span = span.start.min(*start)..span.end.max(window.end);
        }
        let kept = joined.iter().find(|(start, _)| *start == span.start);
        if kept.is_none() && self.frozen.contains(&span.start) {
            return false;
        }
        let prefix = kept.and_then(|(_, window)| window.prefix);
        for (start, _) in &joined {
            self.windows.remove(start);
        }
        self.windows.insert(span.start, Window { end: span.end, door: Door::Jump, prefix });
        true
    }

    /// Makes the whole of a short run a window.
    fn insert(&mut self, run: Run<'a>, door: Door) {
        self.windows.entry(run.start()).or_insert(Window { end: run.end(), door, prefix: None });
    }

    fn hop(&mut self, run: Run<'a>) -> bool {
        if run.limit - run.start() < SHORT_JUMP || self.frozen.contains(&run.start()) {
            return false;
        }
        // One byte less than a short jump reaches, in case the door gets a prefix.
        let from = run.start() + SHORT_JUMP;
        let slot = self.claim_slot(from.saturating_sub(127)..from + 128);
        slot.map(|slot| self.insert(run, Door::Hop { slot })).is_some()
    }

    /// Hops after taking the door from the next window, which frees the padding behind that.
    fn hop_past_next(&mut self, run: Run<'a>) -> bool {
        let Some(next) = self.run_at(run.end()) else { return false };
        let Some(&window) = self.windows.get(&next.start()) else { return false };
        let only_way_in = (vec![run.instructions[run.instructions.len() - 1].address], true);
        if window.door != Door::Jump
            || next.end() - next.start() >= JUMP
            || self.frozen.contains(&next.start())
            || self.ways_into(next) != Some(only_way_in)
        {
            return false;
        }
        let door = Door::Redirect { is_complete: true };
        self.windows.insert(next.start(), Window { door, ..window });
        let has_hopped = self.hop(run);
        if !has_hopped {
            self.windows.insert(next.start(), window);
        }
        has_hopped
    }

    fn pun(&mut self, run: Run<'a>) -> bool {
        let next = run.start() + 1;
        if run.limit != next || self.frozen.contains(&run.start()) {
            return false;
        }
        let slot = self.pun_as_it_is(next).or_else(|| self.pun_with_prefix(next));
        if let Some(slot) = slot {
            self.frozen.insert(next);
            self.insert(run, Door::Pun { slot });
        }
        slot.is_some()
    }

    /// Claims the slot that the byte at `next` points to.
    fn pun_as_it_is(&mut self, next: u64) -> Option<u64> {
        let offset = match self.windows.get(&next).map(|window| window.door) {
            Some(Door::Jump) => crate::emit::JMP,
            Some(Door::Hop { .. } | Door::Pun { .. }) => crate::emit::JMP_SHORT,
            _ if self.slots.contains(&next) => crate::emit::JMP,
            _ if !self.module.is_as_in_file(&(next..next + 1)) => return None,
            _ => *self.module.bytes_from(next).first()?,
        };
        // Making room for the slot must not put a door there.
        self.frozen.insert(next);
        let slot = self.claim_punned_slot(next, offset);
        self.frozen.remove(&next);
        slot
    }

    /// Gives `next` a door with a prefix, chosen so that it points to a slot that can be claimed.
    fn pun_with_prefix(&mut self, next: u64) -> Option<u64> {
        let run = self.run_at(next)?;
        let has_room = self.jump(run, next, JUMP + 1) && !self.slots.contains(&(next + JUMP))
            || (SHORT_JUMP + 1..JUMP).contains(&(run.limit - next))
                && self.attempt(next, Planner::hop)
                && matches!(self.windows.get(&next)?.door, Door::Hop { .. });
        if !has_room {
            return None;
        }
        let claim = |prefix| self.claim_punned_slot(next, prefix).map(|slot| (prefix, slot));
        let (prefix, slot) = IDLE_PREFIXES.into_iter().find_map(claim)?;
        self.windows.get_mut(&next)?.prefix = Some(prefix);
        Some(slot)
    }

    fn claim_punned_slot(&mut self, next: u64, offset: u8) -> Option<u64> {
        let slot = (next + 1).checked_add_signed((offset as i8).into())?;
        self.claim_slot(slot..slot + 1)
    }

    /// What leads to a run, and whether that is all. `None` if redirecting it is of no use.
    fn ways_into(&self, run: Run<'a>) -> Option<(Vec<u64>, bool)> {
        let body = self.module.body(self.module.part_at(run.start())?);
        let index = body.listing.index_at(run.start())?;
        let is_entry = self.starts_function(run.start());
        if !is_entry && body.arrival(index) > Arrival::Direct
            || self.loops.range(run.start()..run.end()).next().is_some()
        {
            return None;
        }
        let (sources, is_all) = body.predecessors(index);
        (is_all || is_entry && !sources.is_empty()).then_some((sources, is_all))
    }

    fn can_redirect(&self, address: u64) -> bool {
        // Only functions crowd together enough to use up the slots around them.
        let run = self.run_at(address).filter(|run| self.is_crowded(run.start()));
        run.and_then(|run| self.ways_into(run)).is_some_and(|(_, is_all)| is_all)
    }

    fn is_crowded(&self, address: u64) -> bool {
        self.module
            .part_at(address)
            .is_some_and(|part| part.range.end - part.range.start < 2 * JUMP)
    }

    /// The window is made only once all that leads to it is covered, so these form no cycle.
    fn redirect(&mut self, run: Run<'a>, depth: u32) -> bool {
        let Some(depth) = depth.checked_sub(1) else { return false };
        let Some((sources, mut is_complete)) = self.ways_into(run) else { return false };
        for source in sources {
            if !self.cover(source, depth) {
                return false;
            }
            is_complete &= self.tactic(source) != Ok(Tactic::DirectCallsOnly);
        }
        self.insert(run, Door::Redirect { is_complete });
        true
    }
}
