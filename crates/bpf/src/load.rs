//! Loads the programs that a trace needs, and no others, since each takes time to verify.

use std::cell::RefCell;
use std::ffi::{CStr, OsStr};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use libbpf_rs::{MapCore, MapHandle, ObjectBuilder, OpenObject, PrintLevel, ProgramAttachType};
use rustc_hash::FxHashMap;
use zerocopy::IntoBytes;

use crate::abi::{Adopt, Config, Interrupts};
use crate::janitor::Janitor;
use crate::support::Functions;
use crate::{Error, Missing, ProbeKind, Support, sys};

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/engine.bpf.o"));

/// The programs of `engine.bpf.c`, in the order in which their hooks are attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Program {
    TaskFreed,
    TaskExiting,
    TaskExeced,
    TaskForked,
    ModuleFreed,
    ModuleLoaded,
    LeftKernel,
    SysExit,
    SysEnter,
    Session,
    KprobeMulti,
    Kprobe,
    Tracepoint,
    Uprobe,
    KprobeSkips,
    TracepointSkips,
    SetOnTrial,
}

impl Program {
    /// The programs that a kind of probe needs.
    pub fn for_kind(kind: ProbeKind, support: &Support) -> Result<&'static [Program], Missing> {
        Ok(match kind {
            ProbeKind::Function => {
                support.kprobes()?;
                match support.functions {
                    Functions::Session => &[Program::Session],
                    Functions::Multi => &[Program::KprobeMulti, Program::LeftKernel],
                    Functions::Single => &[Program::Kprobe, Program::LeftKernel],
                }
            }
            ProbeKind::Instruction => {
                support.kprobes()?;
                &[Program::Kprobe]
            }
            ProbeKind::Awaited => {
                support.kprobes()?;
                &[Program::Kprobe, Program::LeftKernel, Program::ModuleFreed, Program::ModuleLoaded]
            }
            ProbeKind::Syscall => &[Program::SysEnter, Program::SysExit],
            ProbeKind::Tracepoint => &[Program::Tracepoint],
            ProbeKind::Uprobe => {
                support.uprobes()?;
                &[Program::Uprobe]
            }
        })
    }

    /// The program that counts how often an interrupt passes this one unseen.
    fn skip_counter(self) -> Option<Program> {
        match self {
            Program::Kprobe => Some(Program::KprobeSkips),
            Program::Tracepoint => Some(Program::TracepointSkips),
            _ => None,
        }
    }

    /// What every trace needs.
    const ALWAYS: [Program; 5] = [
        Program::TaskFreed,
        Program::TaskExiting,
        Program::TaskExeced,
        Program::TaskForked,
        Program::SetOnTrial,
    ];

    /// Its name in C, and the raw tracepoint to which it is attached once loaded.
    fn description(self) -> (&'static str, Option<&'static CStr>) {
        match self {
            Program::TaskFreed => ("task_freed", Some(c"sched_process_free")),
            Program::TaskExiting => ("task_exiting", Some(c"sched_process_exit")),
            Program::TaskExeced => ("task_execed", Some(c"sched_process_exec")),
            Program::TaskForked => ("task_forked", Some(c"sched_process_fork")),
            Program::ModuleFreed => ("module_freed", Some(c"module_free")),
            Program::ModuleLoaded => ("module_loaded", Some(c"module_load")),
            Program::LeftKernel => ("left_kernel", Some(c"sys_exit")),
            Program::SysExit => ("sys_exit", Some(c"sys_exit")),
            Program::SysEnter => ("sys_enter", Some(c"sys_enter")),
            Program::Session => ("session", None),
            Program::KprobeMulti => ("kprobe_multi", None),
            Program::Kprobe => ("kprobe_single", None),
            Program::Tracepoint => ("trace_event", None),
            Program::Uprobe => ("user_probe", None),
            Program::KprobeSkips => ("kprobe_skips", None),
            Program::TracepointSkips => ("tracepoint_skips", None),
            Program::SetOnTrial => ("set_on_trial", None),
        }
    }
}

/// The programs in the kernel, and the maps that they share.
pub struct Loaded {
    pub support: Support,
    /// For the programs that are loaded from now on.
    pub config: Config,
    hooks: Vec<OwnedFd>,
    programs: FxHashMap<Program, OwnedFd>,
    maps: Vec<MapHandle>,
    /// It is started when it is first needed.
    janitor: RefCell<Option<Janitor>>,
}

impl Loaded {
    pub fn new(
        support: Support,
        config: Config,
        programs: impl IntoIterator<Item = Program>,
    ) -> Result<Loaded, Error> {
        let log: libbpf_rs::PrintCallback = |_, text| eprint!("{text}");
        let wants_log = std::env::var_os("CALLSCOPE_BPF_LOG").is_some();
        libbpf_rs::set_print(wants_log.then_some((PrintLevel::Info, log)));

        let mut loaded = Loaded {
            support,
            config,
            hooks: Vec::new(),
            programs: FxHashMap::default(),
            maps: Vec::new(),
            janitor: RefCell::default(),
        };
        loaded.require(programs.into_iter().chain(Program::ALWAYS))?;
        Ok(loaded)
    }

