//! The keeper's main loop, which hands each request and each stop to the module that deals with it.

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use callscope_sys::procfs::{self, Status};
use callscope_sys::ptrace::Tracee;
use callscope_sys::signals::Signals;
use callscope_sys::wait::{self, Change};
use rustix::process::{Resource, Rlimit};

use crate::audit::{self, Audits};
use crate::births::Births;
use crate::changes::Changes;
use crate::error::{Error, Result};
use crate::job::Work;
use crate::link::Link;
use crate::protocol::{Edit, Event, Parting, Request};
use crate::space::{Additions, Stop};
use crate::spaces::Spaces;
use crate::stops::{RUNS_WITHIN, wait_for};
use crate::task::State;
use crate::templates::Templates;
use crate::tools::Tools;
use crate::{attach, blocks, deliver, exec, jobs};

/// How often things that wait for time to pass are looked at.
const TICK: Duration = Duration::from_millis(1);
/// Stops handled before the socket is looked at again, so that a storm of signals cannot starve it.
const BATCH: usize = 64;
/// How many of a parent's stops in a row are dealt with before its child's end is passed on.
const MOST_STOPS_BEFORE_REAPING: usize = 8;

/// Runs the keeper on the socket that is its standard input, until it has left every process.
///
/// Returns whether all went well. If not, the front end has been told why, if it could be.
pub fn serve() -> bool {
    raise_limits();
    let Some(tools) = Link::open().ok().and_then(Tools::new) else { return false };
    let mut keeper = Keeper::new(tools);
    // After a panic, there is one more attempt to leave the target as it was.
    for _ in 0..2 {
        let ran = panic::catch_unwind(AssertUnwindSafe(|| keeper.run()));
        let why = match ran {
            Ok(Ok(())) => break,
            Ok(Err(error)) => error.to_string(),
            Err(panic) => {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied());
                format!("this is a bug in callscope: {}", text.unwrap_or("it panicked"))
            }
        };
        keeper.give_up(format!("the keeper process has failed: {why}"));
    }
    keeper.tools.link.send_log();
    !keeper.tools.link.has_failed
}

struct Keeper {
    tools: Tools,
    spaces: Spaces,
    births: Births,
    changes: Changes,
    audits: Audits,
    templates: Templates,
    /// The launched command, until its first exec gives it a space.
    launched: Option<u32>,
    /// A thread that waits for all other processes to be left, before its own is.
    last_to_leave: Option<u32>,
    /// It has been given all its targets, and exits once no task is left.
    has_begun: bool,
    is_connected: bool,
}

impl Keeper {
    fn new(tools: Tools) -> Keeper {
        Keeper {
            tools,
            spaces: Spaces::default(),
            births: Births::default(),
            changes: Changes::new(),
            audits: Audits::new(),
            templates: Templates::default(),
            launched: None,
            last_to_leave: None,
            has_begun: false,
            is_connected: true,
        }
    }

