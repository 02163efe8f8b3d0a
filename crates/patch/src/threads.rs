//! The traced threads: announcing them, reading their rings in a fit order, and closing them.

use std::io;
use std::rc::Rc;

use callscope_keeper::layout::block;
use callscope_keeper::protocol::{Request, Slot, SpaceId};
use callscope_keeper::{Block, Pool};
use callscope_model::{Consumer, Inbox, Item, Nanos, Thread};
use callscope_sys::{clock, procfs};
use rustc_hash::FxHashSet;

use crate::engine::Engine;
use crate::ring::{Pass, Ring};

/// How often a busy thread's name is read again.
const RENAME_NS: u64 = 20_000_000;

pub struct Traced {
    pub ring: Ring,
    pub space: SpaceId,
    pool: Rc<Pool>,
    slot: Slot,
    comm: String,
    /// When its name was last read, and whether the stream has had that name.
    comm_ns: u64,
    is_named: bool,
    is_announced: bool,
    /// The trigger frame that it started inside.
    trigger: Option<u64>,
    /// The last of the loader's requests to have been noticed.
    pub request: u64,
    pub ended_ns: Option<u64>,
    is_closed: bool,
}

impl Traced {
    pub fn new(
        thread: Thread,
        space: SpaceId,
        pool: Rc<Pool>,
        slot: Slot,
        comm: String,
        trigger: Option<u64>,
    ) -> Traced {
        let ring = Ring::new(thread);
        Traced {
            ring,
            space,
            pool,
            slot,
            comm,
            comm_ns: 0,
            is_named: false,
            is_announced: false,
            trigger,
            request: 0,
            ended_ns: None,
            is_closed: false,
        }
    }

    pub fn block(&self) -> Block<'_> {
        self.pool.block(self.slot.index)
    }

    pub fn end(&mut self, time_ns: u64, comm: Option<String>) {
        self.ended_ns = Some(time_ns);
        self.rename(comm);
    }

    fn has_ring(&self) -> bool {
        self.slot.index != 0
    }

    fn rename(&mut self, comm: Option<String>) {
        if let Some(comm) = comm.filter(|comm| *comm != self.comm) {
            (self.comm, self.is_named) = (comm, false);
        }
    }

    /// Tells the stream whatever it must know before this thread's next records.
    /// Returns false if the thread has just gone, and its last name is on its way from the keeper.
    fn announce(&mut self, pass: &mut Pass<'_>) -> io::Result<bool> {
        let thread = self.ring.thread;
        let has_news = self.ring.unread() > 0 || pass.inbox.next_position(thread).is_some();
        if has_news && self.ended_ns.is_none() && pass.now_ns > self.comm_ns + RENAME_NS {
            self.comm_ns = pass.now_ns;
            let Some(comm) = procfs::comm(thread.tid) else { return Ok(false) };
            self.rename(Some(comm));
        }
        if !std::mem::replace(&mut self.is_named, true) {
            self.block().set_comm(&self.comm);
            pass.out.accept(Item::Named { thread, comm: &self.comm })?;
        }
        if let Some(stack_pointer) = self.trigger.take() {
            pass.out.accept(Item::Inherited { thread, stack_pointer })?;
        }
        Ok(true)
    }
}

impl Engine {
    /// Ends every open frame, as a detach would. For when probes have been taken out, so that a
    /// call whose exit is no longer seen is not paired with a later call's.
    pub fn end_frames(&mut self, out: &mut dyn Consumer) -> io::Result<()> {
        let time_ns = clock::now_ns();
        for traced in self
            .threads
            .iter_mut()
            .filter(|traced| traced.is_announced && traced.ended_ns.is_none())
        {
            out.accept(Item::Ended { thread: traced.ring.thread, time: Nanos(time_ns) })?;
            traced.is_named = false;
            traced.trigger = traced.block().outermost_trigger().filter(|_| self.config.gated);
        }
        Ok(())
    }

