//! The reasons for which all the threads of a space are stopped.

use std::rc::Rc;
use std::time::Instant;

use crate::arena::Arena;
use crate::protocol;

/// An edit with its arenas at hand.
pub type Edit = protocol::Edit<Rc<Arena>>;

pub enum Work {
    Attach,
    Apply(Edit),
    /// `last` is a thread that must not run until all the others have been left.
    Detach {
        last: Option<u32>,
    },
}

/// A job goes back and forth between these until its work can be done.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// The threads have been asked to stop.
    Stopping,
    /// They are let run for a moment, since one would not stop or was in the way.
    GivingWay,
}

/// Work that needs every thread of a space stopped.
pub struct Job {
    pub work: Work,
    pub phase: Phase,
    /// When the phase began.
    pub since: Instant,
    /// How often it has given way.
    pub attempts: u32,
}

impl Job {
    pub fn new(work: Work) -> Job {
        Job { work, phase: Phase::Stopping, since: Instant::now(), attempts: 0 }
    }

    pub fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.since = Instant::now();
    }
}

/// Threads are kept stopped though there is no work to do, since this time.
#[derive(Clone, Copy)]
pub enum Hold {
    /// A new program waits for its first patches.
    ForPatches(Instant),
    /// The process is about to dump core, and its threads must stay out of the stubs.
    ForCore(Instant),
}

/// What came of trying some work.
pub enum Attempt<T> {
    Done(T),
    /// The threads need to run a little first.
    Later,
}
