//! The loop that moves records from the engines to the output until the trace is over.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::Result;
use callscope_contract::Inbox;
use callscope_model::{Consumer, Exit, Finish, Ids, Item, Refusal};
use callscope_python::Translator;
use callscope_report::duration_text;
use callscope_sys::{clock, procfs};
use rustix::event::{PollFd, Timespec};

use super::bpf::BpfSide;
use super::budget::Budget;
use super::sets::Sets;
use super::user::{UserSide, describe};
use super::watcher::Progress;
use super::{Options, Output};
use crate::control::Switch;
use crate::say;

/// Stubs cannot wake the reader, so it polls: often while there is work, and less as it idles.
const SHORTEST_NAP: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// The kernel's ring is large, and nothing waits for it to be read, so it is read in fewer batches.
const KERNEL_NAP: Duration = Duration::from_millis(10);
/// A ring with this much in it is read again at once. Reading less often than that keeps the
/// reader off the cache lines that the thread is writing.
const BUSY_BYTES: u64 = 128 * 1024;
/// How long the command's children may outlive it before the user is told why nothing ends.
const STRAGGLERS_AFTER: Duration = Duration::from_secs(2);

pub struct Running<'a> {
    options: &'a Options,
    sets: Sets,
    user: Option<UserSide>,
    /// All that the patch engine gives goes through this.
    python: Translator,
    kernel: Option<BpfSide>,
    ids: Ids,
    inbox: Inbox,
    budget: Option<Budget>,
    control: Option<Receiver<Switch>>,
    /// A switch that is not yet in force everywhere.
    switching: Option<Switch>,
    attached_to: Vec<u32>,
    has_started: bool,
    /// What the patch engine had to say when it was closed.
    finish: Finish,
    unmatched: Vec<Refusal>,
}

/// The children that outlive the command.
#[derive(Default)]
struct Stragglers {
    since: Option<Instant>,
    are_mentioned: bool,
}

impl Stragglers {
    /// Call while they keep the trace going. After a while, it says so once.
    fn mention(&mut self) {
        let since = self.since.get_or_insert_with(Instant::now);
        if !self.are_mentioned && since.elapsed() > STRAGGLERS_AFTER {
            self.are_mentioned = true;
            say("the command has ended, but not all of its children; Ctrl-C leaves them running");
        }
    }
}

impl<'a> Running<'a> {
    pub fn new(
        options: &'a Options,
        sets: Sets,
        user: Option<UserSide>,
        kernel: Option<BpfSide>,
        ids: Ids,
        control: Option<Receiver<Switch>>,
        attached_to: Vec<u32>,
    ) -> Self {
        let mut python = Translator::default();
        python.switch(&options.request(&sets));
        Running {
            python,
            options,
            sets,
            user,
            kernel,
            ids,
            inbox: Inbox::default(),
            budget: options.budget.map(Budget::new),
            control,
            switching: None,
            attached_to,
            has_started: false,
            finish: Finish::default(),
            unmatched: Vec::new(),
        }
    }

    /// Whether a launched command still waits for its probes to be accepted. Once they are, it may
    /// be running before the trace is known to have started.
    pub fn holds_command(&self) -> bool {
        self.user.as_ref().is_some_and(|user| !user.is_checked())
    }

    pub fn follow(&mut self, output: &mut impl Output, progress: &Progress) -> Result<()> {
        let mut active_at = Instant::now();
        let mut stragglers = Stragglers::default();
        while !self.is_over(progress) {
            // Taken first, so that the dump holds every call that came before the request.
            let dumps = self.has_started && progress.dump.swap(false, Relaxed);
            if dumps && let Some(user) = &mut self.user {
                user.engine.read_all();
            }
            let pass_ns = clock::now_ns();
            let (fullest, was_active) = self.pump(output.consumer())?;
            if !self.has_started && self.are_probes_in_force() {
                self.start(output, pass_ns)?;
                progress.started.get_or_init(Instant::now);
            } else if !self.has_started && !self.holds_command() {
                output.begin()?;
            }
            if dumps {
                output.dump()?;
            }
            if progress.stop.load(Relaxed)
                && let Some(user) = &mut self.user
            {
                user.engine.detach();
                progress.stopping.store(true, Relaxed);
            }
            self.switch_sets(output.consumer())?;
            self.keep_to_budget(fullest, output.consumer())?;
            if progress.status.get().is_some() && fullest == 0 {
                stragglers.mention();
            }

            if was_active {
                active_at = Instant::now();
            }
            if fullest < BUSY_BYTES && !self.is_over(progress) {
                output.consumer().flush()?;
                let for_stubs = (active_at.elapsed() / 8).clamp(SHORTEST_NAP, LONGEST_NAP);
                self.nap(if self.user.is_some() { for_stubs } else { KERNEL_NAP });
            }
        }
        Ok(())
    }

