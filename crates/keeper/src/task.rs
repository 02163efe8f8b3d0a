//! One traced thread.

use std::io;

use callscope_model::Address;
use callscope_sys::ptrace::{Options, Tracee};

use crate::arch::WakeUps;
use crate::protocol::Slot;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Or in a job-control stop, in which it cannot be examined either.
    Running,
    /// `listen`: it goes back into a job-control stop when it is let go.
    Held { listen: bool },
    /// It has this signal coming, and cannot yet be got out of a stub.
    Parked(i32),
    /// A main thread that has exited, perhaps before the others. It will never stop.
    Zombie,
}

/// The slot that a task has been given.
#[derive(Clone, Copy)]
pub struct OwnSlot {
    pub slot: Slot,
    /// Where the task has its block.
    pub block: Address,
}

pub struct Task {
    pub pid: u32,
    pub tid: u32,
    pub state: State,
    /// `None` in a space that is not traced, or not yet.
    pub own: Option<OwnSlot>,
    /// For a vfork child: the thread that waits for it, and cannot be stopped until it execs.
    pub lender: Option<u32>,
    /// For a process: the thread that made it, if that is one of several.
    pub parent: Option<u32>,
    /// How many of its signal handlers were shown an address in the middle of a window, and have
    /// not returned. While there are any, it stops at each system call.
    pub handlers_in_windows: u32,
    pub wake_ups: WakeUps,
    /// Its vfork child has taken over its way to its block. It stops once that child has gone.
    pub has_lent_pointer: bool,
}

impl Task {
    pub fn new(pid: u32, tid: u32, state: State) -> Task {
        Task {
            pid,
            tid,
            state,
            own: None,
            lender: None,
            parent: None,
            handlers_in_windows: 0,
            wake_ups: WakeUps::NONE,
            has_lent_pointer: false,
        }
    }

    pub fn is_main(&self) -> bool {
        self.pid == self.tid
    }

    /// A main thread stops as it exits, so that its process's patches can be checked a last time.
    pub fn options(&self) -> Options {
        Options { stops_at_exit: self.is_main(), past_seccomp: false }
    }

    pub fn set_options(&self) -> io::Result<()> {
        Tracee(self.tid).set_options(self.options())
    }

    /// Asks it to stop, while it runs.
    pub fn interrupt(&mut self) -> io::Result<()> {
        self.wake_ups.before_stop(self.tid);
        Tracee(self.tid).interrupt()
    }

    /// Lets it run, with this signal unless that is 0.
    pub fn resume(&mut self, signal: i32) -> io::Result<()> {
        self.state = State::Running;
        if self.handlers_in_windows > 0 {
            Tracee(self.tid).resume_to_syscall(signal)
        } else {
            Tracee(self.tid).resume(signal)
        }
    }

    /// The signal that it has been stopped for, or 0.
    pub fn owed_signal(&self) -> i32 {
        if let State::Parked(signal) = self.state { signal } else { 0 }
    }
}
