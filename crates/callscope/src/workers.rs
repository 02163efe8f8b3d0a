//! The threads that share the analysis, within whatever limit there is on processes.

use std::io;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use callscope_sys::procfs::Status;
use callscope_sys::{heap, signals};
use rayon::{ThreadBuilder, ThreadPoolBuilder};

/// Workers are used only if there is room for this many more threads or processes. callscope needs
/// three or four, and the traced program must not go short.
const HEADROOM: usize = 8;
/// How long the kernel is given to stop counting threads that have ended.
const RELEASED_WITHIN: Duration = Duration::from_secs(1);

/// Starts a worker for each processor. If threads are scarce, this one does all the work.
pub fn start() -> Result<()> {
    heap::prefer_huge_pages();
    let workers = thread::available_parallelism().map_or(1, usize::from);
    let wanted = workers + HEADROOM;
    // Signals are for the threads that wait for them.
    let recruit_all = || (0..wanted).map_while(|_| recruit()).collect::<Vec<_>>();
    let mut recruits = signals::while_blocked(recruit_all);
    let built = if recruits.len() == wanted {
        let hand_over = |worker| {
            let sender = recruits.pop().ok_or(io::ErrorKind::NotFound)?;
            sender.send(worker).map_err(|_| io::ErrorKind::BrokenPipe.into())
        };
        ThreadPoolBuilder::new().num_threads(workers).spawn_handler(hand_over).build_global()
    } else {
        log::info!("the limit on processes is near, so one thread does all the analysis");
        drop(recruits);
        let since = Instant::now();
        let has_others = |status: Status| status.number("Threads") > 1;
        while Status::of(std::process::id()).is_ok_and(has_others)
            && since.elapsed() < RELEASED_WITHIN
        {
            thread::sleep(Duration::from_millis(1));
        }
        ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global()
    };
    built.context("cannot start the threads that analyse programs")
}

/// Starts a thread that waits for its work, and ends if the sender is dropped.
fn recruit() -> Option<Sender<ThreadBuilder>> {
    let (sender, receiver) = mpsc::channel::<ThreadBuilder>();
    let work = move || {
        if let Ok(worker) = receiver.recv() {
            heap::prefer_huge_pages();
            worker.run();
        }
    };
    thread::Builder::new().spawn(work).ok()?;
    Some(sender)
}

/// Adds the likely cause to a failure to start a thread or a process.
pub fn explain(what: &str, error: io::Error) -> anyhow::Error {
    let error = if error.kind() == io::ErrorKind::WouldBlock {
        anyhow::anyhow!(
            "the limit on processes has been reached (ulimit -u, or a cgroup's pids.max)"
        )
    } else {
        error.into()
    };
    error.context(format!("cannot start {what}"))
}
