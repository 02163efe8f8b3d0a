//! The engine's state, and how a trace begins and ends.

use std::io;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use callscope_contract::Inbox;
use callscope_elf::{DebugSearch, Elf};
use callscope_keeper::protocol::{Config, PoolId, Request};
use callscope_keeper::{Client, Pool};
use callscope_model::record::MAX_WORDS;
use callscope_model::{Consumer, Nanos};
use callscope_sys::clock::{self, TickClock};
use rustc_hash::FxHashMap;
use rustix::event::PollFlags;

use crate::definitions::Definitions;
use crate::flight::Holding;
use crate::ring::Pass;
use crate::space::{Space, Spaces};
use crate::templates::Templates;
use crate::threads::{Context, Threads};
use callscope_mapped::Files;

/// How often deleted files are looked for, if that takes little time.
const SWEEP_PERIOD: Duration = Duration::from_millis(200);

/// Something that the user should be told.
#[derive(Debug, PartialEq, Eq)]
pub enum Notice {
    /// A program was started that cannot be traced, and was left to run.
    Untraced {
        /// Its path.
        program: String,
        /// The reason.
        why: String,
    },
    /// The program has taken what leads to its blocks, which this names, so it is being left.
    TookRegister(&'static str),
    /// The keeper has died. The target runs on, with its stubs idle.
    KeeperDied,
}

pub struct SharedPool {
    pub pool: Rc<Pool>,
    /// Losses reported so far that belong to no ring.
    pub stray_losses: u64,
}

impl SharedPool {
    /// The losses that belong to no ring.
    pub fn total(&self) -> u64 {
        let foreign = self.pool.header().foreign.load(Relaxed);
        foreign.wrapping_add(self.pool.block(0).lost.load(Relaxed))
    }
}

/// One trace's use of the patch engine.
///
/// Its owner calls [`Engine::mark`] and [`Engine::drain`] by turns, and between them serves each
/// [`Engine::next_scan`], until [`Engine::is_over`].
pub struct Engine {
    pub(crate) keeper: Client,
    pub(crate) config: Config,
    pub(crate) clock: TickClock,
    pub(crate) files: Files,
    pub(crate) definitions: Definitions,
    pub(crate) pools: FxHashMap<PoolId, SharedPool>,
    pub(crate) spaces: Spaces,
    pub(crate) templates: Templates,
    pub(crate) threads: Threads,
    buffer: Box<[u64; MAX_WORDS]>,
    /// When to look next for files that have been deleted.
    next_sweep: Instant,
    /// What the keeper has failed to do.
    pub(crate) failures: Vec<String>,
    pub(crate) notices: Vec<Notice>,
    /// The keeper's answer to a launch or an attach.
    pub(crate) answer: Option<Result<(), String>>,
    /// The process of the launched command.
    pub(crate) launched: Option<u32>,
    /// The keeper is still to be told that the target must not wait.
    pub(crate) drops_later: bool,
    /// Every process is being left.
    pub(crate) leaving: bool,
    has_asked_to_leave: bool,
    /// The next pass leaves nothing in a flight recorder's rings.
    reads_all: bool,
    pub(crate) keeper_gone: bool,
    pub(crate) paused: Duration,
    /// Once it has been measured.
    pub(crate) call_cost: Option<Nanos>,
}

impl Engine {
    /// Starts the keeper.
    pub fn new(config: Config, search: DebugSearch) -> io::Result<Engine> {
        Ok(Engine {
            clock: TickClock::start(),
            keeper: Client::spawn()?,
            config,
            files: Files::new(search),
            definitions: Definitions::new(config.counts),
            pools: FxHashMap::default(),
            spaces: FxHashMap::default(),
            templates: Templates::default(),
            threads: Threads::default(),
            buffer: Box::new([0; MAX_WORDS]),
            next_sweep: Instant::now() + SWEEP_PERIOD,
            failures: Vec::new(),
            notices: Vec::new(),
            answer: None,
            launched: None,
            drops_later: false,
            leaving: false,
            has_asked_to_leave: false,
            reads_all: false,
            keeper_gone: false,
            paused: Duration::ZERO,
            call_cost: None,
        })
    }

    /// Its settings.
    pub fn config(&self) -> Config {
        self.config
    }

    /// The process that must be allowed to trace a launched command.
    pub fn keeper_pid(&self) -> u32 {
        self.keeper.pid()
    }

    /// Follows a child that is about to exec. An error says why it cannot be traced.
    pub fn launch(&mut self, pid: u32, out: &mut dyn Consumer) -> io::Result<()> {
        self.launched = Some(pid);
        // However long the analysis takes, the program is not to start without its probes.
        self.drops_later = self.config.drops;
        self.ask(&Request::Launch(pid, Config { drops: false, ..self.config }), out)
    }

    /// Follows a running process. An error says why it cannot be traced, and it is then untouched.
    pub fn attach(&mut self, pid: u32, out: &mut dyn Consumer) -> io::Result<()> {
        self.ask(&Request::Attach(pid, self.config), out)
    }

    /// Says that no more processes will be launched or attached to.
    pub fn begin(&mut self) {
        self.keeper.send(&Request::Begin);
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
        if !self.has_asked_to_leave {
            self.has_asked_to_leave = true;
            self.leaving = true;
            log::info!("restoring and leaving every process");
            self.keeper.send(&Request::Detach);
        }
    }

