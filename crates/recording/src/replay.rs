//! Turns blocks back into a stream, and mends the stream where blocks are missing.

use std::io;

use callscope_model::{Consumer, Item, Thread};
use rustc_hash::FxHashSet;

use crate::Damage;
use crate::block::Header;
use crate::decoded::Decoded;
use crate::definitions::Definition;
use crate::events::Step;

/// After a gap, the threads and processes whose state the consumer has been told again.
#[derive(Default)]
struct Restated {
    threads: FxHashSet<Thread>,
    processes: FxHashSet<u32>,
}

pub struct Replay<'a> {
    consumer: &'a mut dyn Consumer,
    definitions: &'a [Vec<Definition>],
    definitions_given: usize,
    /// The number of the block that follows the last one given, and the records before it.
    expected: (u64, u64),
    time_ns: u64,
    /// `None` while the consumer has seen everything.
    restated: Option<Restated>,
    damage: Damage,
}

impl<'a> Replay<'a> {
    /// `start` is the first block, if those before it are left out on purpose.
    pub fn new(
        definitions: &'a [Vec<Definition>],
        start: Option<Header>,
        consumer: &'a mut dyn Consumer,
    ) -> Replay<'a> {
        Replay {
            consumer,
            definitions,
            definitions_given: 0,
            expected: start.map_or((0, 0), |first| (first.number.into(), first.records_before)),
            time_ns: 0,
            restated: start.map(|_| Restated::default()),
            damage: Damage::default(),
        }
    }

    /// `events` is `None` if the block is damaged.
    pub fn block(&mut self, header: &Header, events: Option<&mut Decoded>) -> io::Result<()> {
        let needed = header.definitions as usize;
        self.damage.definitions_lost |= needed > self.definitions.len();
        self.define(needed)?;
        self.skip_to(header.number.into(), header.records_before)?;
        let (number, records) = self.expected;
        let next = (number + 1, records.saturating_add(header.records.into()));
        self.time_ns = self.time_ns.max(header.first_ns);
        match events.filter(|_| !self.damage.definitions_lost) {
            Some(events) => {
                events.take().try_for_each(|(step, words)| self.step(step, words))?;
                self.expected = next;
            }
            None => self.skip_to(next.0, next.1)?,
        }
        self.time_ns = self.time_ns.max(header.last_ns);
        Ok(())
    }

    /// `totals` is the index's header, if the replay has come to it.
    pub fn finish(mut self, totals: Option<&Header>) -> io::Result<Damage> {
        self.define(self.definitions.len())?;
        if let Some(totals) = totals {
            self.damage.definitions_lost |= totals.definitions as usize > self.definitions.len();
            self.skip_to(totals.number.into(), totals.records_before)?;
            let last = self.definitions.last().and_then(|block| block.last());
            if let Some(finish @ Definition::Finish { .. }) = last {
                self.consumer.accept(finish.item())?;
            }
        }
        Ok(self.damage)
    }

    /// Gives the first `count` blocks of definitions, and always the one with the start.
    fn define(&mut self, count: usize) -> io::Result<()> {
        let count = count.max(self.definitions_given).max(1).min(self.definitions.len());
        let blocks = &self.definitions[self.definitions_given..count];
        self.definitions_given = count;
        let new = blocks.iter().flatten().filter(|new| !matches!(new, Definition::Finish { .. }));
        new.map(Definition::item).try_for_each(|item| self.consumer.accept(item))
    }

    /// Accounts for any blocks that are missing before this one.
    fn skip_to(&mut self, number: u64, records_before: u64) -> io::Result<()> {
        if number <= self.expected.0 {
            return Ok(());
        }
        let count = records_before.saturating_sub(self.expected.1);
        self.damage.blocks += number - self.expected.0;
        self.damage.records = self.damage.records.saturating_add(count);
        self.expected = (number, records_before);
        self.restated = Some(Restated::default());
        self.consumer.accept(Item::Lost { thread: Thread::UNKNOWN, time_ns: self.time_ns, count })
    }

    fn step(&mut self, step: Step, words: &[u64]) -> io::Result<()> {
        let Replay { consumer, restated, .. } = self;
        match step {
            Step::Records { thread, .. } => consumer.accept(Item::Records { thread, words })?,
            Step::Mapped { pid, mapping } => consumer.accept(mapping.item(pid))?,
            Step::Named { thread, comm } => consumer.accept(Item::Named { thread, comm: &comm })?,
            Step::Repeat { thread, site, stack_pointer } => {
                consumer.accept(Item::Repeat { thread, site, stack_pointer })?;
            }
            Step::Lost { thread, time_ns, count } => {
                consumer.accept(Item::Lost { thread, time_ns, count })?;
            }
            Step::Ended { thread, time_ns } => consumer.accept(Item::Ended { thread, time_ns })?,
            Step::Inherited { thread, stack_pointer } => {
                consumer.accept(Item::Inherited { thread, stack_pointer })?;
            }
            Step::ProcessState { pid, mappings } => {
                if restated.as_mut().is_some_and(|known| known.processes.insert(pid)) {
                    mappings.into_iter().try_for_each(|each| consumer.accept(each.item(pid)))?;
                }
            }
            Step::ThreadState { thread, comm, inherited, .. } => {
                if restated.as_mut().is_some_and(|known| known.threads.insert(thread)) {
                    if let Some(comm) = &comm {
                        consumer.accept(Item::Named { thread, comm })?;
                    }
                    if let Some(stack_pointer) = inherited {
                        consumer.accept(Item::Inherited { thread, stack_pointer })?;
                    }
                    consumer.accept(Item::Open { thread, words })?;
                }
            }
        }
        Ok(())
    }
}
