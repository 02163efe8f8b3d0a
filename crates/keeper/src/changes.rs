//! Finding the next task that has stopped or ended, at a cost that does not grow with their number.
//!
//! A *scan* asks the kernel for a change of any task, and it walks its list of all of them. Asking
//! about one task is quick. `SIGCHLD` names one, but those that come together are merged. So with
//! many tasks the likely ones are asked first, and scans are spaced out.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use callscope_sys::wait::{self, Change};

/// Up to this many tasks, a scan is cheap enough to make every time.
const FEW_TASKS: usize = 512;
/// After a scan has found nothing, the next waits this long for each task.
const PAUSE_FOR_EACH_TASK: Duration = Duration::from_nanos(500);
/// When this many scans in a row find something, many tasks have changed, and each one is asked.
const SCANS_BEFORE_SWEEP: u32 = 16;

pub struct Changes {
    likely: VecDeque<u32>,
    /// The last task to have made another. It is likely to make the next too.
    pub last_parent: Option<u32>,
    next_scan: Instant,
    fruitful_scans: u32,
    is_scan_owed: bool,
}

impl Changes {
    pub fn new() -> Changes {
        Changes {
            likely: VecDeque::new(),
            last_parent: None,
            next_scan: Instant::now(),
            fruitful_scans: 0,
            is_scan_owed: false,
        }
    }

    /// Notes a task that may have changed.
    pub fn expect(&mut self, tid: u32) {
        self.likely.push_back(tid);
    }

    /// Notes that some task has changed, or is about to, which nothing names.
    pub fn expect_any(&mut self) {
        self.next_scan = Instant::now();
    }

    /// How long until [`Changes::next`] must be called again, even if no `SIGCHLD` comes.
    pub fn patience(&self) -> Option<Duration> {
        self.is_scan_owed.then(|| self.next_scan.saturating_duration_since(Instant::now()))
    }

    /// Looks at the next change, and leaves it to be taken.
    pub fn next(
        &mut self,
        tasks: impl ExactSizeIterator<Item = u32>,
    ) -> io::Result<Option<(u32, Change)>> {
        self.is_scan_owed = false;
        if tasks.len() <= FEW_TASKS {
            self.likely.clear();
            return wait::peek();
        }
        let likely = std::iter::from_fn(|| self.likely.pop_front());
        for tid in likely.chain(self.last_parent) {
            // One that has been reaped since it was noted gives an error.
            if let Ok(Some(change)) = wait::peek_at(tid) {
                return Ok(Some((tid, change)));
            }
        }
        let start = Instant::now();
        if start < self.next_scan {
            self.is_scan_owed = true;
            return Ok(None);
        }
        let found = wait::peek()?;
        if found.is_none() {
            self.fruitful_scans = 0;
            self.next_scan = Instant::now() + PAUSE_FOR_EACH_TASK * tasks.len() as u32;
        } else if self.fruitful_scans < SCANS_BEFORE_SWEEP {
            self.fruitful_scans += 1;
        } else {
            self.fruitful_scans = 0;
            self.sweep(tasks, start + 4 * SCANS_BEFORE_SWEEP * start.elapsed());
        }
        Ok(found)
    }

    /// Asks about each task. Before Linux 5.14 that walks the list too, so there is a deadline.
    fn sweep(&mut self, tasks: impl Iterator<Item = u32>, deadline: Instant) {
        for tid in tasks {
            if matches!(wait::peek_at(tid), Ok(Some(_))) {
                self.likely.push_back(tid);
            }
            if Instant::now() > deadline {
                return;
            }
        }
    }
}
