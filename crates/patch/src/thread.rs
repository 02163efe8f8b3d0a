//! One traced thread: its ring, its name and its demands.

use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use callscope_contract::{Demand, Ring};
use callscope_keeper::Pool;
use callscope_keeper::protocol::{Parting, Slot, SpaceId, Started};
use callscope_model::{
    Address, Cause, Consumer, Exit, Item, Milestone, Nanos, Signal, Thread, Ticks,
};
use callscope_sys::procfs;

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
        }
    }

    pub fn id(&self) -> Thread {
        self.reader.thread
    }

    pub fn unread(&self) -> u64 {
        self.reader.unread()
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
