//! New threads and processes.
//!
//! A new task stops before it runs, and so does its parent, to report it. Either stop may be seen
//! first.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use callscope_contract::Block;
use callscope_contract::ring::{FORK_SITE, SPAWN_SITE};
use callscope_model::Address;
use callscope_sys::memory::Memory;
use callscope_sys::procfs::Status;
use callscope_sys::ptrace::Tracee;
use callscope_sys::wait::{self, Change};

use crate::error::{Error, Result, unless_gone};
use crate::job::Work;
use crate::protocol::{Event, Origin};
use crate::space::{Additions, Space, Stop};
use crate::spaces::Spaces;
use crate::stops::{Waking, next_stop, stop_before_user_code};
use crate::task::{State, Task};
use crate::tools::Tools;
use crate::{arch, blocks, jobs, markers};

/// After this long, a new task's parent is taken to have been killed before it could report it.
const ORPHAN_AFTER: Duration = Duration::from_secs(1);
const KILLED_KEPT: usize = 16;

#[derive(Default)]
pub struct Births {
    /// New tasks whose first stop came before their parent's report of them.
    unclaimed: Vec<(u32, Instant)>,
    /// The last tasks to be killed, perhaps with a child not yet reported. Each is given by its
    /// block, which such a child still points to.
    killed: VecDeque<(Address, Additions)>,
}

/// What a new task shares with its parent.
#[derive(Clone, Copy)]
struct Kinship {
    is_thread: bool,
    shares_memory: bool,
    /// The parent waits until the child execs or exits.
    suspends_parent: bool,
}

impl Births {
    pub fn are_pending(&self) -> bool {
        !self.unclaimed.is_empty()
    }

    /// The first stop of a task whose parent has not yet reported it.
    pub fn on_stranger(&mut self, tid: u32) {
        wait::take_stop(tid);
        self.unclaimed.push((tid, Instant::now()));
    }

    /// Call before a task that has ended is forgotten.
    pub fn on_exit(&mut self, spaces: &mut Spaces, tid: u32, change: Change) {
        self.unclaimed.retain(|(unclaimed, _)| *unclaimed != tid);
        if matches!(change, Change::Killed(_))
            && let Some(space) = spaces.find(tid)
            && let Some(own) = space.tasks.get(&tid).and_then(|task| task.own)
        {
            self.killed.push_back((own.block, space.added.clone()));
            if self.killed.len() > KILLED_KEPT {
                self.killed.pop_front();
            }
        }
    }

    /// A task reports that it has made another.
    pub fn on_clone(&mut self, spaces: &mut Spaces, tools: &mut Tools, parent: u32) -> Result {
        let child = Tracee(parent).event_tid()?;
        let kinship = Kinship::of(spaces.of(parent)?, parent, child)?;
        let site = if kinship.is_thread { SPAWN_SITE } else { FORK_SITE };
        markers::note(spaces.of(parent)?, tools, parent, site, child.into());
        // A child that has been killed already must not keep its parent stopped.
        let adopted = self.first_stop(tools, child).and_then(|listen| {
            let adopted = adopt(spaces, tools, parent, child, kinship, listen);
            adopted.map_err(|error| error.unless_killed(child))
        });
        let pools = spaces.find(child).map_or(0, |space| space.added.pools.len());

        let space = spaces.of(parent)?;
        let head_start = head_start(space, parent, kinship);
        let proceeded = if pools > space.added.pools.len() && !kinship.suspends_parent {
            grow_for_next_child(space, tools, parent)
        } else {
            space.proceed(parent, Stop::Owing { signal: 0 })
        };
        head_start.wait();
        if let Some(space) = spaces.find(child) {
            unless_gone(space.let_go(child))?;
        }
        unless_gone(adopted).and(proceeded)
    }

    /// Waits until a new task has stopped. Returns whether job control has stopped it.
    fn first_stop(&mut self, tools: &Tools, child: u32) -> Result<bool> {
        if let Some(index) = self.unclaimed.iter().position(|(tid, _)| *tid == child) {
            self.unclaimed.swap_remove(index);
            return Ok(false);
        }
        Ok(matches!(next_stop(child, &tools.signals)?, Change::Stopped(_)))
    }

    /// Restores and leaves the processes whose parent was killed in the middle of forking them.
    pub fn adopt_orphans(&mut self, spaces: &mut Spaces, tools: &mut Tools) -> Result {
        let is_orphan = |(_, since): &mut (u32, Instant)| since.elapsed() > ORPHAN_AFTER;
        for (tid, _) in self.unclaimed.extract_if(.., is_orphan) {
            log::info!("process {tid} has lost its parent before it could be traced");
            let block = arch::block_pointer(tid, &Memory::open(tid)).ok();
            let parent = self.killed.iter().rev().find(|(own, _)| Some(*own) == block);
            let inherited = parent.map(|(_, added)| added.clone()).unwrap_or_default();
            let task = Task::new(tid, tid, State::Held { listen: false });
            let space = spaces.insert_for(task, inherited, tools);
            jobs::start(space, tools, Work::Detach { last: None })?;
        }
        Ok(())
    }
}

