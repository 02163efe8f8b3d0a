//! Stopping a process for a moment, to look at it. This needs no keeper process: nothing in the
//! target is changed, so it runs on whatever becomes of the caller.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use callscope_sys::procfs::{self, Status};
use callscope_sys::ptrace::{Registers, Tracee};
use callscope_sys::wait::{self, Change};

use crate::arch::WakeUps;
use crate::attach::explain;
use crate::stops::wait_for;

/// A thread that is asleep in the kernel and has not stopped by then cannot be interrupted.
const SLEEPER_STOPS_WITHIN: Duration = Duration::from_millis(20);
/// Any other has only to get a processor.
const STOPS_WITHIN: Duration = Duration::from_secs(5);

/// The threads of a process, by id. One that is held up in the kernel has no registers.
pub type Frozen = BTreeMap<u32, Option<Registers>>;

/// Calls `look` while no thread of the process runs its own code. An error says why it cannot.
pub fn while_frozen<T: Send>(pid: u32, look: impl FnOnce(&Frozen) -> T + Send) -> io::Result<T> {
    // A thread that has not stopped cannot be detached, but is let go when its tracer ends.
    std::thread::scope(|scope| {
        let tracer = std::thread::Builder::new().spawn_scoped(scope, || {
            let mut stops = BTreeMap::new();
            let seen = stop_all(pid, &mut stops).map(|()| look(&registers_of(&stops)));
            for (tid, stop) in stops {
                let signal = if let Some(Change::Signal(signal)) = stop { signal } else { 0 };
                // This fails only for a thread that has not stopped, or has been killed.
                let _ = Tracee(tid).detach(signal);
            }
            seen
        })?;
        tracer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Repeats until no new thread turns up.
fn stop_all(pid: u32, stops: &mut BTreeMap<u32, Option<Change>>) -> io::Result<()> {
    loop {
        let mut stopping = Vec::new();
        for tid in procfs::threads(pid)? {
            if stops.contains_key(&tid) || procfs::is_kernel_worker(tid) {
                continue;
            }
            match Tracee(tid).seize_alone() {
                Ok(()) => {
                    stops.insert(tid, None);
                    let mut wake_ups = WakeUps::UNKNOWN;
                    wake_ups.before_stop(tid);
                    // If it has just been killed, that is what the wait finds.
                    let _ = Tracee(tid).interrupt();
                    stopping.push((tid, wake_ups));
                }
                Err(_) if Status::of(tid).map_or(true, |status| status.is_zombie()) => {}
                Err(error) => return Err(io::Error::other(explain(tid, &error))),
            }
        }
        if stopping.is_empty() {
            return Ok(());
        }
        let mut have_stopped = |stopping: &mut Vec<(u32, WakeUps)>| {
            stopping.retain(|(tid, wake_ups)| {
                let stop = take_stop(*tid, *wake_ups);
                stops.insert(*tid, stop);
                stop.is_none()
            });
            stopping.is_empty()
        };
        if !wait_for(SLEEPER_STOPS_WITHIN, || have_stopped(&mut stopping)) {
            wait_for(STOPS_WITHIN, || have_stopped(&mut stopping) || stopping.iter().all(is_stuck));
        }
    }
}

/// The stop that a thread has come to, which its system call is not to notice.
fn take_stop(tid: u32, mut wake_ups: WakeUps) -> Option<Change> {
    let stop = wait::peek_at(tid).unwrap_or(Some(Change::Exited(0)))?;
    if stop == Change::Interrupted
        && let Ok(registers) = Tracee(tid).registers()
    {
        // This fails only if it has been killed since.
        let _ = wake_ups.hide(tid, registers, 0);
    }
    Some(stop)
}

fn is_stuck((tid, _): &(u32, WakeUps)) -> bool {
    Status::of(*tid).map_or(true, |it| it.is_zombie() || it.field("State").starts_with('D'))
}

fn registers_of(stops: &BTreeMap<u32, Option<Change>>) -> Frozen {
    let mut threads = Frozen::new();
    for (tid, stop) in stops {
        if !matches!(stop, Some(Change::Exited(_) | Change::Killed(_))) {
            threads.insert(*tid, Tracee(*tid).registers().ok());
        }
    }
    threads
}