    /// Whether everything that was traced has ended or been left, and has been reported.
    pub fn is_over(&self) -> bool {
        self.keeper_gone && self.threads.is_empty()
    }

    /// How long to rest between two idle passes, whatever the keeper says. A pass looks at every
    /// thread, so without this a program with thousands of them would keep the reader busy.
    pub fn least_rest(&self) -> Duration {
        const MANY_THREADS: usize = 1000;
        const FOR_EACH_THREAD: Duration = Duration::from_nanos(500);
        match self.threads.len() {
            count if count < MANY_THREADS => Duration::ZERO,
            count => FOR_EACH_THREAD * count as u32,
        }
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

    /// What has happened since the last call.
    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    /// The time for which whole processes have been stopped so far.
    pub fn paused(&self) -> Duration {
        self.paused
    }

    /// The size of each thread's ring.
    pub fn ring_bytes(&self) -> u64 {
        self.config.ring_bytes
    }

    /// The number of functions probed.
    pub fn probed(&self) -> u64 {
        self.definitions.placer.probed()
    }

    /// Waits until the keeper has restored and left whatever it still holds. Fails if it could not,
    /// or has failed in some other duty during the trace.
    pub fn close(mut self) -> io::Result<()> {
        self.keeper.hang_up();
        while !self.keeper_gone {
            match self.keeper.receive() {
                Ok(Some(event)) => self.on_message(event),
                Ok(None) => self.keeper.pause(),
                Err(_) => self.keeper_gone = true,
            }
        }
        self.definitions.placer.discard();
        if !self.keeper.wait()? && self.failures.is_empty() {
            self.failures.push("the keeper process has failed".to_owned());
        }
        if self.failures.is_empty() {
            return Ok(());
        }
        Err(io::Error::other(self.failures.join("; ")))
    }

    /// Takes the keeper's events, and notes how far each ring has been written. Kernel records that
    /// are collected after this and before [`Engine::drain`] include all that come before the marks.
    pub fn mark(&mut self, out: &mut dyn Consumer) -> io::Result<()> {
        self.take_events(out)?;
        let mut demands = Vec::new();
        for traced in self.threads.begin_pass() {
            if let Some(demand) = traced.mark() {
                demands.push((traced.space, traced.id().tid, demand));
            }
        }
        // Records may name code by addresses that are about to mean something else.
        self.reads_all |= !demands.is_empty();
        for (space, tid, demand) in demands {
            self.on_demand(space, tid, demand, out)?;
        }
        Ok(())
    }

    /// Has the next [`Engine::drain`] pass on what a flight recorder keeps in the rings, too.
    pub fn read_all(&mut self) {
        self.reads_all = true;
    }

    /// Passes on everything up to the marks. Returns the most bytes that any one ring had, not
    /// counting what a flight recorder keeps there.
    pub fn drain(&mut self, inbox: &mut Inbox, out: &mut dyn Consumer) -> io::Result<u64> {
        self.clock.adjust();
        let mut fullest = self.threads.fullest();
        let may_hold = !std::mem::take(&mut self.reads_all) && !self.definitions.has_runtime_sites;
        let wanted = self.config.keeps.filter(|_| may_hold);
        let holding = wanted.map(|wanted| Holding::new(wanted, self.threads.busy()));
        if holding.is_some() && !self.spaces.values().any(|space| space.moves_stacks) {
            fullest = 0;
        }
        self.threads.introduce(&self.definitions, &mut self.spaces, out)?;
        if let Some(counts) = &mut self.definitions.counts {
            counts.report(self.threads.due(), out)?;
        }
        let mut pass = Pass {
            sites: &self.definitions.facts,
            clock: self.clock,
            now: self.clock.to_nanos(clock::ticks()),
            buffer: &mut self.buffer,
            inbox,
            out,
        };
        let context = Context { definitions: &self.definitions, spaces: &self.spaces, holding };
        if let Some(free_slots) = self.threads.drain(context, &mut pass)? {
            for slot in free_slots {
                self.keeper.send(&Request::Release(slot));
            }
            let in_use = self.threads.spaces();
            self.spaces.retain(|id, space| space.is_followed() || in_use.contains(id));
        }
        self.report_stray_losses(out)?;
        Ok(fullest)
    }

    /// Now and then, lets go of the files that have been deleted and that no process has mapped.
    /// The caller must drop what it has of those that are returned.
    pub fn sweep_files(&mut self) -> Vec<Arc<Elf>> {
        let start = Instant::now();
        if start < self.next_sweep {
            return Vec::new();
        }
        let objects = self.spaces.values().flat_map(Space::objects);
        let deleted = self.files.take_deleted(&objects.map(|it| Arc::as_ptr(&it.elf)).collect());
        self.next_sweep = start + SWEEP_PERIOD.max(100 * start.elapsed());
        for elf in &deleted {
            self.definitions.forget(elf);
        }
        deleted
    }

    /// Ends every open frame, as a detach would. For when probes have been taken out, so that a
    /// call whose exit is no longer seen is not paired with a later call's.
    pub fn end_frames(&mut self, out: &mut dyn Consumer) -> io::Result<()> {
        let time = clock::now();
        for traced in self.threads.live().filter(|traced| traced.is_introduced) {
            traced.restart(time, self.config.gated, out)?;
        }
        Ok(())
    }
}