    /// Loads those of `programs` that are not loaded yet.
    pub fn require(&mut self, programs: impl IntoIterator<Item = Program>) -> Result<(), Error> {
        let mut new = Vec::new();
        for program in programs {
            new.push(program);
            if self.sees_interrupts() {
                new.extend(program.skip_counter());
            }
        }
        new.retain(|program| !self.programs.contains_key(program));
        new.sort_unstable();
        new.dedup();
        if new.is_empty() {
            return Ok(());
        }
        log::info!("loading the BPF programs {new:?}");
        let object = self.open(&new).and_then(OpenObject::load).map_err(Error::Rejected)?;
        if self.maps.is_empty() {
            // Sections such as .rodata are private to each load.
            let shared = object.maps().filter(|map| !map.name().as_encoded_bytes().contains(&b'.'));
            let handles: Result<_, _> = shared.map(|map| MapHandle::try_from(&map)).collect();
            self.maps = handles.map_err(Error::system("keep a BPF map"))?;
        }
        for program in new {
            let (name, hook) = program.description();
            let found = object.progs().find(|found| found.name() == name);
            let found = found.expect("engine.bpf.c defines every program");
            if let Some(hook) = hook {
                let link = sys::raw_tracepoint(found.as_fd(), hook);
                self.hooks.push(link.map_err(Error::system("attach to a raw tracepoint"))?);
            }
            let descriptor = found.as_fd().try_clone_to_owned();
            self.programs.insert(program, descriptor.map_err(Error::system("keep a BPF program"))?);
        }
        Ok(())
    }

    fn open(&self, programs: &[Program]) -> libbpf_rs::Result<OpenObject> {
        let mut object = ObjectBuilder::default().name("callscope")?.open_memory(OBJECT)?;
        for mut program in object.progs_mut() {
            let wanted = programs.iter().find(|wanted| program.name() == wanted.description().0);
            program.set_autoload(wanted.is_some());
            if wanted == Some(&Program::Uprobe) && self.support.uprobe_multi {
                program.set_attach_type(ProgramAttachType::TraceUprobeMulti);
            }
        }
        for mut map in object.maps_mut() {
            if let Some(existing) = self.maps.iter().find(|existing| existing.name() == map.name())
            {
                map.reuse_fd(existing.as_fd())?;
            } else if map.name() == "runs" {
                map.set_max_entries(self.config.runs)?;
            } else if self.is_unused(map.name()) {
                map.set_max_entries(1)?;
            } else if map.name() == ".rodata.config" {
                map.set_initial_value(self.config.as_bytes())?;
            }
        }
        Ok(object)
    }

    /// Whether this trace has no use for one of the large maps.
    fn is_unused(&self, map: &OsStr) -> bool {
        match map.to_str() {
            Some("kprobe_runs") => !self.sees_interrupts(),
            Some("tallies" | "tally_rows" | "open_calls") => self.config.tally == 0,
            _ => false,
        }
    }

    /// Panics unless it has been required.
    pub fn program(&self, program: Program) -> BorrowedFd<'_> {
        self.programs[&program].as_fd()
    }

    pub fn map(&self, name: &str) -> &MapHandle {
        self.maps.iter().find(|map| map.name() == name).expect("the programs define every map")
    }

    pub fn with_janitor<T>(
        &self,
        work: impl FnOnce(&mut Janitor) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut slot = self.janitor.borrow_mut();
        match &mut *slot {
            Some(janitor) => work(janitor),
            None => work(slot.insert(Janitor::spawn()?)),
        }
    }

    /// Whether what interrupts do is part of the trace.
    pub fn sees_interrupts(&self) -> bool {
        self.config.interrupts != Interrupts::LeftOut as u8
    }

    /// Whether every task is traced, so that whatever the kernel skips is this trace's loss.
    pub fn follows_every_task(&self) -> bool {
        self.config.adopt == Adopt::AllOthers as u8 && self.config.filtered == 0
    }

    /// The records, of any task, missed because an interrupt reached a probe in a multi link while
    /// a program was running on its CPU. Kernels report that since 6.7.
    pub fn missed_in_interrupts(&self) -> io::Result<u64> {
        if !self.sees_interrupts() {
            return Ok(0);
        }
        // Since return hooks moved to the shadow stack, a session that misses an entry sets none,
        // so that the return is lost without a miss of its own.
        let records_per_miss = if self.config.shadow_stack != 0 { 2 } else { 1 };
        let in_sessions = self.missed_runs(|program| program == Program::Session)?;
        Ok(records_per_miss * in_sessions
            + self.missed_runs(|program| program == Program::KprobeMulti)?)
    }

    /// How often a task passed a raw tracepoint while another was preempted inside its program on
    /// the same CPU. Recent kernels allow that, and then skip the program.
    pub fn missed_by_preemption(&self) -> io::Result<u64> {
        // That one records no event, and what it would have noticed shows at the next probe.
        self.missed_runs(|program| {
            program != Program::LeftKernel && program.description().1.is_some()
        })
    }

    fn missed_runs(&self, is_counted: impl Fn(Program) -> bool) -> io::Result<u64> {
        let counted = self.programs.iter().filter(|(program, _)| is_counted(**program));
        counted.map(|(_, descriptor)| sys::missed_runs(descriptor.as_fd())).sum()
    }
}
