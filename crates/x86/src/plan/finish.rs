//! Turns the planner's windows into a plan that no longer needs the module.

use std::ops::Range;

use callscope_code::module::Probe;
use callscope_contract::PatchBytes;
use callscope_model::FileAddress;
use rustc_hash::FxHashMap;

use super::{Door, JUMP, Planner, SHORT_JUMP, Window};
use crate::emit::{Action, Approach, Edit, Goto, Link, Moved, PatchPlan, Route, Thunk};
use crate::instruction::{Instruction, Kind};
use crate::relocate;

/// The longest instruction that a processor accepts.
const LONGEST_INSTRUCTION: u64 = 15;

/// A walk through the probes, in order of address.
struct Probes<'a> {
    rest: &'a [Probe],
    passed: usize,
}

impl Probes<'_> {
    fn advance_to(&mut self, address: FileAddress) {
        let before = self.rest.iter().take_while(|probe| probe.address < address).count();
        self.rest = &self.rest[before..];
        self.passed += before;
    }
}

impl Planner<'_> {
    /// `probes` are sorted by address, and each is at a want that was met.
    pub fn finish(&self, probes: &[Probe]) -> PatchPlan {
        let mut thunks = Vec::with_capacity(self.windows.len());
        let mut links = Vec::with_capacity(self.windows.len());
        let mut moved = Vec::new();
        let mut probes = Probes { rest: probes, passed: 0 };
        for (&start, window) in &self.windows {
            let thunk = self.thunk(start, window, &mut probes, &mut moved);
            let by_call = thunk.approach == Approach::Call;
            let shares_door = thunks
                .last()
                .is_some_and(|it: &Thunk| matches!(it.approach, Approach::AfterPush { .. }));
            thunks.push(thunk);
            let thunk = thunks.len() - 1 - usize::from(shares_door);

            let prefix = window.prefix;
            let bytes = start..window.end.max(start + window.door_length());
            match window.door {
                Door::Jump if by_call => links.push((bytes, Link::Call { thunk })),
                Door::Jump => links.push((bytes, Link::Jump { prefix, thunk })),
                Door::Hop(route) => links.push((bytes, Link::Short { prefix, route })),
                Door::Pun(route) => links.push((bytes, Link::Pun { route })),
                Door::Rewind | Door::Redirect { .. } | Door::SystemCall => {}
            }
            if let Door::Hop(Route { relay, slot }) | Door::Pun(Route { relay, slot }) = window.door
            {
                links.extend(relay.map(|at| (at..at + SHORT_JUMP, Link::Relay { slot, thunk })));
                links.push((slot..slot + JUMP, Link::Slot { thunk }));
            }
        }
        links.sort_by_key(|(bytes, _)| bytes.start);
        let edits = self.edits(&links);
        let links = links.into_iter().map(|(bytes, link)| (bytes.start, link)).collect();
        PatchPlan { thunks, moved, edits, links }
    }

    /// Adds the window's instructions to `moved`.
    fn thunk(
        &self,
        start: FileAddress,
        window: &Window,
        probes: &mut Probes,
        moved: &mut Vec<Moved>,
    ) -> Thunk {
        let instructions = self.instructions_of(start..window.end);
        let first = moved.len();
        if window.door == Door::SystemCall {
            let action = Action::Jump(Goto::Module(start));
            moved.extend(instructions.iter().map(|it| Moved { action, ..self.moved(it, probes) }));
            return Thunk { approach: Approach::Thunks, moved: first..moved.len(), then: None };
        }
        let pop = relocate::pop_that_undoes(self.module, start);
        let approach = match (window.door, pop) {
            (Door::Rewind, Some(pop)) => Approach::AfterPush { pop },
            _ if self.is_behind_thunks(start) => Approach::Thunks,
            _ if self.is_entered_by_call(start, window, instructions) => Approach::Call,
            _ => Approach::Jump,
        };
        let runs_off = instructions.last().is_some_and(|it| !it.is_terminator() && !it.is_call());
        moved.extend(instructions.iter().map(|it| self.moved(it, probes)));
        Thunk { approach, moved: first..moved.len(), then: runs_off.then(|| self.goto(window.end)) }
    }

    /// Whether a window starts here that only other thunks lead to.
    fn is_behind_thunks(&self, address: FileAddress) -> bool {
        let door = |address| self.windows.get(&address).map(|window| window.door);
        matches!(door(address), Some(Door::Redirect { .. } | Door::SystemCall))
            || door(address - 1) == Some(Door::Rewind)
    }

    fn instructions_of(&self, window: Range<FileAddress>) -> &[Instruction] {
        let listing = self.module.part_at(window.start).map(|part| self.module.listing(part));
        let all = listing.map_or(&[][..], |listing| &listing.instructions);
        let rest = &all[all.partition_point(|it| it.address < window.start)..];
        &rest[..rest.iter().take_while(|it| it.address < window.end).count()]
    }

    /// A window that ends in a call is best replaced by one long call. That pushes the same return
    /// address, and keeps the processor's return predictor and shadow stack in step. It also
    /// overwrites the top of the red zone, which must therefore be dead.
    fn is_entered_by_call(&self, start: FileAddress, window: &Window, all: &[Instruction]) -> bool {
        let Some((last, before)) = all.split_last() else { return false };
        last.is_call()
            && window.door == Door::Jump
            && window.end - start <= LONGEST_INSTRUCTION
            && !self.frozen.contains(&start)
            && self.slot_in(start..window.end).is_none()
            && (self.starts_function(start)
                || before.iter().all(|it| it.kind == Kind::Plain && it.growth == 0))
    }

    fn moved(&self, instruction: &Instruction, probes: &mut Probes) -> Moved {
        let address = instruction.address;
        probes.advance_to(address);
        let first = probes.passed;
        let here = || probes.rest.iter().take_while(|probe| probe.address == address);
        let entry_probes = here().take_while(|probe| probe.is_entry).count();
        let goto = || {
            let entry = self.module.past_endbr(instruction.target);
            if self.loops.contains(&address) && self.window_holding(entry).is_some() {
                Goto::PastEntry(entry)
            } else {
                self.goto(instruction.target)
            }
        };
        let action = match instruction.kind {
            Kind::Jump => Action::Jump(goto()),
            Kind::Call => Action::Call(goto()),
            Kind::Branch => relocate::branch(self.module, instruction, goto()),
            Kind::IndirectCall => relocate::indirect_call(self.module, address),
            _ => Action::Copy(relocate::Copy::of(self.module, instruction)),
        };
        let probes = first..first + here().count();
        Moved { address, next: instruction.end(), probes, entry_probes, action }
    }

    /// Thunks go back to the module wherever they can, so that a thread soon leaves them.
    fn goto(&self, address: FileAddress) -> Goto {
        let starts = [address, self.module.past_endbr(address)];
        starts
            .into_iter()
            .find(|it| self.is_behind_thunks(*it))
            .map_or(Goto::Module(address), Goto::Thunk)
    }

    /// Joins overlapping links into edits, and orders them so that each works once it is made.
    /// `links` are sorted by address.
    fn edits(&self, links: &[(Range<FileAddress>, Link)]) -> Vec<Edit> {
        let mut edits: Vec<Edit> = Vec::with_capacity(links.len());
        for (index, (bytes, _)) in links.iter().enumerate() {
            match edits.last_mut().filter(|edit| bytes.start < edit.bytes.end) {
                Some(edit) => {
                    edit.bytes.end = edit.bytes.end.max(bytes.end);
                    edit.links.end = index + 1;
                }
                None => edits.push(Edit {
                    bytes: bytes.clone(),
                    original: PatchBytes::default(),
                    links: index..index + 1,
                    group: edits.len(),
                }),
            }
        }
        for edit in &mut edits {
            let length = (edit.bytes.end - edit.bytes.start) as usize;
            edit.original = PatchBytes::padded(self.module.bytes(&edit.bytes), length);
        }
        let first_link = |edit: &Edit| links[edit.links.start].1;
        group(&mut edits, first_link);
        // A pun needs the edit after it, which may be another pun.
        edits.sort_by_cached_key(|edit| match first_link(edit) {
            Link::Short { .. } => (1, 0),
            Link::Pun { .. } => (2, FileAddress::MAX - edit.bytes.start),
            _ => (0, 0),
        });
        edits
    }
}

