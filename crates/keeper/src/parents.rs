//! Keeping a child's SIGCHLD for the thread that forked it.
//!
//! Under ptrace an ignored signal is still sent. If its thread is stopped, or blocks it, the kernel
//! wakes another. Should the first then take it after all, the other's call fails with `EINTR`, and
//! the keeper never hears of it. So a parent is let run before its child begins or ends.

use std::io;

use callscope_sys::procfs::Status;
use callscope_sys::ptrace::Tracee;
use callscope_sys::wait::{self, Change};

use crate::sleepers::{RUNS_WITHIN, Waking, watch};
use crate::state::Keeper;

/// How many stops in a row are dealt with before a child's end is passed on regardless.
const MOST_STOPS: usize = 8;

impl Keeper {
    /// Notes a new process, if the thread that made it is not the only one of its own.
    pub fn note_child(&mut self, parent: u32, child: u32) {
        let pid = self.tasks.get(&parent).map(|task| task.pid);
        let has_others = self.tasks.iter().any(|(tid, it)| *tid != parent && Some(it.pid) == pid);
        if let Some(task) = self.tasks.get_mut(&child).filter(|_| has_others) {
            task.parent = Some(parent);
        }
    }

    /// What waits for a new process's parent to run, if the child must not get ahead of it. musl
    /// blocks signals for the moment of a fork, and the child could end within that moment.
    pub fn head_start(&self, child: u32) -> Waking {
        let task = self.tasks.get(&child).filter(|task| task.lender.is_none());
        let blocks_it = |tid: &u32| Tracee(*tid).signal_mask().is_ok_and(has_sigchld);
        Waking::note(task.and_then(|task| task.parent).filter(blocks_it).into_iter())
    }

    /// Takes a task's exit, which is when the kernel sends the SIGCHLD.
    pub fn reap(&mut self, child: u32) -> io::Result<()> {
        let Some(parent) = self.tasks.get(&child).and_then(|task| task.parent) else {
            return wait::take(child).map(drop);
        };
        let stop = || {
            let change = wait::peek_at(parent).ok().flatten();
            change.filter(|change| matches!(change, Change::Signal(_) | Change::Cloned))
        };
        for _ in 0..MOST_STOPS {
            let Some(stop) = stop() else { break };
            self.on_change(parent, stop);
        }
        wait::take(child)?;
        // If it has stopped just now, the thread that was woken instead must get the signal first.
        if stop().is_some() {
            let is_pending = |status: Status| {
                u64::from_str_radix(status.field("ShdPnd"), 16).is_ok_and(has_sigchld)
            };
            watch(RUNS_WITHIN, |_| Ok(!Status::of(parent).is_ok_and(is_pending)))?;
        }
        Ok(())
    }
}

fn has_sigchld(set: u64) -> bool {
    set & 1 << (libc::SIGCHLD - 1) != 0
}
