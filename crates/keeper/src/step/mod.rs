//! Getting a stopped thread out of a stub or thunk, by running the rest of it in the keeper.
//!
//! Hardware single-stepping would cost a stop for each instruction, and would leave the trap flag
//! set, to kill the target, if the keeper died meanwhile.

mod access;
mod execute;

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use callscope_model::Displaced;
use callscope_model::SiteId;
use callscope_model::record::{self, HEADER_WORDS};
use callscope_sys::clock;
use callscope_sys::ptrace::{Registers, Tracee};

use crate::layout::{REPEAT_SITE, block};
use crate::state::{Keeper, gone};
use access::Thread;
use execute::{Executor, Step};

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
    Program,
    /// Past its current instruction, and out of any stub: a thunk will do.
    Thunk,
}

impl Keeper {
    pub fn step_out(&mut self, tid: u32, registers: Registers, goal: Goal) -> io::Result<Outcome> {
        let space =
            self.tasks.get(&tid).and_then(|task| self.spaces.get(&task.space?)).ok_or_else(gone)?;
        let pools = space.pools.iter().filter_map(|(id, address)| {
            Some((*address, self.pools.get(*id)?, self.pools.used_bytes(*id)))
        });
        let mut thread = Thread::new(Tracee(tid), registers, &space.memory, pools.collect());
        let mut executor = Executor::new(self.runner.as_mut());
        let (mut waits, mut steps) = (0, 0);
        let outcome = loop {
            let Some(arena) = space.arena_holding(thread.pc) else { break Outcome::Out };
            if goal == Goal::Thunk && steps > 0 && !arena.plan.stubs.contains(&thread.pc) {
                break Outcome::Out;
            }
            let start = arena.displaced(thread.pc).filter(|at| at.first && goal == Goal::Program);
            if let Some(at) = start.filter(|at| at.reenters && at.probes == thread.pc) {
                thread.pc = at.original;
                break Outcome::Out;
            }
            steps += 1;
            match executor.step(&mut thread, arena, start.is_some()) {
                Step::Done if steps < MAX_STEPS => {}
                Step::Waited if waits < WAITS_SKIPPED => waits += 1,
                Step::Waited => break Outcome::Blocked,
                Step::Done | Step::Refused => match start.cloned() {
                    None => break Outcome::Stuck,
                    Some(at) => {
                        let registers = thread.commit()?;
                        return self.send_back(tid, registers, &at).map(|()| Outcome::Out);
                    }
                },
            }
        };
        thread.commit().map(|_| outcome)
    }

    /// Moves a thread from the copy of a window's first instruction to the original. It will pass
    /// that instruction's sites again, so its ring is told to expect duplicates.
    pub fn send_back(
        &mut self,
        tid: u32,
        mut registers: Registers,
        at: &Displaced,
    ) -> io::Result<()> {
        let own = self.task(tid)?.block.and_then(|(slot, _)| self.pools.block(slot));
        let arena = self.space_of(tid).and_then(|space| space.arena_holding(at.instruction));
        let sites = arena.map_or(&[][..], |arena| &arena.plan.sites[at.points.clone()]);
        if let Some(own) =
            own.filter(|own| at.reenters && !sites.is_empty() && own.get(block::OPEN) != 0)
        {
            let header = record::header(SiteId(REPEAT_SITE), HEADER_WORDS + sites.len(), 0);
            let sites = sites.iter().map(|site| u64::from(*site));
            let words: Vec<u64> =
                [header, clock::ticks(), registers.rsp].into_iter().chain(sites).collect();
            let head = own.get(block::HEAD);
            let end = head.wrapping_add(8 * words.len() as u64);
            if end.wrapping_sub(own.get(block::TAIL)) <= own.ring_bytes() {
                own.ring_at(head).iter().zip(words).for_each(|(to, word)| to.store(word, Relaxed));
                own.set(block::HEAD, end);
            }
        }
        registers.rip = at.original;
        Tracee(tid).set_registers(&registers)
    }
}