    fn run(&mut self) -> Result {
        rustix::thread::set_name(c"callscope").map_err(Error::failed)?;
        // Only the front end's going ends the keeper, as only then is the target known to be safe.
        let ending = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGTSTP];
        let _blocked = Signals::catch(&ending)?;
        loop {
            self.take_requests();
            let handled = self.take_changes()?;
            let is_waiting = self.advance_spaces();
            let until_audit = self.audits.advance(&mut self.spaces, &mut self.tools);
            self.tools.link.send_log();
            if self.is_done() {
                return Ok(());
            }
            // An injection takes the SIGCHLD of other tasks too, so look once more before sleeping.
            if handled < BATCH && self.take_changes()? == 0 {
                let limit = if is_waiting { TICK } else { until_audit };
                let limit = self.changes.patience().map_or(limit, |it| it.min(limit));
                let socket = self.is_connected.then(|| self.tools.link.interest());
                self.tools.signals.sleep(socket.as_slice(), Some(limit));
            }
        }
    }

    fn is_done(&self) -> bool {
        // A command that has not called exec has nothing to restore, and the keeper's exit frees it.
        let awaits_target = !self.has_begun || self.launched.is_some();
        let has_work = !self.spaces.is_empty() || self.births.are_pending();
        let has_unsent = self.is_connected && self.tools.link.has_unsent();
        (self.spaces.are_leaving || !awaits_target) && !has_work && !has_unsent
    }

    /// Reports a failure, and begins to leave everything.
    fn give_up(&mut self, message: String) {
        self.tools.link.fail(message);
        if let Err(error) = jobs::leave_all(&mut self.spaces, &mut self.tools, None) {
            self.tools.link.fail(format!("cannot stop the target to restore it: {error}"));
        }
    }

    /// A task's death is dealt with when it is reported. Any other error ends the trace.
    fn check(&mut self, doing: impl FnOnce() -> String, result: Result) {
        match result {
            Ok(()) => {}
            Err(Error::Gone) => log::debug!("cannot {}: it has been killed", doing()),
            Err(error) => self.give_up(format!("cannot {}: {error}", doing())),
        }
    }

    fn take_requests(&mut self) {
        while self.is_connected {
            let result = match self.tools.link.receive() {
                Ok(Some(request)) => self.on_request(request),
                Ok(None) => return,
                Err(_) => {
                    self.is_connected = false;
                    self.start_dropping();
                    jobs::leave_all(&mut self.spaces, &mut self.tools, None)
                }
            };
            self.check(|| "stop the target".to_owned(), result);
        }
    }

    fn on_request(&mut self, request: Request) -> Result {
        match request {
            Request::Verbose => self.tools.link.start_log(),
            Request::Launch(pid, config) => {
                self.tools.config = config;
                self.launch(pid);
            }
            Request::Attach(pid, config) => {
                self.tools.config = config;
                self.attach(pid)?;
            }
            Request::Keep(id, plan) => self.templates.keep(id, *plan),
            Request::Forget(ids) => ids.into_iter().for_each(|id| self.templates.forget(id)),
            Request::Apply(id, Edit { remove, add, reserve }) => {
                if let Some(space) = self.spaces.get(id) {
                    let add = add.into_iter().map(|instance| self.templates.arena_for(instance));
                    let edit = Edit { remove, add: add.collect::<Result<_>>()?, reserve };
                    jobs::start(space, &mut self.tools, Work::Apply(edit))?;
                }
            }
            Request::Begin => self.has_begun = true,
            Request::StartDropping => self.start_dropping(),
            Request::Release(slot) => self.tools.pools.release(slot),
            Request::StepAside { tid, from_all: false } => self.step_aside(tid)?,
            Request::StepAside { tid, from_all: true } => {
                self.last_to_leave = Some(tid);
                jobs::leave_all(&mut self.spaces, &mut self.tools, Some(tid))?;
            }
            Request::Detach => jobs::leave_all(&mut self.spaces, &mut self.tools, None)?,
        }
        Ok(())
    }

    fn launch(&mut self, pid: u32) {
        match Tracee(pid).seize() {
            Ok(()) => {
                self.launched = Some(pid);
                self.tools.link.tell(&Event::Ready);
            }
            Err(error) => self.tools.link.tell(&Event::Refused(attach::explain(pid, &error))),
        }
    }

    fn attach(&mut self, pid: u32) -> Result {
        let live = procfs::live_thread(pid).unwrap_or(pid);
        let mut space = self.spaces.create(live, Additions::default());
        let mut work = Work::Attach;
        if let Err(error) = attach::seize_all(&mut space, pid) {
            self.tools.link.tell(&Event::Refused(attach::explain(live, &error)));
            work = Work::Detach { last: None };
        }
        if space.tasks.is_empty() {
            return Ok(());
        }
        log::info!("stopping the {} threads of process {pid}", space.tasks.len());
        let space = self.spaces.insert(space, &mut self.tools);
        jobs::start(space, &mut self.tools, work)
    }

    /// Leaves the process of a thread that waits in a stub to use ptrace.
    fn step_aside(&mut self, tid: u32) -> Result {
        let Some(space) = self.spaces.find(tid) else { return Ok(()) };
        if !space.is_borrowing(tid) {
            return jobs::start(space, &mut self.tools, Work::Detach { last: Some(tid) });
        }
        jobs::leave_borrower(&mut self.spaces, &mut self.tools, tid)
    }

    fn start_dropping(&mut self) {
        self.tools.config.drops = true;
        for space in self.spaces.all() {
            blocks::start_dropping(space, &self.tools);
        }
    }

    /// Does what waits for time to pass. Returns whether anything still does.
    fn advance_spaces(&mut self) -> bool {
        let adopted = self.births.adopt_orphans(&mut self.spaces, &mut self.tools);
        self.check(|| "leave an orphan".to_owned(), adopted);
        if self.spaces.all().len() == 1
            && let Some(tid) = self.last_to_leave.take()
        {
            let left = self.step_aside(tid);
            let left = left.and(jobs::leave_all(&mut self.spaces, &mut self.tools, None));
            self.check(|| format!("leave thread {tid}"), left);
        }

        let mut waiting = Vec::new();
        for space in self.spaces.all() {
            if space.may_have_parked || jobs::is_waiting(space, &self.tools) {
                waiting.push((space.id, space.pid()));
            }
        }
        for (id, pid) in &waiting {
            let mut result = Ok(());
            if let Some(space) = self.spaces.get(*id).filter(|space| space.may_have_parked) {
                result = deliver::retry_parked(space, &mut self.tools);
            }
            let result = result.and(jobs::advance(&mut self.spaces, &mut self.tools, *id));
            self.check(|| format!("follow process {pid}"), result);
        }
        !waiting.is_empty() || self.births.are_pending()
    }

    /// Deals with up to a batch of stops and exits. Returns how many there were.
    fn take_changes(&mut self) -> Result<usize> {
        if let Some(received) = self.tools.signals.take() {
            self.changes.expect(received.sender);
        }
        for handled in 0..BATCH {
            let Some((tid, change)) = self.changes.next(self.spaces.tids())? else {
                return Ok(handled);
            };
            self.on_change(tid, change);
            if change == Change::Cloned {
                self.changes.last_parent = Some(tid);
            }
        }
        Ok(BATCH)
    }

    fn on_change(&mut self, tid: u32, change: Change) {
        if !matches!(change, Change::Signal(_) | Change::Exited(_) | Change::Killed(_)) {
            wait::take_stop(tid);
        }
        let result = self.dispatch(tid, change).map_err(|error| error.unless_killed(tid));
        let has_failed = result.is_err();
        self.check(|| format!("follow thread {tid}"), result);
        // Whatever the cause, the task must not stay stopped. If this fails too, it is not.
        if has_failed && let Some(space) = self.spaces.find(tid) {
            let signal = if let Change::Signal(signal) = change { signal } else { 0 };
            if let Err(error) = space.proceed(tid, Stop::Owing { signal }) {
                log::debug!("cannot resume thread {tid}: {error}");
            }
        }
    }

    fn dispatch(&mut self, tid: u32, change: Change) -> Result {
        let Keeper { spaces, tools, births, .. } = self;
        match change {
            Change::Exited(_) | Change::Killed(_) => self.on_exit(tid, change),
            Change::Execed => {
                self.launched.take_if(|launched| *launched == tid);
                exec::on_exec(spaces, tools, tid)
            }
            Change::Exiting => {
                if let Some(space) = spaces.find(tid) {
                    audit::audit(space, tools);
                    space.task(tid)?.state = State::Zombie;
                }
                Ok(Tracee(tid).resume(0)?)
            }
            _ if self.launched == Some(tid) => Ok(match change {
                Change::Signal(signal) => Tracee(tid).resume(signal),
                Change::Stopped(_) => Tracee(tid).listen(),
                _ => Tracee(tid).resume(0),
            }?),
            _ if !spaces.knows(tid) => {
                births.on_stranger(tid);
                self.changes.expect_any();
                Ok(())
            }
            Change::Signal(signal) => deliver::on_signal(spaces.of(tid)?, tools, tid, signal),
            Change::Cloned => births.on_clone(spaces, tools, tid),
            Change::Interrupted => deliver::on_interrupt(spaces.of(tid)?, tid),
            Change::Stopped(_) => spaces.of(tid)?.proceed(tid, Stop::Plain { listen: true }),
            Change::Syscall => deliver::on_syscall(spaces.of(tid)?, tid),
        }
    }

    fn on_exit(&mut self, tid: u32, change: Change) -> Result {
        let comm = procfs::comm(tid);
        let parent = self.spaces.find(tid).and_then(|space| space.tasks.get(&tid)?.parent);
        match parent {
            Some(parent) => self.reap_for(parent, tid)?,
            None => drop(wait::take(tid)?),
        }
        self.launched.take_if(|launched| *launched == tid);
        self.births.on_exit(&mut self.spaces, tid, change);
        let parting = match change {
            Change::Exited(code) => Parting::Exited(code as u8),
            Change::Killed(signal) => Parting::Killed(signal as u8),
            _ => return Err(Error::Bug("a task that has not ended was reaped")),
        };
        self.spaces.forget(tid, comm, parting, &mut self.tools);
        Ok(())
    }

    /// Takes a child's exit, which is when the kernel sends `SIGCHLD`, while its parent is running.
    ///
    /// Under ptrace an ignored signal is still sent. If its thread is stopped, the kernel wakes
    /// another. Should the first then take it after all, the other's call fails with `EINTR`, and
    /// the keeper never hears of it.
    fn reap_for(&mut self, parent: u32, child: u32) -> Result {
        let parents_stop = || {
            let change = wait::peek_at(parent).ok().flatten();
            change.filter(|change| matches!(change, Change::Signal(_) | Change::Cloned))
        };
        for _ in 0..MOST_STOPS_BEFORE_REAPING {
            let Some(stop) = parents_stop() else { break };
            self.on_change(parent, stop);
        }
        wait::take(child)?;
        // If it has stopped just now, the thread that was woken instead must get the signal first.
        if parents_stop().is_some() {
            let is_pending = |status: Status| status.bits("ShdPnd") >> (libc::SIGCHLD - 1) & 1 == 1;
            wait_for(RUNS_WITHIN, || !Status::of(parent).is_ok_and(is_pending));
        }
        Ok(())
    }
}

/// Each process followed takes descriptors, and pools count as files.
fn raise_limits() {
    for resource in [Resource::Nofile, Resource::Fsize] {
        let maximum = rustix::process::getrlimit(resource).maximum;
        let unlimited = Rlimit { current: None, maximum: None };
        if rustix::process::setrlimit(resource, unlimited).is_err() {
            // If this is not allowed either, reaching the limit is reported then.
            let _ = rustix::process::setrlimit(resource, Rlimit { current: maximum, maximum });
        }
    }
}
