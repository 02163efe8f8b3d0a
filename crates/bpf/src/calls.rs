//! Pairs the entries and returns of kernel functions.
//!
//! A return probe fires for calls whose entry was not recorded, and the kernel can run out of
//! return hooks without saying whose call it skipped. Pairing drops the first kind of return and
//! counts the second exactly.

use callscope_model::SiteId;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct OpenCall {
    pub stack_pointer: u64,
    /// The site that will record its return.
    pub exit: SiteId,
}

/// The open calls of one thread in one context, outermost first.
#[derive(Default)]
pub struct Calls(Vec<OpenCall>);

impl Calls {
    /// Notes that code runs with this stack pointer. Returns how many calls that shows to be over.
    pub fn reach(&mut self, stack_pointer: u64) -> usize {
        let alive = self.0.iter().rposition(|call| call.stack_pointer >= stack_pointer);
        self.keep(alive.map_or(0, |innermost| innermost + 1))
    }

    pub fn enter(&mut self, call: OpenCall) {
        self.0.push(call);
    }

    /// Opens a call if it is deeper than all that are open, and says whether it was.
    #[inline]
    pub fn enter_if_inside(&mut self, call: OpenCall) -> bool {
        let is_inside = self.0.last().is_none_or(|open| call.stack_pointer < open.stack_pointer);
        if is_inside {
            self.0.push(call);
        }
        is_inside
    }

    #[inline]
    pub fn leave_if_innermost(&mut self, call: OpenCall) -> bool {
        self.0.pop_if(|open| *open == call).is_some()
    }

    pub fn is_innermost(&self, call: OpenCall) -> bool {
        self.0.last() == Some(&call)
    }

    /// Closes a call, if it is open. Returns how many calls inside it were still open.
    pub fn leave(&mut self, call: OpenCall) -> Option<usize> {
        let depth = self.0.iter().rposition(|open| *open == call)?;
        Some(self.keep(depth) - 1)
    }

    pub fn exits(&self) -> impl Iterator<Item = SiteId> {
        self.0.iter().map(|call| call.exit)
    }

    fn keep(&mut self, count: usize) -> usize {
        let ended = self.0.len() - count;
        self.0.truncate(count);
        ended
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(stack_pointer: u64, exit: u32) -> OpenCall {
        OpenCall { stack_pointer, exit: SiteId(exit) }
    }

    fn calls(open: &[OpenCall]) -> Calls {
        Calls(open.to_vec())
    }

    #[test]
    fn a_tail_call_shares_its_stack_pointer_and_returns_first() {
        let mut calls = calls(&[call(900, 1)]);
        assert_eq!(calls.reach(900), 0);
        calls.enter(call(900, 2));
        assert_eq!(calls.leave(call(900, 2)), Some(0));
        assert_eq!(calls.leave(call(900, 1)), Some(0));
    }

    #[test]
    fn a_return_without_an_entry_changes_nothing() {
        let mut calls = calls(&[call(900, 1)]);
        assert_eq!(calls.leave(call(900, 2)), None);
        assert_eq!(calls.leave(call(800, 1)), None);
        assert!(calls.is_innermost(call(900, 1)));
    }

    #[test]
    fn missed_returns_are_counted_once() {
        let mut calls = calls(&[call(900, 1), call(800, 2), call(700, 3), call(600, 4)]);
        assert_eq!(calls.reach(750), 2);
        assert_eq!(calls.leave(call(900, 1)), Some(1));
        assert_eq!(calls.reach(u64::MAX), 0);
    }
}
