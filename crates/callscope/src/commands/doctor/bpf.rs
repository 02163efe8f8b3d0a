//! The checks of the BPF engine. Each kind of probe is tried on a call whose answer is known.

use std::io;

use callscope_bpf::{Engine, Error, Missing, Needs, Options, ProbeKind, Support};
use callscope_elf::DebugSearch;
use callscope_kernel::Kernel;
use callscope_model::{Consumer, Ids, Item};

use super::Check;
use crate::session::find_landmarks;

/// Each check's name, the kind of probe that it tries, and what is so if that passes.
const TRIALS: [(&str, ProbeKind, &str); 6] = [
    ("syscalls", ProbeKind::Syscall, "syscall: probes work"),
    ("tracepoints", ProbeKind::Tracepoint, "tracepoint: probes work"),
    ("kprobes", ProbeKind::Function, "kernel: probes work"),
    ("kernel-lines", ProbeKind::Instruction, "probes on kernel lines and offsets work"),
    ("kernel-modules", ProbeKind::Awaited, "probes that wait for a module work"),
    ("uprobes", ProbeKind::Uprobe, "--engine uprobe works"),
];

/// An engine that traces nothing has nothing to say.
struct Discard;

impl Consumer for Discard {
    fn accept(&mut self, _: Item<'_>) -> io::Result<()> {
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn checks() -> Vec<Check> {
    let start = |support| {
        let options = Options::for_no_task();
        let needs = Needs::default();
        Engine::start(support, &options, &needs, &mut Ids::default(), &mut Discard)
    };
    let mut engine = match Support::detect().map_err(Error::from).and_then(start) {
        Ok(engine) => engine,
        Err(error) => {
            let error = anyhow::Error::from(error);
            let names = ["bpf"].into_iter().chain(TRIALS.map(|(name, ..)| name));
            return names.map(|name| failure(name, &error)).collect();
        }
    };
    let kernel = Kernel::running(&DebugSearch::default());
    let mut checks = vec![Check::works("bpf", "callscope's BPF programs can be loaded")];
    for (name, kind, works) in TRIALS {
        checks.push(match try_kind(&mut engine, &kernel, kind) {
            Ok(()) if kind == ProbeKind::Function => {
                Check::works(name, &functions(&mut engine, works))
            }
            Ok(()) => Check::works(name, &format!("{works}, as tried on a known call")),
            Err(error) => failure(name, &error),
        });
    }
    let support = engine.support();
    let kprobe_remedy = "boot a kernel built with CONFIG_FPROBE";
    checks.push(multi_links("kprobe-multi", support.has_multi_kprobes(), kprobe_remedy));
    checks.push(multi_links(
        "uprobe-multi",
        support.has_multi_uprobes(),
        "boot Linux 6.10 or later",
    ));
    checks
}

fn try_kind(engine: &mut Engine, kernel: &Kernel, kind: ProbeKind) -> anyhow::Result<()> {
    if matches!(kind, ProbeKind::Function | ProbeKind::Instruction | ProbeKind::Awaited) {
        engine.support().kprobes()?;
    }
    let mut needs = Needs { kinds: [kind].into(), ..Needs::default() };
    find_landmarks(kernel, &mut needs)?;
    Ok(engine.prepare(&needs)?)
}

/// How functions are probed, and what that leaves out.
fn functions(engine: &mut Engine, works: &str) -> String {
    let links = engine.support().function_links();
    let mut parts = vec![format!("{works} through {links}, as tried on a known call")];
    parts.extend(engine.take_workarounds());
    if !engine.gives_functions_all_registers() {
        parts.push("they see only the registers of arguments and results".to_owned());
    }
    parts.join("; ")
}

fn failure(name: &'static str, error: &anyhow::Error) -> Check {
    let missing = match error.downcast_ref() {
        Some(Error::Missing(missing)) => Some(missing),
        Some(Error::FailedTrial { kind, fault }) => {
            let problem = format!("{kind} cannot be trusted: tried on a known call, {fault}");
            return Check::lacks(name, &problem, "use a newer callscope, or another kernel");
        }
        _ => error.downcast_ref::<Missing>(),
    };
    if let Some(missing) = missing {
        return Check::lacks(name, missing.problem(), missing.remedy());
    }
    match error.downcast_ref::<callscope_kernel::Error>() {
        Some(error) => Check::lacks(name, &error.message, &error.remedy),
        None => Check::lacks(name, &format!("{error:#}"), "run `callscope -v doctor` to see more"),
    }
}

fn multi_links(name: &'static str, present: bool, remedy: &str) -> Check {
    if present {
        return Check::works(name, "multi links attach thousands of probes at once");
    }
    Check::lacks(name, "no multi links, so wide patterns are slow or refused", remedy)
}