impl Kinship {
    fn of(space: &mut Space, parent: u32, child: u32) -> Result<Kinship> {
        let Some(flags) = arch::clone_flags(&Tracee(parent).registers()?, &space.memory) else {
            // The parent's memory cannot be read. Nothing can be changed in the child's either.
            let pid = space.task(parent)?.pid;
            let is_thread = Status::of(child).is_ok_and(|status| status.number("Tgid") == pid);
            return Ok(Kinship { is_thread, shares_memory: is_thread, suspends_parent: true });
        };
        let has = |flag: i32| flags & flag as u64 != 0;
        Ok(Kinship {
            is_thread: has(libc::CLONE_THREAD),
            shares_memory: has(libc::CLONE_VM),
            suspends_parent: has(libc::CLONE_VFORK),
        })
    }
}

/// Makes a stopped child a task, and gives it a block if its parent has one. It stays held.
fn adopt(
    spaces: &mut Spaces,
    tools: &mut Tools,
    parent: u32,
    child: u32,
    kinship: Kinship,
    listen: bool,
) -> Result {
    let are_leaving = spaces.are_leaving;
    let parents_space = spaces.of(parent)?;
    let has_siblings = parents_space.tasks.len() > 1;
    let Task { pid, own, .. } = *parents_space.task(parent)?;
    // The program may have taken the way to the block for itself.
    let pointer = arch::block_pointer(parent, &parents_space.memory)?;
    let own = own.filter(|own| own.block == pointer);
    let mut task = Task::new(pid, child, State::Held { listen });
    if !kinship.is_thread {
        task.pid = child;
        task.parent = has_siblings.then_some(parent);
        task.lender = (kinship.shares_memory && kinship.suspends_parent).then_some(parent);
        log::debug!("process {pid} has started process {child}");
    }

    let space = if kinship.shares_memory {
        spaces.add_beside(parent, task)?
    } else {
        let origin = Origin::Fork(parents_space.id);
        let spare_code = parents_space.spare_code;
        let inherited = inherited_by(child, &parents_space.added, tools);
        let space = spaces.insert_for(task, inherited, tools);
        space.spare_code = spare_code;
        let header = space.added.pools.first().map(|pool| pool.range.start);
        if let Some(header) = header {
            tools.link.tell(&Event::Space { id: space.id, origin, header });
        }
        // With no pool, it was forked while its parent was being attached to.
        if header.is_none() || are_leaving {
            jobs::start(space, tools, Work::Detach { last: None })?;
        }
        space
    };
    space.task(child)?.set_options()?;
    let Some(own) = own else { return Ok(()) };
    if kinship.shares_memory && arch::share_block_pointer(parent, child, &space.memory)? {
        if !kinship.suspends_parent {
            log::info!(
                "threads {parent} and {child} cannot be told apart, so their calls are lost"
            );
            let overflow = blocks::overflow_slot(space, tools)?;
            return Ok(arch::set_block_pointer(child, &space.memory, overflow.block)?);
        }
        space.task(parent)?.has_lent_pointer = true;
    }
    let given = blocks::give(space, tools, child, (!kinship.is_thread).then_some(own.slot));
    if given.is_err()
        && !space.memory.is_open()
        && let Some(block) = tools.pools.block(own.slot)
    {
        log::info!("process {child} cannot be given a block, so its parent's is closed to both");
        block.magic.store(0, Relaxed);
        return Ok(());
    }
    given
}

/// What a forked child has of its parent's additions. Its memory was copied a while before the fork
/// was reported, and a pool may have been mapped for a new thread in between.
fn inherited_by(child: u32, parents: &Additions, tools: &Tools) -> Additions {
    let mut inherited = parents.clone();
    if inherited.pools.len() > 1 {
        let memory = Memory::open(child);
        let first_block = tools.config.geometry().offset_of(0);
        while let [_, .., last] = &inherited.pools[..]
            && memory.is_open()
            && memory.word(last.range.start + first_block).ok() != Some(Block::MAGIC)
        {
            inherited.pools.pop();
        }
    }
    inherited
}

/// A forked child has had to map a pool of its own, which is slow. Its parent is given more slots,
/// for its later children to inherit, and is let go.
fn grow_for_next_child(space: &mut Space, tools: &mut Tools, parent: u32) -> Result {
    let listen = stop_before_user_code(parent, &tools.signals)?;
    space.task(parent)?.state = State::Held { listen };
    blocks::grow(space, tools, parent).map_err(|error: Error| error.unless_killed(parent))?;
    space.let_go(parent)
}

/// What waits for a parent to run, if its child must not get ahead of it.
///
/// musl blocks signals for the moment of a fork. If the child ended within that moment, its
/// `SIGCHLD` would wake another thread, even if it is ignored.
fn head_start(space: &Space, parent: u32, kinship: Kinship) -> Waking {
    let blocks_sigchld = |mask: u64| mask >> (libc::SIGCHLD - 1) & 1 == 1;
    let is_needed = !kinship.shares_memory
        && !kinship.suspends_parent
        && space.tasks.len() > 1
        && Tracee(parent).signal_mask().is_ok_and(blocks_sigchld);
    Waking::note(is_needed.then_some(parent))
}
