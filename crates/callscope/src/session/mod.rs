//! One run of `trace` or `record`, from finding the target to the exit status.

mod bpf;
mod opening;
mod options;
mod program;
mod running;
mod sets;
mod user;
mod watcher;

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use callscope_elf::Elf;
use callscope_model::{Consumer, Ids, Summary};
use callscope_patch::Engine;
use callscope_sys::launch::Waiting;
use callscope_sys::{procfs, signals};

use crate::{control, is_broken_pipe, say};
#[cfg(feature = "bpf")]
pub use bpf::find_landmarks;
use bpf::{BpfSide, Scope, Setup};
use opening::Opening;
use options::EngineChoice;
pub use options::Options;
use program::Program;
pub use program::{CannotRun, search_path};
use running::Running;
use user::UserSide;
use watcher::Watcher;

/// Where a session's stream goes.
pub trait Output {
    fn consumer(&mut self) -> &mut dyn Consumer;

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
    let (sets, search) = (options.sets()?, options.search()?);
    let pid = options.pid.map(process_of).transpose()?;
    let (probes_user, probes_kernel) = options.sides(&sets);
    let uprobes = probes_user && chosen_engine(options, pid)? == EngineChoice::Uprobe;
    let patched = probes_user && !uprobes;
    let program = options.command.first().map(|name| Program::find(name, patched)).transpose()?;

    let mut watcher = Watcher::new()?;
    let control = options.name.as_deref().map(control::listen).transpose()?;
    let mut output = Opening::new(open()?, options);
    let out = output.consumer();
    let engine = patched.then(|| Engine::new(options.config(), search.clone())).transpose();
    let mut user = engine
        .context("cannot start the keeper process")?
        .map(|engine| UserSide::new(engine, options.request(&sets)));
    let keeper = user.as_ref().map(|user| user.engine.keeper_pid());
    let fork = |program: &Program| Waiting::fork(&program.path, &options.command, keeper);
    let child = program.as_ref().map(fork).transpose().context("cannot fork")?;

    let scope = match (child.as_ref().zip(program.as_ref()), pid) {
        (Some((child, program)), _) => {
            Scope::Command { pid: child.pid(), program: &program.binary }
        }
        (None, Some(pid)) => Scope::Process(pid),
        (None, None) => Scope::All,
    };
    let (mut ids, request) = (Ids::default(), options.request(&sets));
    let setup = Setup {
        scope,
        request: &request,
        search: &search,
        uprobes,
        patched,
        tasks: &options.tasks,
        interrupts: options.interrupts,
        wait_when_full: !options.config().drops,
    };
    let kernel =
        (probes_kernel || uprobes).then(|| BpfSide::start(&setup, &mut ids, out)).transpose()?;
    match (&mut user, &child, pid) {
        (Some(user), Some(child), _) => {
            user.engine.launch(child.pid(), out).context("cannot trace the command")?
        }
        (Some(user), None, Some(pid)) => user.attach(pid, out)?,
        _ => {}
    }

    let child_pid = child.as_ref().map(Waiting::pid);
    if let Some((child, program)) = child.zip(program) {
        child.exec().map_err(|error| CannotRun::new(&program.path, &error))?;
    }
    (watcher.child, watcher.duration, watcher.dumps) =
        (child_pid, options.duration, options.last.is_some());
    watcher.lifeline = user.as_ref().map(|user| user.engine.lifeline()).transpose()?;
    let news = watcher.spawn();
    let mut running = Running::new(options, sets, user, kernel, ids, control, pid);
    let traced = running.follow(&mut output, &news);
    let is_held = running.holds_command() && news.status.get().is_none();
    if let Some(child) = child_pid.filter(|_| traced.is_err() && is_held) {
        // It has not reached its own code, and is not to run.
        signals::send(child, libc::SIGKILL);
    }
    let closed = running.close(traced.is_ok().then(|| output.consumer()));
    let result = traced.and(closed).and_then(|()| output.close()).map(summarise);

    // However the trace ended, the command is the user's foreground job until it ends too.
    let failure = result.err().filter(|error| !is_broken_pipe(error));
    failure.iter().for_each(|error| say(format_args!("{error:#}")));
    let status = if child_pid.is_some() { *news.status.wait() } else { 0 };
    Ok(ExitCode::from(if failure.is_some() { crate::FAILURE } else { status }))
}

/// The process that an id names, which may be that of one of its threads.
fn process_of(id: u32) -> Result<u32> {
    let pid = procfs::Status::of(id)
        .ok()
        .filter(|_| procfs::live_thread(id).is_some())
        .map(|status| status.number("Tgid"));
    pid.with_context(|| format!("cannot attach to process {id}: there is no such process"))
}

fn chosen_engine(options: &Options, pid: Option<u32>) -> Result<EngineChoice> {
    // A preempted goroutine can be inside any window, with its program counter out of sight.
    let is_go = pid.is_some_and(|pid| {
        Elf::open(format!("/proc/{pid}/exe").as_ref()).is_ok_and(|elf| elf.is_go())
    });
    match options.engine {
        Some(EngineChoice::Patch) if options.all => {
            bail!("-a cannot use the patch engine, which traces one process tree")
        }
        Some(EngineChoice::Patch) if is_go => {
            bail!("a running Go program cannot be patched safely; use --engine uprobe")
        }
        Some(engine) => Ok(engine),
        None if is_go => {
            say("a running Go program cannot be patched safely, so uprobes are used");
            Ok(EngineChoice::Uprobe)
        }
        None => Ok(if options.all { EngineChoice::Uprobe } else { EngineChoice::Patch }),
    }
}
