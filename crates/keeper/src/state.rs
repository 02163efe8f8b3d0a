//! What the keeper knows: its tasks, and the address spaces that they run in.

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::time::Instant;

use callscope_sys::channel::Channel;
use callscope_sys::memory::Memory;
use callscope_sys::native::Runner;
use callscope_sys::ptrace::Tracee;
use callscope_sys::signals::Signals;
use rustc_hash::FxHashMap;

use crate::arena::Arena;
use crate::jobs::Job;
use crate::protocol::{self, Config, Event, PoolId, Slot, SpaceId};
use crate::slots::Pools;

pub struct Keeper {
    pub channel: Channel,
    /// `SIGCHLD`.
    pub signals: Signals,
    pub config: Config,
    pub tasks: FxHashMap<u32, Task>,
    pub spaces: FxHashMap<SpaceId, Space>,
    pub next_space: SpaceId,
    pub pools: Pools,
    /// New tasks whose first stop came before their parent's report of them.
    pub unclaimed: Vec<(u32, Instant)>,
    /// The GS bases and spaces of tasks that were killed, perhaps with a child not yet reported.
    pub killed: VecDeque<(u64, Space)>,
    /// `None` where memory may not be both writable and executable.
    pub runner: Option<Runner>,
    /// It has been given its target, and exits once no task is left.
    pub has_begun: bool,
    /// Every process is to be restored and left.
    pub leaving: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Or in a job-control stop, in which it cannot be examined either.
    Running,
    /// `listen`: it goes back into a job-control stop when it is let go.
    Held { listen: bool },
    /// It has this signal coming, and cannot yet be got out of a stub.
    Parked(i32),
    /// A main thread that exited before the others. It will never stop.
    Zombie,
}

pub struct Task {
    pub pid: u32,
    /// `None` until the launched command's first exec.
    pub space: Option<SpaceId>,
    /// Its slot, and the GS base that points there.
    pub block: Option<(Slot, u64)>,
    pub state: State,
    /// For a vfork child: the thread that waits for it, and cannot be stopped until it execs.
    pub lender: Option<u32>,
    /// For a process: the thread that made it, if that is one of several.
    pub parent: Option<u32>,
}

impl Task {
    pub fn new(pid: u32, space: Option<SpaceId>, state: State) -> Task {
        Task { pid, space, block: None, state, lender: None, parent: None }
    }
}

pub struct Space {
    pub memory: Memory,
    pub arenas: Vec<Rc<Arena>>,
    /// Each with its address here.
    pub pools: Vec<(PoolId, u64)>,
    pub job: Option<Job>,
    /// Since when its thread has been held after exec, for the first patches.
    pub awaiting: Option<Instant>,
    /// A signal frame, or a cover for a blocked call, may lead back into an arena.
    /// So they and GS must stay for good.
    pub pinned: bool,
}

impl Space {
    pub fn new(tid: u32) -> Space {
        let memory = Memory::open(tid);
        Space {
            memory,
            arenas: Vec::new(),
            pools: Vec::new(),
            job: None,
            awaiting: None,
            pinned: false,
        }
    }

    /// The space of a child forked from this one.
    pub fn fork(&self, child: u32) -> Space {
        Space {
            arenas: self.arenas.clone(),
            pools: self.pools.clone(),
            pinned: self.pinned,
            ..Space::new(child)
        }
    }

    pub fn arena_holding(&self, pc: u64) -> Option<&Arena> {
        self.arenas.iter().map(Rc::as_ref).find(|arena| arena.holds(pc))
    }
}

impl Keeper {
    pub fn tell(&mut self, event: &Event) {
        self.channel.send(&protocol::encode(event), None);
    }

    pub fn task(&mut self, tid: u32) -> io::Result<&mut Task> {
        self.tasks.get_mut(&tid).ok_or_else(gone)
    }

    pub fn space(&mut self, id: SpaceId) -> io::Result<&mut Space> {
        self.spaces.get_mut(&id).ok_or_else(gone)
    }

    pub fn space_of(&self, tid: u32) -> Option<&Space> {
        self.spaces.get(&self.tasks.get(&tid)?.space?)
    }

    pub fn add_space(&mut self, space: Space) -> SpaceId {
        self.next_space += 1;
        self.spaces.insert(self.next_space, space);
        self.next_space
    }

    /// The tasks of a space that have not exited.
    pub fn members(&self, space: SpaceId) -> Vec<u32> {
        let members = self
            .tasks
            .iter()
            .filter(|(_, task)| task.space == Some(space) && task.state != State::Zombie);
        members.map(|(tid, _)| *tid).collect()
    }

    /// Lets a stopped task go on, unless its space is being stopped: then it is held, or asked to
    /// stop again if it is not at a stop where it can be.
    pub fn proceed(&mut self, tid: u32, how: Proceed) -> io::Result<()> {
        let wanted = self.wants_stopped(tid);
        let (task, tracee) = (self.task(tid)?, Tracee(tid));
        task.state = State::Running;
        match how {
            Proceed::Plain { listen } if wanted => task.state = State::Held { listen },
            Proceed::Plain { listen: true } => tracee.listen()?,
            Proceed::Plain { listen: false } => tracee.resume(0)?,
            Proceed::Finish { signal } => {
                if wanted {
                    tracee.interrupt()?;
                }
                tracee.resume(signal)?;
            }
        }
        Ok(())
    }

    pub fn wants_stopped(&self, tid: u32) -> bool {
        let lender = self.tasks.get(&tid).and_then(|task| task.lender);
        let borrowing = lender.is_some_and(|lender| self.tasks.contains_key(&lender));
        let wants = |space: &Space| {
            space.awaiting.is_some() || space.job.as_ref().is_some_and(Job::is_stopping)
        };
        !borrowing && self.space_of(tid).is_some_and(wants)
    }
}

/// The kind of stop that a task is at.
#[derive(Clone, Copy)]
pub enum Proceed {
    /// Between two instructions, with nothing owed.
    Plain { listen: bool },
    /// It has a system call to finish, or this signal to take.
    Finish { signal: i32 },
}

/// The error for a task that has died meanwhile, as the kernel gives it.
pub fn gone() -> io::Error {
    io::Error::from_raw_os_error(libc::ESRCH)
}
