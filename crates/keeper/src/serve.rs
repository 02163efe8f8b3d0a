//! The keeper's main loop.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use callscope_sys::channel::Channel;
use callscope_sys::native::Runner;
use callscope_sys::ptrace::Tracee;
use callscope_sys::signals::Signals;
use callscope_sys::wait::{self, Change};
use rustix::process::{Resource, Rlimit};

use crate::jobs::Work;
use crate::protocol::{self, Event, Request};
use crate::slots::Pools;
use crate::state::{Keeper, Proceed, State, Task};

/// How often things that wait for time to pass are looked at.
const TICK: Duration = Duration::from_millis(1);
/// Stops handled before the socket is looked at again, so that a storm of signals cannot starve it.
const BATCH: usize = 64;

/// Runs the keeper on the socket that is its standard input, until it has left every process.
pub fn serve() -> io::Result<()> {
    rustix::thread::set_name(c"callscope")?;
    // Only the front end's going ends the keeper, as only then is the target known to be safe.
    let _blocked =
        Signals::catch(&[libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGTSTP])?;
    raise_limits();
    let mut keeper = Keeper {
        channel: Channel::new(io::stdin().as_fd().try_clone_to_owned()?),
        signals: Signals::catch(&[libc::SIGCHLD])?,
        config: protocol::Config::default(),
        tasks: Default::default(),
        spaces: Default::default(),
        next_space: 0,
        pools: Pools::new()?,
        unclaimed: Vec::new(),
        killed: Default::default(),
        runner: Runner::new().ok(),
        has_begun: false,
        leaving: false,
    };
    let mut connected = true;
    loop {
        if connected && keeper.take_requests().is_err() {
            connected = false;
            keeper.start_dropping();
            keeper.leave_all();
        }
        keeper.signals.take();
        let mut handled = 0;
        while let Some((tid, change)) = wait::peek()?.filter(|_| handled < BATCH) {
            keeper.on_change(tid, change);
            handled += 1;
        }
        let ticking = keeper.adopt_orphans() | keeper.retry_parked() | keeper.advance_jobs();
        let done = (keeper.leaving || keeper.has_begun)
            && keeper.tasks.is_empty()
            && keeper.unclaimed.is_empty();
        if done && !(connected && keeper.channel.has_unsent()) {
            return Ok(());
        }
        // An injection takes the SIGCHLD of other tasks too, so look once more before sleeping.
        if wait::peek()?.is_none() {
            let socket = connected.then(|| keeper.channel.interest());
            keeper.signals.sleep(socket.as_slice(), ticking.then_some(TICK));
        }
    }
}

/// Each process followed takes descriptors, and pools count as files.
fn raise_limits() {
    for resource in [Resource::Nofile, Resource::Fsize] {
        let maximum = rustix::process::getrlimit(resource).maximum;
        // If neither is allowed, reaching the limit is reported then.
        let _ = rustix::process::setrlimit(resource, Rlimit { current: None, maximum: None })
            .or_else(|_| {
                rustix::process::setrlimit(resource, Rlimit { current: maximum, maximum })
            });
    }
}

impl Keeper {
    fn take_requests(&mut self) -> io::Result<()> {
        while let Some(bytes) = self.channel.receive()? {
            match protocol::decode(&bytes)? {
                Request::Launch(pid, config) => {
                    (self.config, self.has_begun) = (config, true);
                    match Tracee(pid).seize() {
                        Ok(()) => {
                            self.tasks.insert(pid, Task::new(pid, None, State::Running));
                            self.tell(&Event::Ready);
                        }
                        Err(error) => {
                            self.tell(&Event::Refused(crate::attach::explain(pid, &error)))
                        }
                    }
                }
                Request::Attach(pid, config) => {
                    (self.config, self.has_begun) = (config, true);
                    self.attach(pid);
                }
                Request::Apply(space, edit) => self.start_job(space, Work::Apply(edit)),
                Request::StartDropping => self.start_dropping(),
                Request::Release(slot) => self.pools.release(slot),
                Request::Detach => self.leave_all(),
            }
        }
        Ok(())
    }

    pub fn on_change(&mut self, tid: u32, change: Change) {
        if !matches!(change, Change::Signal(_) | Change::Exited(_) | Change::Killed(_)) {
            wait::take_stop(tid);
        }
        let result = match change {
            Change::Exited(_) | Change::Killed(_) => self.on_exit(tid, change),
            Change::Execed => self.on_exec(tid),
            _ if !self.tasks.contains_key(&tid) => self.on_stranger(tid),
            Change::Signal(signal) => self.on_signal(tid, signal),
            Change::Cloned => self.on_clone(tid),
            Change::Interrupted => self.on_interrupt(tid),
            Change::Stopped(_) => self.proceed(tid, Proceed::Plain { listen: true }),
            Change::Syscall => self.proceed(tid, Proceed::Finish { signal: 0 }),
        };
        // Nearly always the task has been killed, and its exit is the next thing to be heard of it.
        // Whatever the cause, it must not stay stopped.
        if result.is_err() {
            let signal = if let Change::Signal(signal) = change { signal } else { 0 };
            let _ = self.proceed(tid, Proceed::Finish { signal });
        }
    }
}