/// Gives edits that depend on each other the same group. They are sorted by address.
fn group(edits: &mut [Edit], first_link: impl Fn(&Edit) -> Link) {
    let mut leaders: FxHashMap<usize, usize> = FxHashMap::default();
    let leader = |leaders: &FxHashMap<usize, usize>, index: usize| {
        std::iter::successors(Some(index), |index| leaders.get(index).copied())
            .last()
            .unwrap_or(index)
    };
    let holding = |address: FileAddress| {
        let index = edits.partition_point(|edit| edit.bytes.end <= address);
        edits.get(index).is_some_and(|edit| edit.bytes.contains(&address)).then_some(index)
    };
    for (index, edit) in edits.iter().enumerate() {
        let (route, offset) = match first_link(edit) {
            Link::Short { route, .. } => (route, None),
            Link::Pun { route } => (route, Some(edit.bytes.end)),
            _ => continue,
        };
        for needed in
            [route.relay, Some(route.slot), offset].into_iter().flatten().filter_map(holding)
        {
            let own = leader(&leaders, index);
            let other = leader(&leaders, needed);
            if own != other {
                leaders.insert(own, other);
            }
        }
    }
    for (index, edit) in edits.iter_mut().enumerate() {
        edit.group = leader(&leaders, index);
    }
}
