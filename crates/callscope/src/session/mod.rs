//! One run of `trace` or `record`, from finding the target to the exit status.

mod analysis;
mod attach;
mod bpf;
mod budget;
mod dormant;
mod opening;
mod options;
mod program;
mod progress;
mod python;
mod running;
mod scheduling;
mod sets;
mod syscalls;
mod target;
mod user;
mod watcher;

use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use callscope_model::{Consumer, Exit, Ids, Summary};
use callscope_patch::Engine;
use callscope_sched::Spans;
use callscope_sys::launch::{self, Waiting};
use callscope_sys::{procfs, signals};

use crate::{control, is_broken_pipe, say};
#[cfg(feature = "bpf")]
pub use bpf::find_landmarks;
use bpf::{BpfSide, Scope, Setup};
use opening::Opening;
use options::EngineChoice;
pub use options::Options;
pub use program::{CannotRun, search_path};
use running::Running;
use scheduling::Scheduled;
use target::Decision;
use user::UserSide;
use watcher::{Progress, Standby, Watch};

/// Where a session's stream goes.
pub trait Output {
    fn consumer(&mut self) -> &mut dyn Consumer;

    /// The probes are good, and the keeper is putting them in.
    fn begin(&mut self) -> Result<()> {
        Ok(())
    }

    /// The probes are good, and the target has been running with them since about this time. Earlier
    /// output may now be replaced.
    fn started(&mut self, _time_ns: u64) -> Result<()> {
        Ok(())
    }

    /// Writes what the flight recorder holds.
    fn dump(&mut self) -> Result<()> {
        Ok(())
    }

    fn close(self) -> Result<Summary>;
}

/// Traces the target into what `open` gives, and hands the totals to `summarise`.
pub fn run<O: Output>(
    options: &Options,
    open: impl FnOnce() -> Result<O>,
    summarise: impl FnOnce(Summary),
) -> Result<ExitCode> {
    let decision = Decision::new(options)?;
    dormant::check(&decision);
    let watcher = Standby::new().map_err(|error| crate::workers::explain("a thread", error))?;
    let control = options.name.as_deref().map(control::listen).transpose()?;
    let mut output = Opening::new(open()?, options);
    let Started { user, kernel, ids, child, attached, spans } =
        start(options, &decision, output.consumer())?;
    let mut output = Scheduled { output, spans };

    let lifeline = user.as_ref().map(|user| user.engine.lifeline()).transpose()?;
    let dumps = options.last.is_some();
    let progress = watcher.begin(Watch { child, duration: options.duration, dumps, lifeline });
    let mut running = Running::new(options, decision.sets, user, kernel, ids, control, attached);
    let traced = running.follow(&mut output, &progress);
    let is_held = running.holds_command() && progress.status.get().is_none();
    if traced.is_err()
        && is_held
        && let Some(child) = child
    {
        // It has not reached its own code, and is not to run.
        signals::send(child, libc::SIGKILL);
    }
    let left = running.leave();
    let finished = traced.and_then(|()| {
        running.finish(child.and_then(|child| exit_so_far(child, &progress)), output.consumer())?;
        let summary = output.close()?;
        let has_lost = summary.lost > 0;
        summarise(summary);
        if has_lost {
            say(options.advice_on_loss());
        }
        Ok(())
    });

    let mut has_failed = false;
    for error in [finished.err(), left.err()].into_iter().flatten() {
        if !is_broken_pipe(&error) {
            say(format_args!("{error:#}"));
            has_failed = true;
        }
    }
    // However the trace ended, the command is the user's foreground job until it ends too.
    let status = if child.is_some() { await_command(&progress) } else { 0 };
    Ok(ExitCode::from(if has_failed { crate::FAILURE } else { status }))
}

/// The engines, which hold the target.
struct Started {
    user: Option<UserSide>,
    kernel: Option<BpfSide>,
    ids: Ids,
    /// The launched command.
    child: Option<u32>,
    /// The processes that were running already.
    attached: Vec<u32>,
    spans: Option<Spans>,
}

