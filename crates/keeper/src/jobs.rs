//! Seeing each job through: stopping its space, doing its work, and answering the front end.

use std::time::Duration;

use callscope_sys::procfs;
use callscope_sys::ptrace::Tracee;
use callscope_sys::wait::Change;

use crate::error::{Error, Result, unless_gone};
use crate::job::{Attempt, Edit, Hold, Job, Phase, Work};
use crate::protocol::{Applied, Event, Parting, SpaceId};
use crate::space::Space;
use crate::spaces::Spaces;
use crate::step::{self, Goal};
use crate::stopping::{self, Order};
use crate::stops::next_stop;
use crate::tools::Tools;
use crate::{arch, attach, audit, blocks, patching};

/// A thread that takes this long to stop may have exited.
const SUSPECT_AFTER: Duration = Duration::from_millis(2);
/// If one thread will not stop, the others are let run for a while: it may be waiting for them.
const GIVE_WAY_AFTER: Duration = Duration::from_millis(500);
const GIVE_WAY_FOR: Duration = Duration::from_millis(1);
/// How long a new program waits for its patches when the target must not wait on the front end.
const EXEC_PATIENCE: Duration = Duration::from_secs(2);
/// A process that is still there after this long has survived its fatal signal.
const CORE_PATIENCE: Duration = Duration::from_secs(2);

/// Begins a job in place of any other, unless the space is being left.
pub fn start(space: &mut Space, tools: &mut Tools, work: Work) -> Result {
    if space.job.as_ref().is_some_and(|job| matches!(job.work, Work::Detach { .. })) {
        return Ok(());
    }
    if matches!(work, Work::Detach { .. }) {
        audit::audit(space, tools);
    }
    space.job = Some(Job::new(work));
    space.hold.take_if(|hold| matches!(hold, Hold::ForPatches(_)));
    stopping::ask_all_to_stop(space)
}

/// Begins to restore and leave every space, but for that of the thread `except`.
pub fn leave_all(spaces: &mut Spaces, tools: &mut Tools, except: Option<u32>) -> Result {
    spaces.are_leaving = true;
    for space in spaces.all() {
        if !except.is_some_and(|tid| space.tasks.contains_key(&tid)) {
            start(space, tools, Work::Detach { last: None })?;
        }
    }
    Ok(())
}

/// Whether a space has to be looked at again soon, even if nothing is heard of it.
pub fn is_waiting(space: &Space, tools: &Tools) -> bool {
    match space.hold {
        Some(Hold::ForPatches(_)) => tools.config.drops,
        Some(Hold::ForCore(_)) => true,
        None => space.job.is_some(),
    }
}

/// Does what can be done now for one space.
pub fn advance(spaces: &mut Spaces, tools: &mut Tools, id: SpaceId) -> Result {
    let Some(space) = spaces.get(id) else { return Ok(()) };
    end_stale_hold(space, tools)?;
    let Some(job) = &mut space.job else { return Ok(()) };
    let waited = job.since.elapsed();
    if job.phase == Phase::GivingWay {
        if waited >= GIVE_WAY_FOR {
            job.enter(Phase::Stopping);
            stopping::ask_all_to_stop(space)?;
        }
        return Ok(());
    }
    if waited > SUSPECT_AFTER {
        stopping::note_silent_exits(space);
    }
    let is_stopped = stopping::are_all_stopped(space);
    if !is_stopped && waited <= GIVE_WAY_AFTER {
        return Ok(());
    }

    let is_attaching = space.job.as_ref().is_some_and(|job| matches!(job.work, Work::Attach));
    if is_stopped && is_attaching && attach::seize_latecomers(space) {
        let asked = stopping::ask_all_to_stop(space);
        spaces.note_tasks_of(id);
        return asked;
    }

    let mut job = space.job.take().ok_or(Error::Bug("a job has vanished"))?;
    let stopped_at = job.since;
    let attempt = if is_stopped { attempt(space, tools, &job) } else { Attempt::Later };
    let answer = match attempt {
        Attempt::Later => {
            job.enter(Phase::GivingWay);
            job.attempts += 1;
            space.job = Some(job);
            None
        }
        Attempt::Done(Finish::Answer(event)) => Some(event),
        Attempt::Done(Finish::Refuse(why)) => {
            space.job = Some(Job::new(Work::Detach { last: None }));
            Some(Event::Refused(why))
        }
        Attempt::Done(Finish::Leave { last }) => {
            detach(spaces, tools, id, last)?;
            None
        }
    };
    if let Some(space) = spaces.get(id) {
        stopping::let_all_go(space)?;
    }
    // The pause goes first, so that it is known by the time that the answer is acted on.
    tools.link.tell(&Event::Paused(stopped_at.elapsed()));
    if let Some(answer) = answer {
        tools.link.tell(&answer);
        // The front end is about to be busy with the program, and the keeper to be idle.
        arch::prepare();
    }
    Ok(())
}

