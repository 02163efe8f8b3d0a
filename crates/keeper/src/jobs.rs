//! Work that needs every thread of an address space stopped.

use std::io;
use std::time::{Duration, Instant};

use callscope_sys::procfs::{self, Status};
use callscope_sys::ptrace::Tracee;

use crate::patching::Attempt;
use crate::protocol::{Applied, Edit, Event, SpaceId};
use crate::retry::Undo;
use crate::sleepers::{Waking, interrupt_all};
use crate::state::{Keeper, Space, State};

/// A thread that takes this long to stop may have exited, leaving no word of it.
const SUSPECT_AFTER: Duration = Duration::from_millis(2);
/// If one thread will not stop, the others are let run for a while: it may be waiting for them.
const GIVE_WAY_AFTER: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_millis(1);
/// How long a new program waits for its patches when the target must not wait on the front end.
const EXEC_PATIENCE: Duration = Duration::from_secs(2);

pub enum Work {
    Attach,
    Apply(Edit),
    Detach,
}

pub struct Job {
    pub work: Work,
    /// Since when the threads have been asked to stop, or have been let run before another attempt.
    since: Instant,
    stopping: bool,
    attempts: u32,
    /// For the children that are forked as the threads are being stopped.
    pub undo_cover: Undo,
}

impl Job {
    pub fn is_stopping(&self) -> bool {
        self.stopping
    }
}

impl Keeper {
    pub fn start_job(&mut self, id: SpaceId, work: Work) {
        let Ok(space) = self.space(id) else { return };
        if !matches!(space.job, Some(Job { work: Work::Detach, .. })) {
            let (since, undo_cover) = (Instant::now(), Undo::default());
            space.job = Some(Job { work, since, stopping: true, attempts: 0, undo_cover });
            space.awaiting = None;
            self.ask_to_stop(id);
        }
    }

    pub fn leave_all(&mut self) {
        self.leaving = true;
        // A command that has not called exec has nothing to restore, and the keeper's exit frees it.
        self.tasks.retain(|_, task| task.space.is_some());
        let spaces: Vec<_> = self.spaces.keys().copied().collect();
        spaces.into_iter().for_each(|id| self.start_job(id, Work::Detach));
    }

    /// Does what can be done now. Returns whether anything is waiting for time to pass.
    pub fn advance_jobs(&mut self) -> bool {
        let is_busy = |keeper: &Keeper, id: &SpaceId| {
            let times_out = |space: &Space| space.awaiting.is_some() && keeper.config.drops;
            keeper.spaces.get(id).is_some_and(|space| space.job.is_some() || times_out(space))
        };
        let busy: Vec<_> = self.spaces.keys().copied().filter(|id| is_busy(self, id)).collect();
        // An error means that the space has gone, which is reported when its tasks' exits are seen.
        busy.iter().for_each(|id| drop(self.advance(*id)));
        busy.iter().any(|id| is_busy(self, id))
    }

    fn advance(&mut self, id: SpaceId) -> io::Result<()> {
        let space = self.space(id)?;
        let Some(job) = &mut space.job else {
            if space.awaiting.take_if(|since| since.elapsed() > EXEC_PATIENCE).is_some() {
                self.let_all_go(id);
            }
            return Ok(());
        };
        let waited = job.since.elapsed();
        if !job.stopping {
            if waited >= RETRY_AFTER {
                (job.stopping, job.since) = (true, Instant::now());
                self.ask_to_stop(id);
            }
            return Ok(());
        }
        let mut running = false;
        for tid in self.members(id) {
            let task = self.task(tid)?;
            if task.state == State::Running
                && waited > SUSPECT_AFTER
                && Status::of(tid).is_ok_and(|s| s.is_zombie())
            {
                task.state = State::Zombie;
            }
            running |= task.state == State::Running;
        }
        let Some(mut job) = self.space(id)?.job.take_if(|_| !running || waited > GIVE_WAY_AFTER)
        else {
            return Ok(());
        };
        let stopped_at = job.since;
        let attempt = if running { Attempt::Later } else { self.attempt(id, &job) };
        if let Attempt::Later = attempt {
            (job.stopping, job.since, job.attempts) = (false, Instant::now(), job.attempts + 1);
            self.space(id)?.job.get_or_insert(job);
        }
        self.let_all_go(id);
        // The pause goes first, so that it is known by the time that the answer is acted on.
        self.tell(&Event::Paused { ns: stopped_at.elapsed().as_nanos() as u64 });
        if let Attempt::Done(Some(answer)) = attempt {
            self.tell(&answer);
        }
        Ok(())
    }

