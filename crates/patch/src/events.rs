//! What the keeper reports: pools, address spaces and threads that come and go.

use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use callscope_keeper::Pool;
use callscope_keeper::layout::{block, header};
use callscope_keeper::protocol::{Event, Origin, PoolId};
use callscope_model::{Consumer, Item, Nanos, Thread};
use callscope_sys::clock;

use crate::engine::{Engine, Notice, SharedPool};
use crate::patching::Space;
use crate::threads::Traced;

impl Engine {
    pub(crate) fn take_events(&mut self, out: &mut dyn Consumer) -> io::Result<()> {
        while !self.keeper_gone {
            match self.keeper.receive() {
                Ok(Some(event)) => self.on_event(event, out)?,
                Ok(None) => break,
                Err(_) => self.on_keeper_gone(),
            }
        }
        Ok(())
    }

    fn on_event(&mut self, event: Event, out: &mut dyn Consumer) -> io::Result<()> {
        match event {
            Event::Ready => self.answer = Some(Ok(())),
            Event::Refused(why) => self.answer = Some(Err(why)),
            Event::Pool { id, slots } => {
                let pool = Pool::map(self.keeper.take_pool_file()?, self.config.ring_bytes, slots)?;
                self.pools.insert(id, SharedPool { pool: Rc::new(pool), stray_losses: 0 });
            }
            Event::PoolGone(id) => {
                self.report_losses_of(id, out)?;
                self.pools.remove(&id);
            }
            Event::Space { id, origin, header } => {
                let parent =
                    if let Origin::Fork(parent) = origin { self.spaces.get(&parent) } else { None };
                let space = parent.map_or_else(|| Space::new(origin, header), Space::fork);
                self.spaces.insert(id, space);
            }
            Event::SpaceGone(id) => {
                self.spaces.get_mut(&id).into_iter().for_each(|space| space.is_gone = true)
            }
            Event::Started { pid, tid, space, slot, comm, trigger } => {
                let pool = self.pools.get(&slot.pool).map(|shared| shared.pool.clone());
                let traced = pool
                    .map(|pool| Traced::new(Thread { pid, tid }, space, pool, slot, comm, trigger));
                self.threads.extend(traced);
            }
            Event::Ended { tid, time_ns, comm } => {
                if let Some(traced) =
                    self.threads.iter_mut().rfind(|traced| traced.ring.thread.tid == tid)
                {
                    traced.end(time_ns, comm);
                }
            }
            Event::Applied(space, applied) => self.on_applied(space, applied, out)?,
            Event::Paused { ns } => self.paused += Duration::from_nanos(ns),
            Event::Untraced { program, why } => {
                self.notices.push(Notice::Untraced { program, why })
            }
        }
        Ok(())
    }

    /// The keeper exits once it has reported every thread's end, so any still open mean its death.
    fn on_keeper_gone(&mut self) {
        self.keeper_gone = true;
        let mut open =
            self.threads.iter_mut().filter(|traced| traced.ended_ns.is_none()).peekable();
        self.notices.extend((open.peek().is_some() && !self.leaving).then_some(Notice::KeeperDied));
        open.for_each(|traced| traced.end(clock::now_ns(), None));
        self.spaces.values_mut().for_each(|space| space.is_gone = true);
    }

    pub(crate) fn report_stray_losses(&mut self, out: &mut dyn Consumer) -> io::Result<()> {
        let pools: Vec<_> = self.pools.keys().copied().collect();
        pools.into_iter().try_for_each(|id| self.report_losses_of(id, out))
    }

    /// Reports the records of threads that had no ring, or whose GS no longer led to one.
    fn report_losses_of(&mut self, id: PoolId, out: &mut dyn Consumer) -> io::Result<()> {
        let Some(shared) = self.pools.get_mut(&id) else { return Ok(()) };
        let foreign = shared.pool.header(header::FOREIGN).load(Relaxed);
        let total = foreign.wrapping_add(shared.pool.block(0).get(block::LOST));
        let count = u64::from(
            total.wrapping_sub(std::mem::replace(&mut shared.stray_losses, total)) as u32,
        );
        if foreign > 0 && !self.leaving {
            self.notices.push(Notice::TookGs);
            self.detach();
        }
        let thread = Thread::UNKNOWN;
        if count == 0 {
            Ok(())
        } else {
            out.accept(Item::Lost { thread, time: Nanos(clock::now_ns()), count })
        }
    }
}
