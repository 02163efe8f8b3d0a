//! One traced thread: its ring, its name and its demands.

use std::io;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use callscope_contract::{Block, Demand, Ring};
use callscope_keeper::Pool;
use callscope_keeper::protocol::{Parting, Slot, SpaceId, Started};
use callscope_model::{
    Address, Cause, Consumer, Exit, Item, Milestone, Nanos, Signal, Thread, Ticks,
};
use callscope_sys::procfs;

use crate::flight::{Holding, LEAST_KEPT, Treatment};
use crate::ring::{Pass, RingReader, Unwind};

/// How often a busy thread's name is read again.
const RENAME_PERIOD: Nanos = Nanos(20_000_000);

pub struct Traced {
    pub space: SpaceId,
    reader: RingReader,
    pool: Rc<Pool>,
    slot: Slot,
    comm: String,
    comm_read_at: Nanos,
    /// The stream has had the name.
    is_named: bool,
    /// The stream has been told where its process's objects are.
    pub is_introduced: bool,
    /// The trigger frame that it is inside, until the stream has been told.
    trigger: Option<Address>,
    /// The number of the last demand that was noticed.
    noticed: u64,
    /// The number of the last demand that the next edit of its space will meet.
    pub awaited: u64,
    pub end: Option<End>,
    /// A flight recorder has passed over some of its records, so it has used all of its ring.
    was_skimmed: bool,
}

#[derive(Clone)]
pub struct End {
    pub time: Nanos,
    /// It runs on untraced, and must still find its block.
    pub keeps_slot: bool,
    pub cause: Cause,
    /// What has become of its process, if it is the first thread of that.
    pub milestone: Option<Milestone>,
}

impl End {
    /// `is_command`: the thread is the first of the launched command.
    pub fn new(time: Nanos, parting: Parting, is_command: bool) -> End {
        let keeps_slot = parting == Parting::KeepsSlot;
        let exited = |exit| Some(Milestone::Exit { exit, is_command });
        let (cause, milestone) = match parting {
            Parting::Exited(code) => (Cause::Exit, exited(Exit::Code(code))),
            Parting::Killed(signal) => (Cause::Signal, exited(Exit::Killed(Signal(signal)))),
            Parting::Execed(argv) => (Cause::Exec, Some(Milestone::Exec { argv })),
            Parting::Left | Parting::KeepsSlot => (Cause::Detach, None),
        };
        End { time, keeps_slot, cause, milestone }
    }
}

impl Traced {
    pub fn new(started: Started, pool: Rc<Pool>) -> Traced {
        let Started { pid, tid, space, slot, comm, trigger } = started;
        Traced {
            space,
            reader: RingReader::new(Thread { pid, tid }),
            pool,
            slot,
            comm,
            comm_read_at: Nanos(0),
            is_named: false,
            is_introduced: false,
            trigger,
            noticed: 0,
            awaited: 0,
            end: None,
            was_skimmed: false,
        }
    }

    pub fn id(&self) -> Thread {
        self.reader.thread
    }

    pub fn unread(&self) -> u64 {
        self.reader.unread()
    }

    pub fn block(&self) -> &Block {
        self.pool.block(self.slot.index)
    }

    pub fn counters(&self) -> &[AtomicU64] {
        self.pool.counters(self.slot.index)
    }

    /// For a thread that writes no records, whose name is otherwise not read again.
    pub fn current_comm(&mut self) -> String {
        let thread = self.id();
        // An exec renames the main thread before the keeper can report it.
        if self.end.is_none()
            && let Some(comm) = procfs::comm(thread.tid).filter(|comm| *comm != self.comm)
            && !self.pool.is_absent_from(thread.pid)
        {
            self.rename(comm);
        }
        self.comm.clone()
    }

    pub fn rename(&mut self, comm: String) {
        if comm != self.comm {
            self.comm = comm;
            self.is_named = false;
        }
    }

    /// Notes how far the ring has been written, and returns a demand that is new.
    pub fn mark(&mut self) -> Option<Demand> {
        if let Some(ring) = self.pool.ring(self.slot.index) {
            self.reader.mark(ring);
        }
        let block = self.pool.block(self.slot.index);
        let requested = block.requested.load(Acquire);
        if requested == self.noticed {
            return None;
        }
        self.noticed = requested;
        // If the block is damaged, an edit ends the wait and does no harm.
        let demand = Demand::from_word(block.demand.load(Relaxed)).unwrap_or(Demand::Patches);
        if matches!(demand, Demand::Patches | Demand::Memory) {
            self.awaited = requested;
        }
        Some(demand)
    }

    pub fn answer(&self, request: u64) {
        self.pool.answer(self.slot.index, request);
    }

