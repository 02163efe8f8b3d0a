//! Tasks that begin, exec and end.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use callscope_sys::procfs::{self, Status};
use callscope_sys::ptrace::{Registers, Tracee};
use callscope_sys::wait::{self, Change};
use callscope_sys::{clock, memory::Memory};

use crate::inject::{next_stop, stop_before_user_code};
use crate::jobs::Work;
use crate::protocol::{Event, Origin, SpaceId};
use crate::state::{Keeper, Proceed, Space, State, Task};

/// After this long, a new task's parent is taken to have been killed before it could report it.
const ORPHAN_AFTER: Duration = Duration::from_secs(1);
const KILLED_KEPT: usize = 16;
const CODE_SEGMENT_64: u64 = 0x33;

impl Keeper {
    /// The first stop of a task whose parent has not yet reported it.
    pub fn on_stranger(&mut self, tid: u32) -> io::Result<()> {
        wait::take_stop(tid);
        self.unclaimed.push((tid, Instant::now()));
        Ok(())
    }

    pub fn on_clone(&mut self, parent: u32) -> io::Result<()> {
        let child = Tracee(parent).event_tid()?;
        let registers = Tracee(parent).registers()?;
        let flags =
            self.space_of(parent).map_or(Ok(0), |space| clone_flags(&registers, &space.memory))?;
        let waiting = self.unclaimed.iter().position(|(tid, _)| *tid == child);
        let first_stop = match waiting {
            Some(index) => Ok(self.unclaimed.swap_remove(index)).map(|_| Change::Interrupted),
            None => next_stop(child, &self.signals),
        };
        // A child that has been killed already must not keep its parent stopped.
        let adopted = first_stop
            .and_then(|stop| self.adopt(parent, child, flags, matches!(stop, Change::Stopped(_))));
        if flags & libc::CLONE_THREAD as u64 == 0 {
            self.note_child(parent, child);
        }
        let head_start = self.head_start(child);
        let proceeded = self.proceed(parent, Proceed::Finish { signal: 0 });
        head_start.wait();
        let _ = adopted.and_then(|()| self.let_go(child));
        proceeded
    }

    fn adopt(&mut self, parent: u32, child: u32, flags: u64, listen: bool) -> io::Result<()> {
        let has = |flag: i32| flags & flag as u64 != 0;
        let Task { pid, space, block, .. } = *self.task(parent)?;
        let space = match space {
            Some(id) if !has(libc::CLONE_VM) => {
                let copy = self.space(id)?.fork(child);
                if let Some(job) = &self.space(id)?.job {
                    // If this fails, what stays is harmless.
                    let _ = job.undo_cover.apply(&copy.memory);
                }
                Some(self.add_forked_space(id, copy))
            }
            shared => shared,
        };
        let mut task = Task::new(
            if has(libc::CLONE_THREAD) { pid } else { child },
            space,
            State::Held { listen },
        );
        task.lender = (has(libc::CLONE_VM) && has(libc::CLONE_VFORK)).then_some(parent);
        self.tasks.insert(child, task);
        if let Some((slot, _)) =
            block.filter(|(_, base)| Tracee(child).registers().is_ok_and(|r| r.gs_base == *base))
        {
            self.give_block(child, (!has(libc::CLONE_THREAD)).then_some(slot))?;
        }
        Ok(())
    }

    fn add_forked_space(&mut self, parent: SpaceId, space: Space) -> SpaceId {
        let header = space.pools.first().map(|(_, address)| *address);
        let id = self.add_space(space);
        match header {
            Some(header) => self.tell(&Event::Space { id, origin: Origin::Fork(parent), header }),
            // Forked while its parent was being attached to, it has nothing of ours in it.
            None => self.start_job(id, Work::Detach),
        }
        if self.leaving {
            self.start_job(id, Work::Detach);
        }
        id
    }

    /// Restores and leaves the processes whose parent was killed in the middle of forking them.
    /// Returns whether any task is still waiting to be claimed.
    pub fn adopt_orphans(&mut self) -> bool {
        let orphans: Vec<_> =
            self.unclaimed.extract_if(.., |(_, since)| since.elapsed() > ORPHAN_AFTER).collect();
        for (tid, _) in orphans {
            let gs_base = Tracee(tid).registers().map_or(0, |registers| registers.gs_base);
            let parent = self.killed.iter().rev().find(|(base, _)| *base == gs_base);
            let space = parent.map_or_else(|| Space::new(tid), |(_, space)| space.fork(tid));
            let space = self.add_space(space);
            self.tasks.insert(tid, Task::new(tid, Some(space), State::Held { listen: false }));
            self.start_job(space, Work::Detach);
        }
        !self.unclaimed.is_empty()
    }

