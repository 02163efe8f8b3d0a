//! Getting a stopped thread out of a stub or thunk, by running the rest of it in the keeper.
//!
//! Hardware single-stepping would cost a stop for each instruction, and would leave the trap flag
//! set, to kill the target, if the keeper died meanwhile.

mod memory;

use std::sync::atomic::Ordering::Relaxed;

use callscope_contract::ring::REPEAT_SITE;
use callscope_contract::{Block, Displaced, Owner, Step};
use callscope_model::SiteId;
use callscope_model::record::{self, HEADER_WORDS};
use callscope_sys::clock;
use callscope_sys::ptrace::{Registers, Tracee};

use crate::arch::{MAX_INSTRUCTION, Stepped, Stepper};
use crate::error::Result;
use crate::protocol::Slot;
use crate::space::Space;
use crate::tools::Tools;
use memory::ThreadMemory;

/// Enough for the longest copy that a stub makes.
const MAX_STEPS: usize = 1 << 20;
/// A stub's wait is skipped this often, in case what it waits for has already come.
const WAITS_SKIPPED: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The thread has reached the goal.
    Out,
    /// It waits for the front end.
    Blocked,
    /// It is at an instruction that the keeper cannot run.
    Stuck,
}

/// How far a thread is to be taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// To the program's own code.
    Program,
    /// The same, but dropping a record if the thread would have to wait.
    ProgramAtOnce,
    /// Past its current instruction, to the next that is the program's. One in a thunk will do.
    NextInstruction,
}

/// Runs a thread towards a goal, and leaves it stopped.
pub fn step_out(
    space: &Space,
    tools: &mut Tools,
    tid: u32,
    registers: Registers,
    goal: Goal,
) -> Result<Outcome> {
    let pools = space.added.pools.iter();
    let pools = pools.filter_map(|pool| Some((pool.range.start, tools.pools.used_words(pool.id)?)));
    let block = slot_of(space, tid).and_then(|slot| tools.pools.block(slot));
    let drops = block.map(|block| block.drops.load(Relaxed));
    let mut walk = Walk {
        space,
        stepper: &mut tools.stepper,
        thread: Stepped::new(Tracee(tid), registers)?,
        memory: ThreadMemory::new(tid, &space.memory, pools.collect()),
        block,
        goal,
    };
    let end = walk.run();
    if let Some((block, drops)) = block.zip(drops) {
        block.drops.store(drops, Relaxed);
    }
    match end {
        // The real thread is still where the stack gave out.
        End::Stop(Outcome::Stuck) if walk.memory.uses_spare_stack() => Ok(Outcome::Stuck),
        End::Stop(outcome) => {
            walk.thread.commit()?;
            Ok(outcome)
        }
        End::SendBack(at) => {
            let registers = walk.thread.commit()?;
            send_back(space, tools, tid, registers, at)?;
            Ok(Outcome::Out)
        }
    }
}

/// One thread on its way out.
struct Walk<'s, 't> {
    space: &'s Space,
    stepper: &'t mut Stepper,
    thread: Stepped,
    memory: ThreadMemory<'t>,
    block: Option<&'t Block>,
    goal: Goal,
}

enum End<'s> {
    Stop(Outcome),
    /// The thread is at a window's first instruction, which it must run itself.
    SendBack(&'s Displaced),
}

impl<'s> Walk<'s, '_> {
    fn run(&mut self) -> End<'s> {
        let mut waits = 0;
        for steps in 0..MAX_STEPS {
            let pc = self.thread.pc();
            let Some(arena) = self.space.arena_holding(pc) else { return End::Stop(Outcome::Out) };
            let is_in_stub = arena.is_instrumentation(pc);
            self.memory.set_in_stub(is_in_stub);
            // At the start of a window, the original is as good a place as the copy.
            let mut window = None;
            if self.goal != Goal::NextInstruction {
                window = arena.displaced(pc).filter(|at| at.first);
            } else if steps > 0 && !is_in_stub {
                return End::Stop(Outcome::Out);
            }
            if let Some(at) = window.filter(|at| at.reenters && at.probes == pc) {
                self.thread.set_pc(at.original);
                return End::Stop(Outcome::Out);
            }

            let may_wait = self.goal != Goal::ProgramAtOnce && !self.memory.uses_spare_stack();
            if !may_wait && let Some(block) = self.block {
                block.drops.store(1, Relaxed);
            }
            let owner = if is_in_stub {
                Owner::Stub { on_fault: arena.fixup(pc) }
            } else {
                Owner::Program { is_optional: window.is_some() }
            };
            let mut fetched = [0; MAX_INSTRUCTION];
            let code = arena.code_at(pc).unwrap_or_else(|| {
                let length = self.space.memory.read_some(pc, &mut fetched);
                &fetched[..length]
            });
            match self.thread.step(self.stepper, &mut self.memory, code, owner) {
                Step::Done => {}
                Step::Waited if waits < WAITS_SKIPPED || !may_wait => waits += 1,
                Step::Waited => return End::Stop(Outcome::Blocked),
                Step::Refused => return window.map_or(End::Stop(Outcome::Stuck), End::SendBack),
            }
        }
        End::Stop(Outcome::Stuck)
    }
}

/// Moves a thread from the copy of a window's first instruction to the original. It will pass that
/// instruction's sites again, so its ring is told to expect duplicates.
pub fn send_back(
    space: &Space,
    tools: &Tools,
    tid: u32,
    mut registers: Registers,
    at: &Displaced,
) -> Result {
    let ring = slot_of(space, tid).and_then(|slot| tools.pools.get(slot.pool)?.ring(slot.index));
    if let Some(ring) = ring
        && let Some(arena) = space.arena_holding(at.instruction)
        && at.reenters
        && !at.points.is_empty()
        && ring.block.open.load(Relaxed) != 0
    {
        let sites = &arena.plan.sites[at.points.clone()];
        if tools.config.counts {
            uncount(space, tools, tid, sites);
        }
        let header = record::header(SiteId(REPEAT_SITE), HEADER_WORDS + sites.len(), 0);
        let mut marker = vec![header, clock::ticks().0, registers.sp().0];
        marker.extend(sites.iter().map(|site| u64::from(*site)));
        if !ring.append(&marker) {
            ring.block.lost.fetch_add(1, Relaxed);
        }
    }
    registers.set_pc(at.original);
    Ok(Tracee(tid).set_registers(&registers)?)
}

/// Takes back what a stopped thread has just counted at these sites.
fn uncount(space: &Space, tools: &Tools, tid: u32, sites: &[u32]) {
    let Some(slot) = slot_of(space, tid) else { return };
    let Some(pool) = tools.pools.get(slot.pool) else { return };
    for counter in sites.iter().filter_map(|site| pool.counters(slot.index).get(*site as usize)) {
        counter.fetch_sub(1, Relaxed);
    }
}

/// Ends the wait of a thread that has made a demand, if it has.
pub fn answer(space: &Space, tools: &Tools, tid: u32) {
    if let Some(slot) = slot_of(space, tid)
        && let Some(pool) = tools.pools.get(slot.pool)
    {
        pool.answer(slot.index, pool.block(slot.index).requested.load(Relaxed));
    }
}

fn slot_of(space: &Space, tid: u32) -> Option<Slot> {
    Some(space.tasks.get(&tid)?.own?.slot)
}
