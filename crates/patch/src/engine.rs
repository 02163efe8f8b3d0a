//! The engine's state, and how a trace begins and ends.

use std::io;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::time::Duration;

use callscope_elf::DebugSearch;
use callscope_keeper::protocol::{Config, PoolId, Request, SpaceId};
use callscope_keeper::{Client, Pool};
use callscope_model::record::MAX_WORDS;
use callscope_model::{Consumer, Inbox};
use callscope_sys::clock::TickClock;
use rustc_hash::FxHashMap;
use rustix::event::PollFlags;

use crate::definitions::Definitions;
use crate::objects::Files;
use crate::patching::Space;
use crate::threads::Traced;

/// Something that the user should be told.
#[derive(Debug, PartialEq, Eq)]
pub enum Notice {
    /// A program was started that cannot be traced, and was left to run.
    Untraced { program: String, why: String },
    /// The program has taken GS for itself, so it is being left.
    TookGs,
    /// The keeper has died. The target runs on, with its stubs idle.
    KeeperDied,
}

pub struct SharedPool {
    pub pool: Rc<Pool>,
    /// Losses reported so far that belong to no ring.
    pub stray_losses: u64,
}

pub struct Engine {
    pub(crate) keeper: Client,
    pub(crate) config: Config,
    pub(crate) clock: TickClock,
    pub(crate) files: Files,
    pub(crate) definitions: Definitions,
    pub(crate) pools: FxHashMap<PoolId, SharedPool>,
    pub(crate) spaces: FxHashMap<SpaceId, Space>,
    /// Oldest first: after an exec, a thread's new ring follows its old one.
    pub(crate) threads: Vec<Traced>,
    pub(crate) buffer: Box<[u64; MAX_WORDS]>,
    /// The ticks just before the rings were last marked.
    pub(crate) marked_at: u64,
    pub(crate) notices: Vec<Notice>,
    /// The keeper's answer to a launch or an attach.
    pub(crate) answer: Option<Result<(), String>>,
    /// The keeper is still to be told that the target must not wait.
    pub(crate) drops_later: bool,
    pub(crate) leaving: bool,
    pub(crate) keeper_gone: bool,
    pub(crate) paused: Duration,
}

impl Engine {
    /// Starts the keeper.
    pub fn new(config: Config, search: DebugSearch) -> io::Result<Engine> {
        Ok(Engine {
            clock: TickClock::start(),
            keeper: Client::spawn()?,
            config,
            files: Files::new(search),
            definitions: Definitions::new(),
            pools: FxHashMap::default(),
            spaces: FxHashMap::default(),
            threads: Vec::new(),
            buffer: Box::new([0; MAX_WORDS]),
            marked_at: 0,
            notices: Vec::new(),
            answer: None,
            drops_later: false,
            leaving: false,
            keeper_gone: false,
            paused: Duration::ZERO,
        })
    }

    pub fn keeper_pid(&self) -> u32 {
        self.keeper.pid()
    }

    /// Follows a child that is about to exec. An error says why it cannot be traced.
    pub fn launch(&mut self, pid: u32, out: &mut dyn Consumer) -> io::Result<()> {
        // However long the analysis takes, the program is not to start without its probes.
        self.drops_later = self.config.drops;
        self.ask(&Request::Launch(pid, Config { drops: false, ..self.config }), out)
    }

    /// Follows a running process. An error says why it cannot be traced, and it is then untouched.
    pub fn attach(&mut self, pid: u32, out: &mut dyn Consumer) -> io::Result<()> {
        self.ask(&Request::Attach(pid, self.config), out)
    }

    fn ask(&mut self, request: &Request, out: &mut dyn Consumer) -> io::Result<()> {
        self.keeper.send(request);
        while self.answer.is_none() && !self.keeper_gone {
            self.keeper.pause();
            self.take_events(out)?;
        }
        self.answer
            .take()
            .unwrap_or_else(|| Err("callscope's keeper process has died".to_owned()))
            .map_err(io::Error::other)
    }

    /// Begins to restore and leave every process. Rings must still be read until it is over.
    pub fn detach(&mut self) {
        if !std::mem::replace(&mut self.leaving, true) {
            self.keeper.send(&Request::Detach);
        }
    }

    /// Whether everything that was traced has ended or been left, and has been reported.
    pub fn is_over(&self) -> bool {
        self.keeper_gone && self.threads.is_empty()
    }

    /// What to poll for before the next [`Engine::mark`].
    pub fn interest(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        (!self.keeper_gone).then(|| self.keeper.interest())
    }

    /// A way for another thread to make the keeper leave, even if this one is stuck.
    pub fn lifeline(&self) -> io::Result<std::os::unix::net::UnixStream> {
        Ok(self.keeper.interest().0.try_clone_to_owned()?.into())
    }

    /// Reports a refusal, once however often it is met.
    pub fn refuse(
        &mut self,
        refusal: callscope_model::Refusal,
        out: &mut dyn Consumer,
    ) -> io::Result<()> {
        self.definitions.refuse(refusal, out)
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    /// The time for which whole processes have been stopped so far.
    pub fn paused(&self) -> Duration {
        self.paused
    }

    /// The number of functions probed.
    pub fn probed(&self) -> u64 {
        self.definitions.placer.probed()
    }

    /// Waits until the keeper has restored and left whatever it still holds.
    pub fn close(self) -> io::Result<()> {
        self.definitions.placer.discard();
        self.keeper.close()
    }

    /// Takes the keeper's news, and notes how far each ring has been written. Kernel records that
    /// are collected after this and before [`Engine::drain`] include all that come before the marks.
    pub fn mark(&mut self, out: &mut dyn Consumer) -> io::Result<()> {
        self.take_events(out)?;
        self.mark_rings();
        Ok(())
    }

    /// Passes on everything up to the marks. Returns the most bytes that any one ring had.
    pub fn drain(&mut self, inbox: &mut Inbox, out: &mut dyn Consumer) -> io::Result<u64> {
        let fullest = self.drain_rings(inbox, out)?;
        self.report_stray_losses(out)?;
        Ok(fullest)
    }
}