    pub(crate) fn mark_rings(&mut self) {
        self.marked_at = clock::ticks();
        for traced in &mut self.threads {
            let own = traced.pool.block(traced.slot.index);
            if traced.has_ring() {
                traced.ring.mark(own);
            }
            let request = own.get(block::REQUEST);
            if std::mem::replace(&mut traced.request, request) != request {
                self.spaces
                    .get_mut(&traced.space)
                    .into_iter()
                    .for_each(|space| space.is_stale = true);
            }
        }
    }

    pub(crate) fn drain_rings(
        &mut self,
        inbox: &mut Inbox,
        out: &mut dyn Consumer,
    ) -> io::Result<u64> {
        self.clock.adjust();
        let fullest = self.threads.iter().map(|traced| traced.ring.unread()).max().unwrap_or(0);
        let (clock, now_ns) = (self.clock, self.clock.to_ns(clock::ticks()));
        // After an exec one id has two rings, and the second waits until the first is closed.
        let is_ending: FxHashSet<_> =
            self.threads.iter().filter(|t| t.ended_ns.is_some()).map(|t| t.ring.thread).collect();
        let mut seen = FxHashSet::default();
        let is_due = |traced: &&mut Traced| {
            !is_ending.contains(&traced.ring.thread) || seen.insert(traced.ring.thread)
        };
        let mut due: Vec<&mut Traced> = self.threads.iter_mut().filter(is_due).collect();

        for traced in due.iter_mut().filter(|traced| !traced.is_announced) {
            traced.is_announced = true;
            if let Some(space) = self.spaces.get_mut(&traced.space) {
                self.definitions.add_process(space, traced.ring.thread.pid, out)?;
            }
        }
        let mut pass = Pass {
            sites: &self.definitions.facts,
            clock,
            now_ns,
            buffer: &mut self.buffer,
            inbox,
            out,
        };
        let drain = |traced: &mut Traced, pass: &mut Pass<'_>, until| {
            let unwind =
                |record: &[u64]| self.definitions.unwind(record, self.spaces.get(&traced.space));
            traced.ring.drain(traced.pool.block(traced.slot.index), pass, until, &unwind)
        };
        let mut in_time_order = Vec::new();
        for traced in &mut due {
            if !traced.announce(&mut pass)? {
                continue;
            }
            if self.spaces.get(&traced.space).is_some_and(|space| space.moves_stacks)
                && traced.ring.unread() > 0
            {
                in_time_order.push(&mut **traced);
            } else {
                drain(traced, &mut pass, None)?;
            }
        }
        // Whatever happened before a record that is older than the marks was committed before them.
        let now = clock::ticks();
        let next = |traced: &Traced| {
            traced.ring.next_ticks(traced.block()).map(|ticks| if ticks > now { 0 } else { ticks })
        };
        loop {
            in_time_order.retain(|traced| {
                next(traced)
                    .is_some_and(|ticks| ticks <= self.marked_at || traced.ended_ns.is_some())
            });
            in_time_order.sort_by_cached_key(|traced| next(traced));
            let until =
                in_time_order.get(1).and_then(|second| next(second)).unwrap_or(self.marked_at);
            let Some(first) = in_time_order.first_mut() else { break };
            drain(first, &mut pass, Some(until))?;
        }

        for traced in due.into_iter().filter(|traced| traced.ended_ns.is_some()) {
            let time_ns = traced.ended_ns.unwrap_or(now_ns);
            if traced.has_ring() {
                traced.ring.close(traced.pool.block(traced.slot.index), time_ns, &mut pass)?;
                // After the keeper's death the thread may still be running, and must find its block.
                if !self.keeper_gone && !self.leaving {
                    traced.block().clear()?;
                    self.keeper.send(&Request::Release(traced.slot));
                }
            }
            pass.out.accept(Item::Ended { thread: traced.ring.thread, time: Nanos(time_ns) })?;
            traced.is_closed = true;
        }
        self.threads.retain(|traced| !traced.is_closed);
        if !is_ending.is_empty() || self.keeper_gone {
            self.spaces.retain(|id, space| {
                !space.is_gone || self.threads.iter().any(|traced| traced.space == *id)
            });
        }
        Ok(fullest)
    }
}