    /// When the job is over, gives what the front end is to be told.
    fn attempt(&mut self, id: SpaceId, job: &Job) -> Attempt<Option<Event>> {
        let members = self.members(id);
        Attempt::Done(match &job.work {
            Work::Attach | Work::Apply(_) if members.is_empty() => return Attempt::Later,
            Work::Attach => Some(match self.finish_attach(id, &members) {
                Ok(()) => Event::Ready,
                Err(error) => {
                    self.leave_all();
                    Event::Refused(error.to_string())
                }
            }),
            Work::Apply(edit) => match self.apply(id, &members, edit, job.attempts) {
                Ok(Attempt::Later) => return Attempt::Later,
                Ok(Attempt::Done(applied)) => Some(Event::Applied(id, applied)),
                Err(error) => Some(Event::Applied(id, Applied::Failed(error.to_string()))),
            },
            Work::Detach => {
                if let Ok(Attempt::Later) = self.restore(id, &members) {
                    return Attempt::Later;
                }
                self.detach(id);
                None
            }
        })
    }

    fn detach(&mut self, id: SpaceId) {
        let all = self.tasks.iter().filter(|(_, task)| task.space == Some(id));
        let (first, last) = self.by_signals(all.map(|(tid, _)| *tid).collect());
        for tid in first.into_iter().chain(last) {
            let (state, comm) = (self.tasks[&tid].state, procfs::comm(tid));
            // A task that has exited cannot be detached, and need not be.
            let _ = Tracee(tid).detach(if let State::Parked(signal) = state { signal } else { 0 });
            self.forget(tid, comm);
        }
    }

    fn ask_to_stop(&mut self, id: SpaceId) {
        let mut running = self.members(id);
        running.retain(|tid| self.tasks[tid].state == State::Running);
        let (wanted, others): (Vec<u32>, Vec<u32>) =
            running.into_iter().partition(|tid| self.wants_stopped(*tid));
        let (last, first) = self.by_signals(wanted);
        if let Some(Space { memory, arenas, pinned, job: Some(job), .. }) = self.spaces.get_mut(&id)
        {
            job.undo_cover =
                interrupt_all(&[first, last].concat(), others.is_empty(), memory, arenas);
            *pinned |= job.undo_cover.needs_arenas;
        }
    }

    fn let_all_go(&mut self, id: SpaceId) {
        let (aimed_at, others) = self.by_signals(self.members(id));
        let is_held = |tid: &u32| self.tasks[tid].state == State::Held { listen: false };
        let watched = aimed_at.iter().copied().filter(|tid| !others.is_empty() && is_held(tid));
        let waking = Waking::note(watched);
        aimed_at.into_iter().for_each(|tid| drop(self.let_go(tid)));
        waking.wait();
        others.into_iter().for_each(|tid| drop(self.let_go(tid)));
    }

    /// The threads that signals are aimed at, which are parents and the main one, and the others.
    /// From being asked to stop until it runs again, a thread passes even an ignored signal on to
    /// another, whose `EINTR` may go unseen. So the former stop last, and run first.
    fn by_signals(&self, tids: Vec<u32>) -> (Vec<u32>, Vec<u32>) {
        tids.into_iter().partition(|tid| self.tasks[tid].pid == *tid || procfs::has_children(*tid))
    }
}
