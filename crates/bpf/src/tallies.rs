//! Reads the sums that the programs keep for `top`. See `tallies.h`.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use callscope_model::{
    Aggregation, CallTotals, Consumer, Durations, FunctionId, Item, Nanos, Thread,
};
use callscope_sys::shared::SharedMemory;
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::{
    BUCKET_CALLS, BUCKET_HITS, Figures, Group, MAX_GROUPS, RING_ROWS, TALLY_BY_COMM, TALLY_BY_PID,
    TALLY_BY_TID, TALLY_ON, TALLY_TIMED,
};
use crate::load::Loaded;
use crate::ring::Ring;

const PERIOD: Duration = Duration::from_millis(250);
const GROUP_WORDS: usize = size_of::<Group>() / 8;
const ROW_WORDS: usize = GROUP_WORDS + size_of::<Figures>() / 8;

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

/// The table of sums, in which each row is a [`Group`] and its [`Figures`].
pub struct Tallies {
    table: SharedMemory,
    /// The sums of each row, as they were when last passed on.
    passed: Vec<Figures>,
    read_at: Instant,
}

impl Tallies {
    pub fn map(loaded: &Loaded) -> io::Result<Tallies> {
        let table = SharedMemory::map(loaded.map("tallies"), MAX_GROUPS * ROW_WORDS * 8)?;
        Ok(Tallies { table, passed: Vec::new(), read_at: Instant::now() })
    }

    pub fn is_due(&self) -> bool {
        self.read_at.elapsed() >= PERIOD
    }

    /// Passes on what has been added since the last time.
    pub fn read(&mut self, ring: &Ring, consumer: &mut dyn Consumer) -> io::Result<()> {
        self.passed.resize(MAX_GROUPS.min(ring.total(RING_ROWS) as usize), Figures::default());
        for (row, before) in self.table.words().chunks(ROW_WORDS).zip(&mut self.passed) {
            let (group, figures) = row.split_at(GROUP_WORDS);
            let now: Figures = load(figures);
            if now.count != before.count {
                let more = Figures {
                    count: now.count - before.count,
                    total: now.total - before.total,
                    outermost: now.outermost - before.outermost,
                    own: now.own - before.own,
                    ..now
                };
                *before = now;
                consumer.accept(Item::Totals(&totals(&load(group), &more)))?;
            }
        }
        self.read_at = Instant::now();
        Ok(())
    }
}

/// Reads the words of a structure, first to last.
fn load<T: FromBytes + IntoBytes>(words: &[AtomicU64]) -> T {
    let mut value = T::new_zeroed();
    for (bytes, word) in value.as_mut_bytes().chunks_mut(8).zip(words) {
        bytes.copy_from_slice(&word.load(Acquire).to_ne_bytes());
    }
    value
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