    fn are_probes_in_force(&self) -> bool {
        self.user.as_ref().is_none_or(|user| user.is_checked() && user.engine.is_settled())
    }

    /// Waits until the keeper has left the target. The stream can be finished even if this fails.
    pub fn leave(&mut self) -> Result<()> {
        let Some(mut user) = self.user.take() else { return Ok(()) };
        self.finish.probed = self.python.probed(user.engine.probed());
        self.unmatched = [user.unmatched(), self.python.unmatched()].concat();
        let cost = user.engine.probe_cost();
        self.finish.probe_cost = cost.call;
        self.finish.reading_cost = cost.reading;
        Ok(user.close()?)
    }

    /// Ends the stream in order.
    pub fn finish(mut self, exit: Option<Exit>, out: &mut dyn Consumer) -> Result<()> {
        if let Some(kernel) = self.kernel.take() {
            self.finish.probed += kernel.finish(&mut self.inbox, out)?;
        }
        self.pass_strays(out)?;
        for refusal in self.unmatched {
            out.accept(Item::Skipped(Arc::new(refusal)))?;
        }
        Ok(out.accept(Item::Finish(Finish { time: clock::now(), exit, ..self.finish }))?)
    }

    fn is_over(&self, progress: &Progress) -> bool {
        let has_exited = |pid: &u32| procfs::live_thread(*pid).is_none();
        match &self.user {
            Some(user) => user.engine.is_over(),
            None => {
                self.has_started
                    && (progress.stop.load(Relaxed)
                        || progress.status.get().is_some()
                        || self.attached_to.iter().any(has_exited))
            }
        }
    }

    /// One pass over both engines. Returns the most bytes that a ring had, and whether anything
    /// happened at all.
    fn pump(&mut self, out: &mut dyn Consumer) -> Result<(u64, bool)> {
        let mut metered;
        let out: &mut dyn Consumer = match &mut self.budget {
            Some(budget) => {
                metered = budget.before(out);
                &mut metered
            }
            None => out,
        };
        if let Some(user) = &mut self.user {
            user.engine.mark(out)?;
        }
        let polled =
            self.kernel.as_mut().map(|kernel| kernel.poll(&mut self.inbox, &mut self.ids, out));
        let polled = polled.transpose()?.unwrap_or(false);
        let Some(user) = &mut self.user else {
            return Ok((if polled { BUSY_BYTES } else { 0 }, polled));
        };
        let fullest = user
            .engine
            .drain(&mut self.inbox, &mut self.python.before(Some(&mut self.ids), out))?;
        let served = user.serve(&mut self.ids, &mut self.python.before(None, out))?;
        Ok((fullest, polled || served || fullest > 0))
    }

    /// Passes on the kernel records of threads that have no ring to be merged with.
    fn pass_strays(&mut self, out: &mut dyn Consumer) -> Result<()> {
        for thread in self.inbox.threads() {
            let mut words = Vec::new();
            self.inbox.take(thread, u64::MAX, &mut words);
            out.accept(Item::Records { thread, words: &words })?;
        }
        Ok(())
    }

