//! What the keeper reports, and what threads demand.

mod crash;

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use callscope_contract::Demand;
use callscope_keeper::Pool;
use callscope_keeper::protocol::{Event, Origin, Parting, PoolId, Request, SpaceId};
use callscope_model::{Consumer, Item, Thread};
use callscope_sys::clock;

use crate::engine::{Engine, Notice, SharedPool};
use crate::misses;
use crate::space::{Reserve, Space, Stage};
use crate::thread::{End, Traced};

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
                let pool = Pool::map(self.keeper.take_pool_file()?, self.config.geometry(), slots)?;
                self.pools.insert(id, SharedPool { pool: Rc::new(pool), stray_losses: 0 });
            }
            Event::PoolGone(id) => {
                self.report_losses_of(id, out)?;
                self.pools.remove(&id);
            }
            Event::Space { id, origin, header } => {
                let space = match origin {
                    Origin::Fork(parent) if let Some(it) = self.spaces.get(&parent) => it.fork(),
                    _ => Space::new(origin, header),
                };
                self.spaces.insert(id, space);
            }
            Event::SpaceGone(id) => {
                if let Some(space) = self.spaces.get_mut(&id) {
                    space.stage = Stage::Gone;
                }
            }
            Event::Started(started) => {
                let shared = self.pools.get(&started.slot.pool);
                let shared =
                    shared.ok_or_else(|| io::Error::other("a thread's pool is unknown"))?;
                self.threads.add(Traced::new(started, shared.pool.clone()));
            }
            Event::Ended { tid, time, comm, parting } => {
                let mut end = End::new(time, parting, self.launched == Some(tid));
                end.keeps_slot |= self.leaving;
                self.threads.end(tid, end, comm);
            }
            Event::Crashing(crashing) => {
                if let Some(space) = self.spaces.get(&crashing.space) {
                    out.accept(Item::Crashed(Arc::new(crash::describe(crashing, space))))?;
                }
            }
            Event::Applied(id, applied) => self.on_applied(id, applied, out)?,
            Event::Missing(id, patches) => {
                if let Some(space) = self.spaces.get(&id) {
                    let refusals = misses::of_patches(&space.placed, &patches);
                    self.definitions.refuse_all(refusals, out)?;
                }
            }
            Event::Paused(time) => self.paused += time,
            Event::Untraced { program, why } => {
                self.notices.push(Notice::Untraced { program, why });
            }
            Event::Failed(_) | Event::Log(_) => self.on_message(event),
        }
        Ok(())
    }

    /// Deals with the events that matter even when the stream has failed.
    pub(crate) fn on_message(&mut self, event: Event) {
        match event {
            Event::Failed(why) => self.failures.push(why),
            Event::Log(line) => log::info!("keeper: {line}"),
            _ => {}
        }
    }

    /// The keeper exits once it has reported every thread's end, so any still open mean its death.
    fn on_keeper_gone(&mut self) {
        self.keeper_gone = true;
        let open: Vec<u32> = self.threads.live().map(|traced| traced.id().tid).collect();
        if !open.is_empty() && self.failures.is_empty() && !self.leaving {
            self.notices.push(Notice::KeeperDied);
        }
        for tid in open {
            self.threads.end(tid, End::new(clock::now(), Parting::KeepsSlot, false), None);
        }
        for space in self.spaces.values_mut() {
            space.stage = Stage::Gone;
        }
    }

    pub(crate) fn on_demand(
        &mut self,
        id: SpaceId,
        tid: u32,
        demand: Demand,
        out: &mut dyn Consumer,
    ) -> io::Result<()> {
        let Some(space) = self.spaces.get_mut(&id) else { return Ok(()) };
        if !space.is_followed() || self.leaving {
            return Ok(());
        }
        match demand {
            Demand::Patches => space.is_stale = true,
            Demand::Memory => {
                space.is_stale = true;
                if space.reserve == Reserve::NotWanted {
                    space.reserve = Reserve::Wanted;
                }
            }
            Demand::LeaveProcess | Demand::LeaveAll => {
                let from_all = demand == Demand::LeaveAll;
                log::info!("thread {tid} is about to use ptrace: stepping aside");
                self.leaving |= from_all;
                self.keeper.send(&Request::StepAside { tid, from_all });
                self.definitions.refuse(misses::stepped_aside(space, from_all), out)?;
            }
        }
        Ok(())
    }

    pub(crate) fn report_stray_losses(&mut self, out: &mut dyn Consumer) -> io::Result<()> {
        let has_new = |(_, shared): &(_, &SharedPool)| shared.total() != shared.stray_losses;
        let pools: Vec<PoolId> = self.pools.iter().filter(has_new).map(|(id, _)| *id).collect();
        for id in pools {
            self.report_losses_of(id, out)?;
        }
        Ok(())
    }

    /// Reports the records of threads that had no ring, or no longer a way to one.
    fn report_losses_of(&mut self, id: PoolId, out: &mut dyn Consumer) -> io::Result<()> {
        let Some(shared) = self.pools.get_mut(&id) else { return Ok(()) };
        let total = shared.total();
        // A larger step has been scribbled on.
        let count = u64::from(total.wrapping_sub(shared.stray_losses) as u32);
        shared.stray_losses = total;
        if shared.pool.header().foreign.load(Relaxed) > 0 && !self.leaving {
            self.notices.push(Notice::TookRegister(callscope_keeper::BLOCK_POINTER));
            self.detach();
        }
        if count == 0 {
            return Ok(());
        }
        out.accept(Item::Lost { thread: Thread::UNKNOWN, time: clock::now(), count })
    }
}