/// Starts the engines. A command is forked before they take hold of it, and calls exec after.
fn start(options: &Options, decision: &Decision, out: &mut dyn Consumer) -> Result<Started> {
    let mut user = None;
    if decision.uses(EngineChoice::Patch) {
        rayon::spawn(callscope_keeper::prepare);
        let engine =
            Engine::new(options.config(decision.patches_syscalls), decision.search.clone());
        let engine =
            engine.map_err(|error| crate::workers::explain("the keeper process", error))?;
        let request = options.request(&decision.sets);
        user = Some(UserSide::new(engine, request, decision)?);
    }
    let mut scope = decision.pids.first().copied().map_or(Scope::All, Scope::Process);
    let mut command = None;
    if let Some(program) = &decision.program {
        let keeper = user.as_ref().map(|user| user.engine.keeper_pid());
        let fork = || Waiting::fork(&program.path, &options.command, keeper);
        let child = if options.no_aslr {
            launch::without_aslr(fork).context("cannot turn off address randomisation")?
        } else {
            fork()
        };
        let child = child.map_err(|error| crate::workers::explain("the command", error))?;
        scope = Scope::Command { pid: child.pid(), program: &program.binary };
        command = Some((child, program));
    }
    let child = command.as_ref().map(|(child, _)| child.pid());

    let mut switches = None;
    if options.sched {
        let pids: Vec<u32> = decision.pids.iter().copied().chain(child).collect();
        switches = Some(scheduling::follow(&pids)?);
    }

    let mut ids = Ids::default();
    let kernel = start_bpf(options, decision, scope, &mut ids, out)?;
    let mut attached = decision.pids.clone();
    if let Some(user) = &mut user {
        match child {
            Some(child) => user.engine.launch(child, out).context("cannot trace the command")?,
            None => attached = attach::attach(user, &decision.pids, options.children, out)?,
        }
        user.engine.begin();
    }
    let mut spans = None;
    if let Some(mut switches) = switches {
        scheduling::follow_more(&mut switches, &attached)?;
        spans = Some(Spans::new(switches, &mut ids, out)?);
    }
    if let Some((child, program)) = command {
        log::info!("running {} as process {}", program.path.display(), child.pid());
        child.exec().map_err(|error| CannotRun::new(&program.path, &error))?;
    }
    Ok(Started { user, kernel, ids, child, attached, spans })
}

fn start_bpf(
    options: &Options,
    decision: &Decision,
    scope: Scope<'_>,
    ids: &mut Ids,
    out: &mut dyn Consumer,
) -> Result<Option<BpfSide>> {
    let uprobes = decision.uses(EngineChoice::Uprobe);
    if !decision.probes_kernel && !uprobes {
        return Ok(None);
    }
    let setup = Setup {
        scope,
        request: &options.request(&decision.sets),
        search: &decision.search,
        uprobes,
        patched: decision.uses(EngineChoice::Patch),
        tasks: &options.tasks,
        interrupts: options.interrupts,
        wait_when_full: !options.config(false).drops,
        aggregation: options.aggregation,
    };
    Ok(Some(BpfSide::start(&setup, ids, out)?))
}

/// How the command has ended, unless it is still running.
fn exit_so_far(child: u32, progress: &Progress) -> Option<Exit> {
    // The watcher may be a moment behind the engines.
    if procfs::is_of_own_namespace() && procfs::live_thread(child).is_none() {
        progress.status.wait();
    }
    progress.status.get().copied()
}

/// Waits for the command to end, and gives its status as a shell would.
fn await_command(progress: &Progress) -> u8 {
    let status = *progress.status.wait();
    if progress.was_interrupted.load(Relaxed) {
        // A shell breaks off its loop or script only if Ctrl-C has killed what it was waiting for.
        signals::die_of(libc::SIGINT);
    }
    match status {
        Exit::Code(code) => code,
        Exit::Killed(signal) => 128 + signal.0,
    }
}
