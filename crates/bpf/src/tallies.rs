//! Reads the sums that the programs keep for `top`. See `tallies.h`.

use std::io;
use std::time::{Duration, Instant};

use callscope_model::{
    Aggregation, CallTotals, Consumer, Durations, FunctionId, Item, Nanos, Thread,
};
use libbpf_rs::{MapCore, MapFlags};
use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, IntoBytes};

use crate::Error;
use crate::abi::{
    BUCKET_CALLS, BUCKET_HITS, Figures, Group, TALLY_BY_COMM, TALLY_BY_PID, TALLY_BY_TID, TALLY_ON,
    TALLY_TIMED,
};
use crate::load::Loaded;

const PERIOD: Duration = Duration::from_millis(250);
/// How many groups one system call fetches.
const BATCH: u32 = 4096;

/// The value of `Config::tally`.
pub fn setting(aggregation: Option<Aggregation>) -> u64 {
    let Some(Aggregation { by_comm, by_pid, by_tid, timed }) = aggregation else { return 0 };
    let choices = [
        (timed, TALLY_TIMED),
        (by_comm, TALLY_BY_COMM),
        (by_pid, TALLY_BY_PID),
        (by_tid, TALLY_BY_TID),
    ];
    TALLY_ON + choices.iter().filter(|(is_chosen, _)| *is_chosen).map(|(_, bit)| bit).sum::<u64>()
}

/// The sums as they were when last passed on.
pub struct Tallies {
    passed: FxHashMap<Group, Figures>,
    read_at: Instant,
}

impl Tallies {
    pub fn new() -> Tallies {
        Tallies { passed: FxHashMap::default(), read_at: Instant::now() }
    }

    pub fn is_due(&self) -> bool {
        self.read_at.elapsed() >= PERIOD
    }

    /// Passes on what has been added since the last time.
    pub fn read(&mut self, loaded: &Loaded, consumer: &mut dyn Consumer) -> Result<(), Error> {
        let rows = loaded.map("tallies").lookup_batch(BATCH, MapFlags::ANY, MapFlags::ANY);
        for (key, value) in rows.map_err(Error::system("read the kernel's sums"))? {
            let group = Group::read_from_bytes(&key).expect("the map's keys are groups");
            let now = Figures::read_from_bytes(&value).expect("its values are figures");
            let before = self.passed.entry(group).or_default();
            if now.count != before.count {
                let more = Figures {
                    count: now.count - before.count,
                    total: now.total - before.total,
                    outermost: now.outermost - before.outermost,
                    own: now.own - before.own,
                    ..now
                };
                *before = now;
                consumer.accept(Item::Totals(&totals(&group, &more)))?;
            }
        }
        self.read_at = Instant::now();
        Ok(())
    }
}

/// What is in the body of a `Message::Tally`.
pub fn from_message(body: &[u64]) -> io::Result<CallTotals> {
    let (group, rest) =
        Group::read_from_prefix(body.as_bytes()).ok().ok_or(io::ErrorKind::InvalidData)?;
    let figures = Figures::read_from_bytes(rest).ok().ok_or(io::ErrorKind::InvalidData)?;
    Ok(totals(&group, &figures))
}

fn totals(group: &Group, figures: &Figures) -> CallTotals {
    let name = [group.name_start, group.name_end];
    let name = name.as_bytes().split(|byte| *byte == 0).next().unwrap_or_default();
    let mut totals = CallTotals {
        function: FunctionId(group.function),
        thread: Thread { pid: group.pid, tid: group.tid },
        comm: String::from_utf8_lossy(name).into(),
        calls: 0,
        hits: 0,
        durations: None,
    };
    match group.bucket {
        BUCKET_CALLS => totals.calls = figures.count,
        BUCKET_HITS => totals.hits = figures.count,
        _ => {
            totals.durations = Some(Durations {
                count: figures.count,
                total: Nanos(figures.total),
                outermost: Nanos(figures.outermost),
                own: Nanos(figures.own),
                min: Nanos(figures.min),
                max: Nanos(figures.max),
            });
        }
    }
    totals
}
