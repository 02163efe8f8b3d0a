//! Windows that are long enough for a jump.

use std::ops::Range;

use callscope_model::FileAddress;

use super::{Door, Planner, Window};
use crate::body::{Arrival, Run};
use crate::instruction::{Kind, Mobility};

impl<'a> Planner<'a> {
    /// Opens a window of at least `room` bytes around `address`, with a jump for its door.
    pub(super) fn jump(&mut self, run: Run<'a>, address: FileAddress, room: u64) -> bool {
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
    pub(super) fn open(&mut self, run: Run<'a>, mut span: Range<FileAddress>) -> bool {
        let ends_in_call =
            |end: FileAddress| run.instructions[run.index_holding(end - 1)].is_call();
        let touches = |(start, window): &(&FileAddress, &Window)| {
            let overlaps = **start < span.end && span.start < window.end;
            // Joining saves two jumps, but a long window cannot be entered by its call.
            overlaps || span.start <= window.end && !ends_in_call(window.end.max(span.end))
        };
        let near = self.windows.range(run.start()..run.end().min(span.end + 1));
        let joined: Vec<(FileAddress, Window)> =
            near.filter(touches).map(|(at, it)| (*at, *it)).collect();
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

    /// Takes the `endbr64` before a short run into its window, if the module can never need it.
    pub(super) fn jump_over_endbr(&mut self, run: Run<'a>) -> bool {
        let Some((body, index)) = self.module.locate(run.start()) else { return false };
        let Some(endbr) = index.checked_sub(1).map(|before| body.listing.instructions[before])
        else {
            return false;
        };
        let is_possible = endbr.kind == Kind::Endbr
            && !self.module.tracks_indirect_branches()
            && body.arrival(index - 1) != Arrival::Inside
            && body.arrival(index) == Arrival::Fall
            && run.instructions[0].mobility == Mobility::Free
            && !self.frozen.contains(&endbr.address)
            && !self.frozen.contains(&run.start());
        if is_possible {
            self.windows.insert(endbr.address, Window::of(run, Door::Jump));
        }
        is_possible
    }
}
