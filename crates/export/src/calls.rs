//! The open calls, with whatever a format keeps about them, and which is inside which.

use callscope_model::Thread;
use callscope_report::Lanes;
use callscope_tree::Event;
use rustc_hash::FxHashMap;

/// How many of a thread's lanes are searched for the call that a new lane starts in.
const MAX_VISITED: usize = 16;

pub struct OpenCalls<T> {
    /// Each call's depth and data.
    lanes: Lanes<(u32, T)>,
    /// The lanes on which each thread has lately made calls, the latest last.
    visited: FxHashMap<Thread, Vec<u64>>,
    /// Lanes that were split off others. Only their calls can be left without an end.
    split_off: Vec<u64>,
}

impl<T> OpenCalls<T> {
    pub fn new() -> Self {
        OpenCalls { lanes: Lanes::default(), visited: FxHashMap::default(), split_off: Vec::new() }
    }

    /// The call that the call of `event` is shown in. For the first call of a signal handler or a
    /// coroutine, that is on another lane.
    pub fn parent(&mut self, event: &Event<'_>) -> Option<&mut T> {
        let mut lane = event.lane;
        if self.lanes.stack(lane).is_empty() {
            let depth = event.depth.checked_sub(1)?;
            let mut visited = self.visited.get(&event.thread)?.iter().copied().rev();
            lane = visited
                .find(|it| self.lanes.stack(*it).last().is_some_and(|top| top.0 == depth))?;
        }
        self.innermost(lane)
    }

    pub fn innermost(&mut self, lane: u64) -> Option<&mut T> {
        self.lanes.stack(lane).last_mut().map(|(_, call)| call)
    }

    pub fn push(&mut self, event: &Event<'_>, call: T) {
        self.lanes.stack(event.lane).push((event.depth, call));
        let visited = self.visited.entry(event.thread).or_default();
        if visited.last() != Some(&event.lane) {
            visited.retain(|lane| *lane != event.lane);
            visited.drain(..visited.len().saturating_sub(MAX_VISITED));
            visited.push(event.lane);
        }
    }

    pub fn pop(&mut self, lane: u64) -> Option<T> {
        self.lanes.stack(lane).pop().map(|(_, call)| call)
    }

    /// Follows [`callscope_model::Sink::split`].
    pub fn split(&mut self, lane: u64, calls: usize, new_lane: u64) {
        if self.split_off.len() == self.split_off.capacity() {
            self.split_off.retain(|lane| !self.lanes.stack(*lane).is_empty());
            self.split_off.reserve(self.split_off.len());
        }
        self.lanes.split(lane, calls, new_lane);
        self.split_off.push(new_lane);
    }

    /// At the end of the tree, takes the calls whose ends were lost.
    pub fn take_unended(&mut self) -> Vec<T> {
        let stacks = self.split_off.drain(..).map(|lane| std::mem::take(self.lanes.stack(lane)));
        stacks.flatten().map(|(_, call)| call).collect()
    }
}
