//! Decides what is to be traced and by which engines, before anything is started.

use anyhow::{Context, Result, bail, ensure};
use callscope_elf::{DebugSearch, Elf};
use callscope_sys::procfs;

use super::bpf::BpfSide;
use super::options::{EngineChoice, Options};
use super::program::Program;
use super::sets::Sets;
use crate::say;

/// The options, checked against the machine.
pub struct Decision {
    pub sets: Sets,
    pub search: DebugSearch,
    /// The processes to attach to.
    pub pids: Vec<u32>,
    /// The command to launch.
    pub program: Option<Program>,
    /// `None` if no user code is probed.
    pub user_engine: Option<EngineChoice>,
    pub probes_kernel: bool,
    /// `syscall:` probes go to the patch engine, and there are no others of the kernel's.
    pub patches_syscalls: bool,
}

impl Decision {
    pub fn new(options: &Options) -> Result<Decision> {
        let sets = options.sets()?;
        let search = options.search()?;
        let (mut probes_user, mut probes_kernel) = options.sides(&sets);
        let patches_syscalls =
            probes_kernel && options.needs_only_syscalls(&sets) && prefers_patches(options);
        if patches_syscalls {
            probes_user = true;
            probes_kernel = false;
        }
        if probes_user || !options.pid.is_empty() {
            ensure!(
                procfs::is_of_own_namespace(),
                "/proc is missing or is another pid namespace's, so its ids name other processes; \
                 mount this namespace's own, as `unshare --mount-proc` does"
            );
        }
        let mut pids = Vec::new();
        for id in &options.pid {
            let pid = process_of(*id)?;
            if !pids.contains(&pid) {
                pids.push(pid);
            }
        }
        let mut user_engine = None;
        if probes_user {
            user_engine = Some(chosen_engine(options, &pids)?);
        }
        ensure!(
            user_engine != Some(EngineChoice::Uprobe) || !options.probes_python(&sets),
            "Python functions need the patch engine, so they cannot be traced with -a or uprobes"
        );
        if pids.len() > 1 || options.children {
            ensure!(
                !probes_kernel && user_engine != Some(EngineChoice::Uprobe),
                "kernel probes and uprobes follow one process, so they cannot be used with several \
                 -p or with --children; use -a with --comm, --uid or --cgroup"
            );
        }
        ensure!(
            options.budget.is_none() || user_engine == Some(EngineChoice::Patch),
            "--budget takes out only the patch engine's probes, and this trace has none"
        );
        let mut program = None;
        if let Some(name) = options.command.first() {
            program = Some(Program::find(name, user_engine == Some(EngineChoice::Patch))?);
        }
        Ok(Decision { sets, search, pids, program, user_engine, probes_kernel, patches_syscalls })
    }

    pub fn uses(&self, engine: EngineChoice) -> bool {
        self.user_engine == Some(engine)
    }
}

/// The kernel sees every system call, so the patch engine takes them only if it is asked to, or
/// if the BPF engine cannot.
fn prefers_patches(options: &Options) -> bool {
    if options.all || options.pid.iter().copied().any(is_go) {
        return false;
    }
    match options.engine {
        Some(engine) => engine == EngineChoice::Patch,
        None => options.pid.len() > 1 || options.children || !BpfSide::is_available(),
    }
}

/// The process that an id names, which may be that of one of its threads.
fn process_of(id: u32) -> Result<u32> {
    let status = procfs::live_thread(id).and_then(|_| procfs::Status::of(id).ok());
    status
        .map(|status| status.number("Tgid"))
        .with_context(|| format!("cannot attach to process {id}: there is no such process"))
}

/// A running Go program cannot be patched. A preempted goroutine can be inside any window, with its
/// program counter out of sight.
pub fn is_go(pid: u32) -> bool {
    Elf::open(format!("/proc/{pid}/exe").as_ref()).is_ok_and(|elf| elf.is_go())
}

fn chosen_engine(options: &Options, pids: &[u32]) -> Result<EngineChoice> {
    let is_go = pids.iter().copied().any(is_go);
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
