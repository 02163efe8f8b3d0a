//! One address space, and the tasks that run in it.

use std::ops::Range;
use std::rc::Rc;

use callscope_model::Address;
use callscope_sys::memory::Memory;
use callscope_sys::ptrace::Tracee;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::arch;
use crate::arena::Arena;
use crate::error::{Error, Result};
use crate::job::{Hold, Job, Phase};
use crate::protocol::{PoolId, SpaceId};
use crate::task::{State, Task};

/// A pool as one space has it.
#[derive(Clone)]
pub struct MappedPool {
    pub id: PoolId,
    pub range: Range<Address>,
    /// How many of its slots have rings.
    pub rings: u64,
}

/// All that callscope has put in a space: the undo log. A fork inherits it.
#[derive(Clone, Default)]
pub struct Additions {
    pub arenas: Vec<Rc<Arena>>,
    pub pools: Vec<MappedPool>,
    /// Something may yet lead into an arena: a signal frame, or a copy that the program has made of
    /// a patch. So the arenas, the pools and each thread's way to its block must stay for good.
    pub pinned: bool,
    /// The patches that are known to have stopped working.
    pub missing: FxHashSet<Address>,
}

pub struct Space {
    pub id: SpaceId,
    pub memory: Memory,
    pub added: Additions,
    pub tasks: FxHashMap<u32, Task>,
    pub job: Option<Job>,
    pub hold: Option<Hold>,
    /// False only if no task is parked.
    pub may_have_parked: bool,
    /// Where injected code goes, once that has been found.
    pub spare_code: Option<Address>,
}

/// The kind of stop that a task is at.
#[derive(Clone, Copy)]
pub enum Stop {
    /// Between two instructions, with nothing owed. `listen`: job control has it stopped.
    Plain { listen: bool },
    /// It has a system call to finish, or this signal to take.
    Owing { signal: i32 },
}

impl Space {
    /// The space that `tid` runs in, with no tasks yet.
    pub fn new(id: SpaceId, tid: u32, added: Additions) -> Space {
        Space {
            id,
            memory: Memory::open(tid),
            added,
            tasks: FxHashMap::default(),
            job: None,
            hold: None,
            may_have_parked: false,
            spare_code: None,
        }
    }

    pub fn task(&mut self, tid: u32) -> Result<&mut Task> {
        self.tasks.get_mut(&tid).ok_or(Error::Bug("a task is missing from its space"))
    }

    /// The tasks that have not exited.
    pub fn members(&self) -> Vec<u32> {
        self.tasks
            .values()
            .filter(|task| task.state != State::Zombie)
            .map(|task| task.tid)
            .collect()
    }

    /// The id of a process that runs here, for messages.
    pub fn pid(&self) -> u32 {
        self.tasks.values().next().map_or(0, |task| task.pid)
    }

    /// With every thread stopped: one that can make system calls, if possible with no signal owed.
    pub fn injector(&self) -> Result<u32> {
        let held = self.tasks.values().find(|task| matches!(task.state, State::Held { .. }));
        let parked = || self.tasks.values().find(|task| matches!(task.state, State::Parked(_)));
        held.or_else(parked).map(|task| task.tid).ok_or(Error::Gone)
    }

    pub fn arena_holding(&self, pc: Address) -> Option<&Rc<Arena>> {
        self.added.arenas.iter().find(|arena| arena.holds(pc))
    }

    /// Whether a task is a vfork child that its parent is waiting for.
    pub fn is_borrowing(&self, tid: u32) -> bool {
        let lender = self.tasks.get(&tid).and_then(|task| task.lender);
        lender.is_some_and(|lender| self.tasks.contains_key(&lender))
    }

    /// A vfork child is never stopped, since its parent cannot be until the child has gone.
    pub fn wants_stopped(&self, tid: u32) -> bool {
        let is_stopping = self.job.as_ref().is_some_and(|job| job.phase == Phase::Stopping);
        (is_stopping || self.hold.is_some()) && !self.is_borrowing(tid)
    }

    /// Lets a stopped task go on, unless it is wanted stopped. Then it is held, or asked to stop
    /// again if it is not at a stop where it can be.
    pub fn proceed(&mut self, tid: u32, stop: Stop) -> Result {
        let is_wanted = self.wants_stopped(tid);
        if matches!(stop, Stop::Plain { .. }) {
            self.take_back_pointer(tid)?;
        }
        let task = self.task(tid)?;
        task.state = State::Running;
        match stop {
            Stop::Plain { listen } if is_wanted => task.state = State::Held { listen },
            Stop::Plain { listen: true } => Tracee(tid).listen()?,
            Stop::Plain { listen: false } => task.resume(0)?,
            Stop::Owing { signal } => {
                if is_wanted || task.has_lent_pointer {
                    Tracee(tid).interrupt()?;
                }
                task.resume(signal)?;
            }
        }
        Ok(())
    }

    /// Points a task at its own block again, if its vfork child had the pointer.
    fn take_back_pointer(&mut self, tid: u32) -> Result {
        let task = self.task(tid)?;
        if std::mem::take(&mut task.has_lent_pointer)
            && let Some(own) = task.own
        {
            arch::set_block_pointer(tid, &self.memory, own.block)?;
        }
        Ok(())
    }

    /// Lets a held task go on as it was, unless it is still wanted stopped.
    pub fn let_go(&mut self, tid: u32) -> Result {
        match self.task(tid)?.state {
            State::Held { listen } => self.proceed(tid, Stop::Plain { listen }),
            _ => Ok(()),
        }
    }
}