    /// Tells the stream whatever it must know before this thread's next records. Returns false if
    /// the thread has just gone, and its last name is on its way from the keeper.
    pub fn announce(&mut self, pass: &mut Pass<'_>) -> io::Result<bool> {
        let thread = self.id();
        if self.has_records(pass)
            && self.end.is_none()
            && pass.now > self.comm_read_at + RENAME_PERIOD
        {
            self.comm_read_at = pass.now;
            let Some(comm) = procfs::comm(thread.tid) else { return Ok(false) };
            // An exec renames the main thread before the keeper can report it. The records that
            // are left in this ring were written under the old name.
            let is_of_new_program = comm != self.comm
                && thread.tid == thread.pid
                && self.pool.is_absent_from(thread.pid);
            if !is_of_new_program {
                self.rename(comm);
            }
        }
        if !self.is_named {
            self.is_named = true;
            self.pool.block(self.slot.index).set_comm(&self.comm);
            pass.out.accept(Item::Named { thread, comm: &self.comm })?;
        }
        if let Some(trigger) = self.trigger.take() {
            pass.out.accept(Item::Inherited { thread, stack_pointer: trigger.0 })?;
        }
        Ok(true)
    }

    pub fn has_records(&self, pass: &Pass<'_>) -> bool {
        self.unread() > 0 || pass.inbox.next_position(self.id()).is_some()
    }

    pub fn next_ticks(&self) -> Option<Ticks> {
        self.reader.next_ticks(self.ring()?)
    }

    /// See [`RingReader::drain`].
    pub fn drain(
        &mut self,
        pass: &mut Pass<'_>,
        until: Option<Ticks>,
        unwind: Unwind<'_>,
    ) -> io::Result<()> {
        match self.pool.ring(self.slot.index) {
            Some(ring) => self.reader.drain(ring, pass, until, unwind),
            None => Ok(()),
        }
    }

    /// Whether its ring takes much memory in a flight recorder.
    pub fn is_busy(&self) -> bool {
        self.was_skimmed || self.unread() > LEAST_KEPT
    }

    /// In place of [`Traced::drain`], for a flight recorder.
    pub fn hold(
        &mut self,
        holding: Holding,
        pass: &mut Pass<'_>,
        unwind: Unwind<'_>,
    ) -> io::Result<()> {
        let slot = self.slot.index;
        let (Some(ring), Some(oldest)) = (self.pool.ring(slot), self.next_ticks()) else {
            return Ok(());
        };
        let treatment =
            holding.treatment(self.unread(), pass.now.since(pass.clock.to_nanos(oldest)));
        if treatment == Treatment::Leave {
            return Ok(());
        }
        let notes = self.pool.counters(slot);
        let is_skimmed = treatment == Treatment::Skim
            && self.reader.skim(ring, notes, holding.keep, pass, unwind)?;
        self.was_skimmed |= is_skimmed;
        if is_skimmed && !holding.frees_pages {
            self.reader.give_back(ring);
            return Ok(());
        }
        // Pages can be freed only while the writer cannot have them.
        if !is_skimmed {
            self.reader.only_looks = true;
            self.reader.drain(ring, pass, None, unwind)?;
            self.reader.only_looks = false;
        }
        let read = ring.block.consumed.load(Relaxed)..self.reader.position();
        if read.end.wrapping_sub(read.start) >= LEAST_KEPT {
            self.pool.free_ring_pages(slot, read)?;
            self.reader.give_back(ring);
        }
        Ok(())
    }

    /// Ends its open frames in the stream, though it runs on.
    pub fn restart(&mut self, time: Nanos, gated: bool, out: &mut dyn Consumer) -> io::Result<()> {
        self.is_named = false;
        if gated {
            let outermost = self.pool.block(self.slot.index).open_triggers().first();
            self.trigger = outermost.map(|trigger| Address(trigger.load(Relaxed)));
        }
        out.accept(Item::Ended { thread: self.id(), time, cause: Cause::Detach })
    }

    /// Reports its end. Returns its slot, cleared, if another thread can have that.
    pub fn close(&mut self, end: End, pass: &mut Pass<'_>) -> io::Result<Option<Slot>> {
        self.reader.close(self.pool.ring(self.slot.index), end.time, pass)?;
        let thread = self.id();
        pass.out.accept(Item::Ended { thread, time: end.time, cause: end.cause })?;
        if let Some(milestone) = end.milestone
            && thread.tid == thread.pid
        {
            pass.out.accept(Item::Milestone { thread, time: end.time, milestone })?;
        }
        if end.keeps_slot || self.ring().is_none() {
            return Ok(None);
        }
        self.pool.clear(self.slot.index)?;
        Ok(Some(self.slot))
    }

    fn ring(&self) -> Option<Ring<'_>> {
        self.pool.ring(self.slot.index)
    }
}
