//! Waiting for one task to stop or to run.

use std::time::{Duration, Instant};

use callscope_sys::procfs::{self, Status};
use callscope_sys::ptrace::Tracee;
use callscope_sys::signals::Signals;
use callscope_sys::wait::{self, Change};

use crate::error::{Error, Result};

/// How long a thread that has been resumed is given to get a processor.
pub const RUNS_WITHIN: Duration = Duration::from_millis(20);
/// A wait yields for this long, and then sleeps in steps of this length.
const SPIN: Duration = Duration::from_micros(200);

/// Lets a task finish its system call, and stops it before its next instruction. Returns whether
/// job control has it stopped.
pub fn stop_before_user_code(tid: u32, signals: &Signals) -> Result<bool> {
    Tracee(tid).interrupt()?;
    Tracee(tid).resume(0)?;
    Ok(matches!(next_stop(tid, signals)?, Change::Stopped(_)))
}

/// Waits for one task to stop. Its death is an error here, and is left for the main loop.
pub fn next_stop(tid: u32, signals: &Signals) -> Result<Change> {
    loop {
        match wait::peek_at(tid) {
            Ok(Some(Change::Exited(_) | Change::Killed(_) | Change::Exiting | Change::Execed)) => {
                return Err(Error::Gone);
            }
            Ok(Some(change)) => {
                wait::take_stop(tid);
                return Ok(change);
            }
            Ok(None) => signals.sleep(&[], Some(Duration::from_millis(10))),
            Err(error) if error.raw_os_error() == Some(libc::ECHILD) => return Err(Error::Gone),
            Err(error) => return Err(error.into()),
        }
        // A dead main thread is not reported while its other threads are unreaped.
        if signals.take().is_none() && Status::of(tid)?.is_zombie() {
            return Err(Error::Gone);
        }
    }
}

/// Returns whether `is_done` came to hold in time.
pub fn wait_for(limit: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let since = Instant::now();
    while !is_done() {
        let waited = since.elapsed();
        if waited > limit {
            return false;
        } else if waited > SPIN {
            std::thread::sleep(SPIN);
        } else {
            std::thread::yield_now();
        }
    }
    true
}

/// Threads that are about to be resumed, each with how often it has run.
pub struct Waking(Vec<(u32, u64)>);

impl Waking {
    pub fn note(tids: impl IntoIterator<Item = u32>) -> Waking {
        Waking(tids.into_iter().filter_map(|tid| Some((tid, procfs::times_run(tid)?))).collect())
    }

    /// Waits, though not for long, until each has had a processor.
    pub fn wait(mut self) {
        wait_for(RUNS_WITHIN, || {
            self.0.retain(|(tid, before)| procfs::times_run(*tid) == Some(*before));
            self.0.is_empty()
        });
    }
}
