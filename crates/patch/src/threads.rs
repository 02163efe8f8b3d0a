//! All the traced threads, and the order in which their rings are read.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;

use callscope_keeper::protocol::{Slot, SpaceId};
use callscope_model::{Consumer, Ticks};
use callscope_sys::clock;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::costs::ReadTimes;
use crate::definitions::Definitions;
use crate::flight::Holding;
use crate::ring::Pass;
use crate::space::Spaces;
use crate::thread::{End, Traced};

#[derive(Default)]
pub struct Threads {
    /// Oldest first: after an exec, a thread's new ring follows its old one.
    all: Vec<Traced>,
    /// Where the latest thread with each id is in `all`.
    latest: FxHashMap<u32, usize>,
    /// The ticks just before the rings were last marked.
    marked_at: Ticks,
    /// Of the threads that have been closed.
    read_times: ReadTimes,
}

/// What is needed to read the rings, and to unwind the stacks in their records.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub definitions: &'a Definitions,
    pub spaces: &'a Spaces,
    /// Set if records may be left in the rings.
    pub holding: Option<Holding>,
}

impl Threads {
    pub fn add(&mut self, traced: Traced) {
        self.latest.insert(traced.id().tid, self.all.len());
        self.all.push(traced);
    }

    pub fn end(&mut self, tid: u32, end: End, comm: Option<String>) {
        if let Some(index) = self.latest.remove(&tid) {
            self.all[index].end = Some(end);
            if let Some(comm) = comm {
                self.all[index].rename(comm);
            }
        }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Those that have not ended.
    pub fn live(&mut self) -> impl Iterator<Item = &mut Traced> {
        self.all.iter_mut().filter(|traced| traced.end.is_none())
    }

    /// Those of one space that have not ended.
    pub fn in_space(&self, id: SpaceId) -> impl Iterator<Item = &Traced> {
        self.all.iter().filter(move |traced| traced.space == id && traced.end.is_none())
    }

    /// The spaces that some ring still belongs to.
    pub fn spaces(&self) -> FxHashSet<SpaceId> {
        self.all.iter().map(|traced| traced.space).collect()
    }

    /// Begins a pass. Each of the threads is then to be marked.
    pub fn begin_pass(&mut self) -> &mut [Traced] {
        self.marked_at = clock::ticks();
        &mut self.all
    }

    /// Of every thread that there has been.
    pub fn read_times(&self) -> ReadTimes {
        let mut times = self.read_times;
        self.all.iter().for_each(|traced| times.add(traced.block()));
        times
    }

    /// How many have rings that take much memory in a flight recorder.
    pub fn busy(&self) -> u64 {
        self.all.iter().filter(|traced| traced.is_busy()).count() as u64
    }

    /// The most bytes that any ring has up to its mark.
    pub fn fullest(&self) -> u64 {
        self.all.iter().map(Traced::unread).max().unwrap_or(0)
    }

    /// The threads whose rings can be read now. After an exec one id has two rings, and the second
    /// waits until the first is closed.
    pub fn due(&mut self) -> Vec<&mut Traced> {
        let mut ending = FxHashSet::default();
        let mut due = Vec::with_capacity(self.all.len());
        for traced in &mut self.all {
            if ending.contains(&traced.id()) {
                continue;
            }
            if traced.end.is_some() {
                ending.insert(traced.id());
            }
            due.push(traced);
        }
        due
    }

    /// Tells the stream where the objects of new processes are.
    pub fn introduce(
        &mut self,
        definitions: &Definitions,
        spaces: &mut Spaces,
        out: &mut dyn Consumer,
    ) -> io::Result<()> {
        if self.all.iter().all(|traced| traced.is_introduced) {
            return Ok(());
        }
        for traced in self.due() {
            if !traced.is_introduced
                && let Some(space) = spaces.get_mut(&traced.space)
            {
                definitions.add_process(space, traced.id().pid, out)?;
            }
            traced.is_introduced = true;
        }
        Ok(())
    }

    /// Passes on everything up to the marks, and closes the threads that have ended. Returns the
    /// slots that are free again, or `None` if no thread was closed.
    pub fn drain(
        &mut self,
        context: Context<'_>,
        pass: &mut Pass<'_>,
    ) -> io::Result<Option<Vec<Slot>>> {
        let marked_at = self.marked_at;
        let mut read_times = self.read_times;
        let mut due = self.due();
        let mut in_time_order = Vec::new();
        for traced in &mut due {
            if !traced.announce(pass)? || !traced.has_records(pass) {
                continue;
            }
            let space = context.spaces.get(&traced.space);
            if traced.unread() > 0 && space.is_some_and(|space| space.moves_stacks) {
                in_time_order.push(&mut **traced);
            } else {
                context.drain(traced, pass, None)?;
            }
        }
        merge(&mut in_time_order, marked_at, context, pass)?;

        let mut closed = FxHashSet::default();
        let mut free = Vec::new();
        // A process's exec or exit comes with its first thread, which is therefore closed last.
        due.retain(|traced| traced.end.is_some());
        due.sort_by_key(|traced| {
            (traced.id().tid == traced.id().pid, traced.end.as_ref().map(|end| end.time))
        });
        for traced in due {
            if let Some(end) = traced.end.clone() {
                read_times.add(traced.block());
                free.extend(traced.close(end, pass)?);
                closed.insert(traced.id());
            }
        }
        if closed.is_empty() {
            return Ok(None);
        }
        self.read_times = read_times;
        self.remove_oldest(closed);
        Ok(Some(free))
    }

    /// Removes the first thread that has each of these ids.
    fn remove_oldest(&mut self, mut ids: FxHashSet<callscope_model::Thread>) {
        self.all.retain(|traced| traced.end.is_none() || !ids.remove(&traced.id()));
        let live = self.all.iter().enumerate().filter(|(_, traced)| traced.end.is_none());
        self.latest = live.map(|(index, traced)| (traced.id().tid, index)).collect();
    }
}

impl Context<'_> {
    fn drain(
        self,
        traced: &mut Traced,
        pass: &mut Pass<'_>,
        until: Option<Ticks>,
    ) -> io::Result<()> {
        let space = self.spaces.get(&traced.space);
        let unwind = |record: &[u64]| self.definitions.unwind(record, space);
        match self.holding {
            Some(holding) if traced.end.is_none() && until.is_none() => {
                traced.hold(holding, pass, &unwind)
            }
            _ => traced.drain(pass, until, &unwind),
        }
    }
}

/// Reads rings by turns, so that their records come out in time order.
///
/// A record that is later than the marks waits for the next pass. Another thread may have written
/// an earlier one just after its own ring was marked.
fn merge(
    threads: &mut [&mut Traced],
    marked_at: Ticks,
    context: Context<'_>,
    pass: &mut Pass<'_>,
) -> io::Result<()> {
    let now = clock::ticks();
    let next_due = |traced: &Traced| match traced.next_ticks()? {
        // A time in the future is damage, which must not block the ring.
        ticks if ticks > now => Some(Ticks(0)),
        ticks if ticks <= marked_at || traced.end.is_some() => Some(ticks),
        _ => None,
    };
    let mut queue = BinaryHeap::new();
    for (index, traced) in threads.iter().enumerate() {
        queue.extend(next_due(traced).map(|ticks| Reverse((ticks, index))));
    }
    while let Some(Reverse((_, index))) = queue.pop() {
        let until = queue.peek().map_or(marked_at, |Reverse((ticks, _))| *ticks);
        context.drain(threads[index], pass, Some(until))?;
        queue.extend(next_due(threads[index]).map(|ticks| Reverse((ticks, index))));
    }
    Ok(())
}
