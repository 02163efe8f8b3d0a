//! Where each thread of a running process is, with its arguments, and whom it waits for.
//!
//! Debug info takes far longer to read than a process should be stopped for. So it is stopped twice:
//! once to learn which code its threads are in, and again, when the debug info for that code has
//! been read, to take the values.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod frames;
mod mutexes;
mod objects;
mod threads;

use std::io;
use std::time::{Duration, Instant};

use callscope_elf::DebugSearch;
use callscope_keeper::while_frozen;
use callscope_model::{StackFrame, Thread, Value};
use callscope_sys::memory::Memory;
use callscope_sys::procfs;

pub use crate::mutexes::{Mutex, cycles};
use crate::objects::Objects;

/// The threads of a process at one moment.
pub struct Snapshot {
    /// In the order of their ids.
    pub threads: Vec<ThreadStack>,
    /// For how long the process was stopped, in all.
    pub paused: Duration,
}

/// One thread.
pub struct ThreadStack {
    /// Which it is.
    pub thread: Thread,
    /// Its name.
    pub comm: String,
    /// Innermost first.
    pub frames: Vec<Frame>,
    /// The mutex that it is waiting for.
    pub wants: Option<Mutex>,
}

/// A call that has not returned.
#[derive(Clone)]
pub struct Frame {
    /// Where it has got to.
    pub place: StackFrame,
    /// It was inlined into the next frame.
    pub inlined: bool,
    /// What its parameters hold now. `None` without debug info.
    pub args: Option<Vec<(Box<str>, Value)>>,
}

/// Looks at a process, and leaves it as it was. An error says why it cannot be stopped.
pub fn take(pid: u32, search: DebugSearch) -> io::Result<Snapshot> {
    let live =
        procfs::live_thread(pid).ok_or_else(|| io::Error::other("there is no such process"))?;
    take_by_way_of(live, pid, search).map_err(|error| match procfs::live_thread(pid) {
        Some(_) => error,
        None => io::Error::other("it has just exited"),
    })
}

/// `live` is a thread of the process that has not exited, through which its memory can be read.
fn take_by_way_of(live: u32, pid: u32, search: DebugSearch) -> io::Result<Snapshot> {
    let memory = Memory::open(live);
    let mut paused = Duration::ZERO;

    let since = Instant::now();
    let (mut first, mappings) = while_frozen(pid, |frozen| threads::copy(pid, frozen, &memory))??;
    paused += since.elapsed();
    let mut objects = Objects::new(search);
    objects.update(live, &mappings);
    for stopped in &mut first {
        for frame in frames::unwind(stopped, &objects) {
            objects.describe(frame.code);
        }
    }

    let since = Instant::now();
    let (mut second, mappings) = while_frozen(pid, |frozen| {
        let (mut threads, mappings) = threads::copy(pid, frozen, &memory)?;
        for stopped in &mut threads {
            frames::copy_arguments(stopped, &objects, &memory);
        }
        io::Result::Ok((threads, mappings))
    })??;
    paused += since.elapsed();
    objects.update(live, &mappings);

    let mut threads = Vec::new();
    for stopped in &mut second {
        let frames = frames::describe(stopped, &mut objects);
        let thread = Thread { pid, tid: stopped.tid };
        threads.push(ThreadStack { thread, comm: stopped.comm.clone(), frames, wants: None });
    }
    for (stopped, stack) in second.iter().zip(&mut threads) {
        stack.wants = mutexes::wanted(stopped, &stack.frames, &second, &objects);
    }
    Ok(Snapshot { threads, paused })
}
