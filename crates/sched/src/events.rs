//! The perf events of a trace, and their records in the order of time.

use std::collections::BTreeMap;
use std::io;

use callscope_model::{Nanos, Thread, ThreadState, Waker};
use callscope_sys::perf::{self, Ring, Source};
use callscope_sys::procfs;
use rustc_hash::FxHashSet;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Waking;

/// For each CPU. It is what any user may lock, by the default of `perf_event_mlock_kb`.
const RING_PAGES: u64 = 128;
/// The kinds of record, and the bits in a switch's header.
const LOST: u32 = 2;
const SAMPLE: u32 = 9;
const SWITCH: u32 = 14;
const SWITCH_CPU_WIDE: u32 = 15;
const SWITCHED_OUT: u64 = 1 << (32 + 13);
const PREEMPTED: u64 = 1 << (32 + 14);

pub(crate) enum Change {
    Left(ThreadState),
    Woken(Waker),
    CameBack,
}

/// Something that the scheduler did to a thread.
pub(crate) struct Event {
    pub time: Nanos,
    pub tid: u32,
    pub change: Change,
}

/// The events that follow the threads of a trace.
pub struct Events {
    /// With a ring for each CPU. These are apart, so that a busy system costs no switches.
    waking: Option<(Waking, Vec<Ring>)>,
    cpus: Vec<u32>,
    rings: BTreeMap<u32, Ring>,
    followed: FxHashSet<u32>,
    /// Those that have been read, but were too late to be given out.
    early: Vec<Event>,
    /// How many records the rings have had no room for.
    pub(crate) lost: u64,
}

impl Events {
    /// Follows nothing yet. Wakers are named only with `waking`.
    pub fn new(waking: Option<Waking>) -> io::Result<Events> {
        let cpus = online_cpus()?;
        let mut wakings = None;
        if let Some(waking) = waking {
            let open = |cpu: &u32| {
                Ring::new(perf::open(Source::Tracepoint(waking.id), None, *cpu)?, RING_PAGES)
            };
            wakings = Some((waking, cpus.iter().map(open).collect::<io::Result<_>>()?));
        }
        Ok(Events {
            waking: wakings,
            cpus,
            rings: BTreeMap::new(),
            followed: FxHashSet::default(),
            early: Vec::new(),
            lost: 0,
        })
    }

    /// Follows every thread of the system.
    pub fn follow_all(&mut self) -> io::Result<()> {
        self.follow(None).map_err(explain)
    }

    /// Follows a process, and the threads and processes that it starts.
    pub fn follow_process(&mut self, pid: u32) -> io::Result<()> {
        // Each thread takes a descriptor for each CPU. If this fails, so may the opening.
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        loop {
            // A thread that is not followed yet may have started another meanwhile.
            let mut new = procfs::threads(pid).unwrap_or_default();
            new.retain(|tid| self.followed.insert(*tid));
            if new.is_empty() {
                return Ok(());
            }
            for tid in new {
                match self.follow(Some(tid)) {
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    other => other.map_err(explain)?,
                }
            }
        }
    }

    fn follow(&mut self, tid: Option<u32>) -> io::Result<()> {
        for cpu in &self.cpus {
            let event = perf::open(Source::ContextSwitches, tid, *cpu)?;
            match self.rings.get_mut(cpu) {
                Some(ring) => ring.add(event)?,
                None => drop(self.rings.insert(*cpu, Ring::new(event, RING_PAGES)?)),
            }
        }
        Ok(())
    }

    /// Takes the events up to `now`, oldest first. Later ones wait, since an earlier one of the
    /// same thread may have gone to another CPU's ring just after that was read.
    pub(crate) fn take_until(&mut self, now: Nanos) -> Vec<Event> {
        let mut events = std::mem::take(&mut self.early);
        for ring in self.rings.values_mut() {
            ring.read(|record| match (record[0] as u32, record) {
                (LOST, [_, _, count, ..]) => self.lost += count,
                (SWITCH | SWITCH_CPU_WIDE, [header, .., ids, time]) => {
                    let change = switch_of(*header);
                    events.push(Event { time: Nanos(*time), tid: thread_of(*ids).tid, change });
                }
                _ => {}
            });
        }
        // A waking that is lost only leaves a span without its waker.
        if let Some((waking, rings)) = &mut self.waking {
            for ring in rings {
                ring.read(|record| events.extend(waking_in(record, *waking)));
            }
        }
        events.sort_by_key(|event| event.time);
        self.early = events.split_off(events.partition_point(|event| event.time <= now));
        events
    }
}

fn waking_in(record: &[u64], waking: Waking) -> Option<Event> {
    let (SAMPLE, [_, ids, time, raw @ ..]) = (record[0] as u32, record) else { return None };
    // The fields have their length in front.
    let fields: Vec<u8> = raw.iter().flat_map(|word| word.to_le_bytes()).skip(4).collect();
    let (tid, waker) = waking.read(thread_of(*ids), &fields)?;
    Some(Event { time: Nanos(*time), tid, change: Change::Woken(waker) })
}

fn thread_of(ids: u64) -> Thread {
    Thread { pid: ids as u32, tid: (ids >> 32) as u32 }
}

fn switch_of(header: u64) -> Change {
    if header & SWITCHED_OUT == 0 {
        Change::CameBack
    } else if header & PREEMPTED == 0 {
        Change::Left(ThreadState::Blocked)
    } else {
        Change::Left(ThreadState::Preempted)
    }
}

/// The file has a list such as `0-3,6`.
fn online_cpus() -> io::Result<Vec<u32>> {
    const PATH: &str = "/sys/devices/system/cpu/online";
    let unreadable =
        |why: &dyn std::error::Error| io::Error::other(format!("cannot read {PATH}: {why}"));
    let list = std::fs::read_to_string(PATH).map_err(|error| unreadable(&error))?;
    let number = |text: &str| text.parse::<u32>().map_err(|error| unreadable(&error));
    let mut cpus = Vec::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(number(first)?..=number(last)?);
    }
    Ok(cpus)
}

/// Adds what the user can do about a refusal.
fn explain(error: io::Error) -> io::Error {
    let level = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
    let level: i32 = level.trim().parse().unwrap_or(0);
    let remedy = match error.raw_os_error() {
        Some(libc::EACCES | libc::EPERM) if level > 2 && !rustix::process::geteuid().is_root() => {
            format!(
                "kernel.perf_event_paranoid is {level}, which allows perf events only to root; \
                 run `sudo sysctl kernel.perf_event_paranoid=2`, or run callscope as root"
            )
        }
        Some(libc::EACCES | libc::EPERM) => {
            "the target must be your own, and a container must allow perf_event_open".to_owned()
        }
        Some(libc::ENOSYS) => "this kernel or sandbox has no perf events".to_owned(),
        Some(libc::EMFILE) => {
            "each thread takes a file for each CPU; raise `ulimit -Hn`".to_owned()
        }
        _ => return error,
    };
    io::Error::new(error.kind(), format!("{error}: {remedy}"))
}
