//! Triggers, and those among them that are decided by how their call ends.
//!
//! Such a trigger waits in the queue with all that runs inside it. Each of those events notes which
//! kinds of trigger it still lacks. At the trigger's end they are either given it, or thrown away.

use std::ops::{BitAnd, BitOr, Not};

/// A set of kinds of trigger. An event is shown if it is inside every kind that is in use.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Kinds(u8);

impl Kinds {
    pub const NONE: Kinds = Kinds(0);
    /// Those that the trace was made with.
    pub const TRACE: Kinds = Kinds(1);
    /// Those of the filter.
    pub const FILTER: Kinds = Kinds(2);
    /// The opposite of a trigger: nothing inside such a call is shown.
    pub const HIDING: Kinds = Kinds(4);

    #[inline]
    pub fn of(trace: bool, filter: bool) -> Kinds {
        Kinds((u8::from(trace) * Kinds::TRACE.0) | (u8::from(filter) * Kinds::FILTER.0))
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self == Kinds::NONE
    }

    #[inline]
    pub fn includes(self, other: Kinds) -> bool {
        (other & !self).is_empty()
    }
}

impl BitOr for Kinds {
    type Output = Kinds;
    #[inline]
    fn bitor(self, other: Kinds) -> Kinds {
        Kinds(self.0 | other.0)
    }
}

impl BitAnd for Kinds {
    type Output = Kinds;
    #[inline]
    fn bitand(self, other: Kinds) -> Kinds {
        Kinds(self.0 & other.0)
    }
}

impl Not for Kinds {
    type Output = Kinds;
    #[inline]
    fn not(self) -> Kinds {
        Kinds(!self.0)
    }
}

/// The triggers that a call is, or is inside.
#[derive(Clone, Copy, Default)]
pub(super) struct Inside {
    pub surely: Kinds,
    /// Those that are not decided yet.
    pub perhaps: Kinds,
}

/// What an event in the queue has to do with undecided triggers. The default is nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Stake {
    /// The kinds that it needs to be shown, and that only undecided triggers can give it.
    pub lacks: Kinds,
    /// For a call: the kinds of undecided trigger that it is itself.
    pub decides: Kinds,
    /// For a call: the filter's triggers show it, whatever its probes say.
    pub is_filter_trigger: bool,
}

impl Stake {
    #[inline]
    pub fn waits(self) -> bool {
        !(self.lacks | self.decides).is_empty()
    }
}
