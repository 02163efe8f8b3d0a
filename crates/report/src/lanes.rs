//! A stack for each lane, for sinks that pair calls with their ends.

use rustc_hash::FxHashMap;

/// Events come in long runs of one lane, so the latest lane's stack is at hand without hashing.
pub struct Lanes<T> {
    lane: u64,
    stack: Vec<T>,
    /// Only lanes that have open calls.
    others: FxHashMap<u64, Vec<T>>,
}

impl<T> Default for Lanes<T> {
    fn default() -> Self {
        Lanes { lane: 0, stack: Vec::new(), others: FxHashMap::default() }
    }
}

impl<T> Lanes<T> {
    #[inline]
    pub fn stack(&mut self, lane: u64) -> &mut Vec<T> {
        if lane != self.lane {
            self.switch(lane);
        }
        &mut self.stack
    }

    fn switch(&mut self, lane: u64) {
        let stack =
            std::mem::replace(&mut self.stack, self.others.remove(&lane).unwrap_or_default());
        if !stack.is_empty() {
            self.others.insert(self.lane, stack);
        }
        self.lane = lane;
    }

    /// Follows [`callscope_model::Sink::split`], and gives the entries that moved.
    pub fn split(&mut self, lane: u64, calls: usize, new_lane: u64) -> &mut [T] {
        let stack = self.stack(lane);
        let moved = stack.split_off(stack.len().saturating_sub(calls));
        let stack = self.stack(new_lane);
        *stack = moved;
        stack
    }
}