fn end_stale_hold(space: &mut Space, tools: &Tools) -> Result {
    let is_stale = match space.hold {
        Some(Hold::ForPatches(since)) => tools.config.drops && since.elapsed() > EXEC_PATIENCE,
        Some(Hold::ForCore(since)) => since.elapsed() > CORE_PATIENCE,
        None => false,
    };
    if is_stale {
        log::info!("process {} has been held for too long, and goes on", space.pid());
        space.hold = None;
        stopping::let_all_go(space)?;
    }
    Ok(())
}

/// What is left to do once a job's work is done.
enum Finish {
    Answer(Event),
    /// The attach has failed, and what it did must be undone.
    Refuse(String),
    Leave {
        last: Option<u32>,
    },
}

fn attempt(space: &mut Space, tools: &mut Tools, job: &Job) -> Attempt<Finish> {
    match &job.work {
        // The process is exiting, which is what the front end will be told.
        Work::Attach | Work::Apply(_) if space.members().is_empty() => Attempt::Later,
        Work::Attach => Attempt::Done(match attach::finish(space, tools) {
            Ok(()) => Finish::Answer(Event::Ready),
            Err(error) => Finish::Refuse(error.to_string()),
        }),
        Work::Apply(edit) => attempt_edit(space, tools, edit, job.attempts),
        Work::Detach { last } => match attempt_restore(space, tools, job.attempts) {
            Attempt::Done(()) => Attempt::Done(Finish::Leave { last: *last }),
            Attempt::Later => Attempt::Later,
        },
    }
}

fn attempt_edit(space: &mut Space, tools: &mut Tools, edit: &Edit, tries: u32) -> Attempt<Finish> {
    let pid = space.pid();
    let applied = match patching::apply(space, tools, edit, tries) {
        Ok(Attempt::Later) => return Attempt::Later,
        Ok(Attempt::Done(misses)) => {
            let patches: usize = edit.add.iter().map(|arena| arena.plan.patches.len()).sum();
            log::info!(
                "process {pid}: wrote {} patches in {} objects, and took out those of {}",
                patches - misses.len(),
                edit.add.len(),
                edit.remove.len()
            );
            Applied::Done(misses)
        }
        Err(error) => {
            log::info!("cannot patch process {pid}: {error}");
            if matches!(error, Error::Bug(_)) {
                tools.link.fail(format!("cannot patch process {pid}: {error}"));
            }
            Applied::Failed(error.to_string())
        }
    };
    Attempt::Done(Finish::Answer(Event::Applied(space.id, applied)))
}

fn attempt_restore(space: &mut Space, tools: &mut Tools, attempts: u32) -> Attempt<()> {
    /// Far more than it takes to hear of a task's death.
    const MOST_ATTEMPTS: u32 = 5000;
    match patching::restore(space, tools) {
        Ok(attempt) => attempt,
        // Another process may share the space with the one that has been killed.
        Err(Error::Gone) if attempts < MOST_ATTEMPTS => Attempt::Later,
        Err(error) => {
            space.added.pinned = true;
            tools.link.fail(format!(
                "cannot restore the code of process {}: {error}; it runs on, with idle probes",
                space.pid()
            ));
            Attempt::Done(())
        }
    }
}

/// Leaves every task of a space that has been restored.
fn detach(spaces: &mut Spaces, tools: &mut Tools, id: SpaceId, last: Option<u32>) -> Result {
    let space = spaces.get(id).ok_or(Error::Bug("a space has vanished"))?;
    log::info!("leaving process {}", space.pid());
    let mut parting = Parting::Left;
    if space.added.pinned {
        parting = Parting::KeepsSlot;
        blocks::start_dropping(space, tools);
    }
    let Order { signalled: mut tids, others } = Order::of(space);
    tids.extend(others);
    tids.sort_by_key(|tid| Some(*tid) == last);
    for tid in tids {
        let signal = spaces.of(tid)?.task(tid)?.owed_signal();
        let comm = procfs::comm(tid);
        // A task that has exited cannot be detached, and need not be.
        unless_gone(Tracee(tid).detach(signal).map_err(Error::from))?;
        spaces.forget(tid, comm, parting.clone(), tools);
    }
    Ok(())
}

/// Leaves a vfork child that waits in a stub. Its parent still needs the patches, so they stay, and
/// the child's calls until its exec are counted as lost.
pub fn leave_borrower(spaces: &mut Spaces, tools: &mut Tools, tid: u32) -> Result {
    let space = spaces.of(tid)?;
    Tracee(tid).interrupt()?;
    let stop = next_stop(tid, &tools.signals)?;
    step::answer(space, tools, tid);
    let registers = Tracee(tid).registers()?;
    if space.arena_holding(registers.pc()).is_some() {
        step::step_out(space, tools, tid, registers, Goal::ProgramAtOnce)?;
    }
    arch::set_block_pointer(tid, &space.memory, blocks::overflow_slot(space, tools)?.block)?;
    log::info!("leaving process {tid}, which shares its parent's memory");
    Tracee(tid).detach(if let Change::Signal(signal) = stop { signal } else { 0 })?;
    spaces.forget(tid, None, Parting::Left, tools);
    Ok(())
}
