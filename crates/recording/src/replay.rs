//! Turns blocks back into a stream, and mends the stream where blocks are missing.

use std::io;

use callscope_model::{Consumer, Item, Nanos, Thread};
use rustc_hash::FxHashSet;

use crate::Damage;
use crate::block::{Header, Kind};
use crate::decoded::Decoded;
use crate::definitions::Definition;
use crate::events::Step;

/// After a gap, the threads and processes whose state the consumer has been told again.
#[derive(Default)]
struct Restated {
    threads: FxHashSet<Thread>,
    processes: FxHashSet<u32>,
}

/// A place between two events blocks.
#[derive(Clone, Copy, Default)]
struct Position {
    blocks_before: u64,
    records_before: u64,
}

impl Position {
    fn before(header: &Header) -> Position {
        Position { blocks_before: header.number.into(), records_before: header.records_before }
    }

    fn after(header: &Header) -> Position {
        Position {
            blocks_before: u64::from(header.number) + 1,
            records_before: header.records_before.saturating_add(header.records.into()),
        }
    }
}

pub struct Replay<'a> {
    definitions: &'a [Vec<Definition>],
    definitions_given: usize,
    /// Just after the last block that was given, or counted as missing.
    position: Position,
    /// The block before `position` was given, so one that continues it makes sense.
    has_previous: bool,
    time: Nanos,
    /// `None` while the consumer has seen everything.
    restated: Option<Restated>,
    damage: Damage,
}

impl<'a> Replay<'a> {
    /// `start` is the first block, if those before it are left out on purpose.
    pub fn new(definitions: &'a [Vec<Definition>], start: Option<Header>) -> Replay<'a> {
        Replay {
            definitions,
            definitions_given: 0,
            position: start.as_ref().map(Position::before).unwrap_or_default(),
            has_previous: false,
            time: Nanos(0),
            restated: start.map(|_| Restated::default()),
            damage: Damage::default(),
        }
    }

    /// `events` is `None` if the block is damaged.
    pub fn block(
        &mut self,
        header: &Header,
        events: Option<&mut Decoded>,
        out: &mut dyn Consumer,
    ) -> io::Result<()> {
        let needed = header.definitions as usize;
        self.damage.definitions_lost |= needed > self.definitions.len();
        self.define(needed, out)?;
        self.skip_to(Position::before(header), out)?;
        self.time = self.time.max(Nanos(header.first_ns));
        let is_cut_off = header.kind() == Some(Kind::Continuation) && !self.has_previous;
        match events {
            Some(events) if !self.damage.definitions_lost && !is_cut_off => {
                self.damage.unknown += events.unknown;
                for (step, words) in events.take() {
                    self.step(step, words, out)?;
                }
                self.position = Position::after(header);
                self.has_previous = true;
            }
            _ => self.skip_to(Position::after(header), out)?,
        }
        self.time = self.time.max(Nanos(header.last_ns));
        Ok(())
    }

    /// `totals` is the index's header, if the replay has come to it.
    pub fn finish(mut self, totals: Option<&Header>, out: &mut dyn Consumer) -> io::Result<Damage> {
        self.define(self.definitions.len(), out)?;
        if let Some(totals) = totals {
            self.damage.definitions_lost |= totals.definitions as usize > self.definitions.len();
            self.skip_to(Position::before(totals), out)?;
            let last = self.definitions.last().and_then(|block| block.last());
            if let Some(finish @ Definition::Finish(_)) = last {
                out.accept(finish.item())?;
            }
        }
        Ok(self.damage)
    }

    /// Gives the first `count` blocks of definitions, and always the one with the start.
    fn define(&mut self, count: usize, out: &mut dyn Consumer) -> io::Result<()> {
        let count = count.max(self.definitions_given).max(1).min(self.definitions.len());
        for definition in self.definitions[self.definitions_given..count].iter().flatten() {
            if !matches!(definition, Definition::Finish(_)) {
                out.accept(definition.item())?;
            }
        }
        self.definitions_given = count;
        Ok(())
    }

    /// Accounts for any blocks that are missing before this place.
    fn skip_to(&mut self, next: Position, out: &mut dyn Consumer) -> io::Result<()> {
        if next.blocks_before <= self.position.blocks_before {
            return Ok(());
        }
        let count = next.records_before.saturating_sub(self.position.records_before);
        self.damage.blocks += next.blocks_before - self.position.blocks_before;
        self.damage.records = self.damage.records.saturating_add(count);
        self.position = next;
        self.has_previous = false;
        self.restated = Some(Restated::default());
        out.accept(Item::Lost { thread: Thread::UNKNOWN, time: self.time, count })
    }

    fn step(&mut self, step: Step, words: &[u64], out: &mut dyn Consumer) -> io::Result<()> {
        match step {
            Step::Records { thread, .. } => out.accept(Item::Records { thread, words })?,
            Step::Mapped { pid, mapping } => out.accept(mapping.item(pid))?,
            Step::Named { thread, comm } => out.accept(Item::Named { thread, comm: &comm })?,
            Step::Repeat { thread, site, stack_pointer } => {
                out.accept(Item::Repeat { thread, site, stack_pointer })?;
            }
            Step::Lost { thread, time, count } => out.accept(Item::Lost { thread, time, count })?,
            Step::Ended { thread, time, cause } => {
                out.accept(Item::Ended { thread, time, cause })?
            }
            Step::Milestone { thread, time, milestone } => {
                out.accept(Item::Milestone { thread, time, milestone })?;
            }
            Step::Inherited { thread, stack_pointer } => {
                out.accept(Item::Inherited { thread, stack_pointer })?;
            }
            Step::ProcessState { pid, mappings } => {
                if self.restated.as_mut().is_some_and(|known| known.processes.insert(pid)) {
                    for mapping in mappings {
                        out.accept(mapping.item(pid))?;
                    }
                }
            }
            Step::ThreadState { thread, comm, inherited, .. } => {
                if self.restated.as_mut().is_some_and(|known| known.threads.insert(thread)) {
                    if let Some(comm) = &comm {
                        out.accept(Item::Named { thread, comm })?;
                    }
                    if let Some(stack_pointer) = inherited {
                        out.accept(Item::Inherited { thread, stack_pointer })?;
                    }
                    out.accept(Item::Open { thread, words })?;
                }
            }
        }
        Ok(())
    }
}