    pub fn on_exec(&mut self, pid: u32) -> io::Result<()> {
        // The caller has taken over the main thread's id, and every other thread is gone.
        let former: Vec<u32> =
            self.tasks.iter().filter(|(_, task)| task.pid == pid).map(|(tid, _)| *tid).collect();
        former.into_iter().for_each(|tid| self.forget(tid, None));
        self.tasks.insert(pid, Task::new(pid, None, State::Running));
        let listen = stop_before_user_code(Tracee(pid), &self.signals)?;
        self.task(pid)?.state = State::Held { listen };
        if !self.leaving {
            let program =
                fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default().display().to_string();
            match self.enter_program(pid) {
                Ok(()) => return Ok(()),
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => return Err(error),
                Err(error) => self.tell(&Event::Untraced { program, why: error.to_string() }),
            }
        }
        self.forget(pid, None);
        Tracee(pid).detach(0)
    }

    fn enter_program(&mut self, pid: u32) -> io::Result<()> {
        if Tracee(pid).registers()?.cs != CODE_SEGMENT_64 {
            return Err(io::Error::other("it is not a 64-bit program"));
        }
        if was_denied_privilege(pid) {
            self.exec_again(pid)?;
            return Err(io::Error::other("it is setuid or setgid, and would lose its privilege"));
        }
        let id = self.add_space(Space { awaiting: Some(Instant::now()), ..Space::new(pid) });
        self.task(pid)?.space = Some(id);
        let header = self.add_pool(id, pid)?;
        self.tell(&Event::Space { id, origin: Origin::Exec, header });
        self.give_block(pid, None)
    }

    pub fn on_exit(&mut self, tid: u32, change: Change) -> io::Result<()> {
        let comm = procfs::comm(tid);
        self.reap(tid)?;
        self.unclaimed.retain(|(unclaimed, _)| *unclaimed != tid);
        let base = self.tasks.get(&tid).and_then(|task| task.block).map(|(_, base)| base);
        if let (Change::Killed(_), Some(base), Some(space)) = (change, base, self.space_of(tid)) {
            self.killed.push_back((base, space.fork(tid)));
            self.killed.drain(..self.killed.len().saturating_sub(KILLED_KEPT));
        }
        self.forget(tid, comm);
        Ok(())
    }

    /// Reports a task's end, and its space's if it was the last one there.
    pub fn forget(&mut self, tid: u32, comm: Option<String>) {
        let Some(task) = self.tasks.remove(&tid) else { return };
        if task.block.is_some() {
            self.tell(&Event::Ended { tid, time_ns: clock::now_ns(), comm });
        }
        let empty =
            task.space.filter(|id| self.tasks.values().all(|other| other.space != Some(*id)));
        if let Some((id, space)) = empty.and_then(|id| self.spaces.remove_entry(&id)) {
            if matches!(&space.job, Some(job) if matches!(job.work, Work::Attach)) {
                self.tell(&Event::Refused("it has exited".to_owned()));
            }
            self.tell(&Event::SpaceGone(id));
            self.drop_unused_pools(&space.pools);
        }
    }

    /// Lets a held task go on as it was, unless its space is still to be stopped.
    pub fn let_go(&mut self, tid: u32) -> io::Result<()> {
        match self.task(tid)?.state {
            State::Held { listen } => self.proceed(tid, Proceed::Plain { listen }),
            _ => Ok(()),
        }
    }
}

/// The flags of the call that a task is making to start another.
fn clone_flags(registers: &Registers, memory: &Memory) -> io::Result<u64> {
    match registers.orig_rax as i64 {
        libc::SYS_clone => Ok(registers.rdi),
        libc::SYS_clone3 => memory.word(registers.rdi),
        libc::SYS_vfork => Ok((libc::CLONE_VM | libc::CLONE_VFORK) as u64),
        _ => Ok(0),
    }
}

/// Whether the program that a task has just started would have had other ids had it not been traced.
fn was_denied_privilege(pid: u32) -> bool {
    let path = format!("/proc/{pid}/exe");
    let Ok(file) = fs::metadata(&path) else { return false };
    let set_ids = [(libc::S_ISUID, "Uid", file.uid()), (libc::S_ISGID, "Gid", file.gid())];
    set_ids.into_iter().filter(|(bit, ..)| file.mode() & bit != 0).any(|(_, name, owner)| {
        let effective = |status: Status| status.field(name).split_whitespace().nth(1)?.parse().ok();
        Status::of(pid).ok().and_then(effective).is_some_and(|effective: u32| effective != owner)
    })
}