    fn start(&mut self, output: &mut impl Output, time_ns: u64) -> Result<()> {
        self.has_started = true;
        output.started(time_ns)?;
        let paused = self.user.as_ref().map(|user| user.engine.paused().as_nanos() as u64);
        match (&self.attached_to[..], paused.map(duration_text)) {
            ([], _) if self.options.all => say("tracing every process"),
            ([], _) => {}
            ([pid], Some(paused)) => {
                say(format_args!("attached to process {pid}, which was stopped for {paused}"));
            }
            ([pid], None) => say(format_args!("attached to process {pid}")),
            (pids, _) => say(format_args!("attached to {} processes", pids.len())),
        }
        Ok(())
    }

    /// Takes out the probes that cost too much. `fullest` is the most bytes that a ring has just had.
    fn keep_to_budget(&mut self, fullest: u64, out: &mut dyn Consumer) -> Result<()> {
        let (Some(budget), Some(user)) = (&mut self.budget, &mut self.user) else { return Ok(()) };
        if user.engine.runs_go() {
            say(
                "warning: a running Go program's code cannot be changed safely, so --budget is off",
            );
            self.budget = None;
            return Ok(());
        }
        if !self.has_started || budget.is_withdrawing {
            budget.is_withdrawing &= !user.engine.is_settled();
            budget.restart();
            return Ok(());
        }
        let had_full_buffer = fullest > user.engine.ring_bytes() / 10 * 9;
        for refusal in budget.review(user.engine.probe_cost(), had_full_buffer) {
            log::info!("{}: {}", refusal.function, refusal.message);
            out.accept(Item::Skipped(Arc::new(refusal)))?;
            budget.is_withdrawing = true;
        }
        if budget.is_withdrawing {
            user.withdraw(&budget.withdrawn);
        } else if budget.has_settled() {
            user.plan_afresh();
            budget.is_withdrawing = true;
        }
        if budget.is_withdrawing {
            user.serve(&mut self.ids, &mut self.python.before(None, &mut budget.before(out)))?;
        }
        Ok(())
    }

    /// Takes one request at a time, and answers it when every process has been changed.
    fn switch_sets(&mut self, out: &mut dyn Consumer) -> Result<()> {
        if !self.has_started || self.user.as_ref().is_some_and(|user| !user.engine.is_settled()) {
            return Ok(());
        }
        if let Some(switch) = self.switching.take() {
            self.pump(out)?;
            let mut warnings = String::new();
            match &mut self.user {
                Some(user) if switch.on => {
                    for refusal in user.unmatched() {
                        warnings += &format!("warning: {}\n", describe(&refusal));
                    }
                }
                Some(user) => {
                    self.python.forget_frames();
                    user.engine.end_frames(out)?;
                }
                None => {}
            }
            switch.answer(Ok(warnings));
        } else if let Some(switch) =
            self.control.as_ref().and_then(|control| control.try_recv().ok())
        {
            if switch.sets.is_empty() {
                switch.answer(Ok(self.sets.listing()));
                return Ok(());
            }
            match self.begin_switch(&switch, out) {
                Ok(()) => self.switching = Some(switch),
                Err(error) => switch.answer(Err(error)),
            }
        }
        Ok(())
    }

    fn begin_switch(&mut self, switch: &Switch, out: &mut dyn Consumer) -> Result<()> {
        let sets = self.sets.switched(&switch.sets, switch.on)?;
        let request = self.options.request(&sets);
        if let Some(user) = &self.user {
            user.check_switchable()?;
        }
        if let Some(kernel) = &mut self.kernel {
            kernel.switch(&request, &mut self.ids, out)?;
        }
        if let Some(user) = &mut self.user {
            self.python.switch(&request);
            user.switch(request)?;
        }
        self.sets = sets;
        Ok(())
    }

    /// Sleeps, unless the keeper has something to say sooner.
    fn nap(&self, time: Duration) {
        let rest = self.user.as_ref().map_or(Duration::ZERO, |user| user.engine.least_rest());
        std::thread::sleep(rest);
        let time = time.saturating_sub(rest);
        let keeper = self.user.as_ref().and_then(|user| user.engine.interest());
        let mut keeper = keeper.map(|(socket, flags)| PollFd::from_borrowed_fd(socket, flags));
        // Everything is looked at again after any wake-up, early or not.
        let _ = rustix::event::poll(keeper.as_mut_slice(), Timespec::try_from(time).ok().as_ref());
    }
}
