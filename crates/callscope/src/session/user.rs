//! The patch engine's side of a session: it joins the engine to the resolver.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::sync::Arc;

use anyhow::{Result, bail};
use callscope_elf::Elf;
use callscope_model::{Consumer, Ids, Item, Reason, Refusal, Target};
use callscope_patch::{Engine, MappedObject, Notice};
use callscope_probe::{Request, Resolution, Resolver};
use callscope_report::escape;
use callscope_sys::procfs::Status;

use super::budget::Withdrawn;
use super::python;
use super::syscalls::Syscalls;
use super::target::Decision;
use crate::say;

/// A program that can call one of these may yet run code that is not there at its start.
#[rustfmt::skip]
const LOADS_CODE: [&str; 17] = [
    "dlopen", "dlmopen", "execl", "execle", "execlp", "execv", "execve", "execveat", "execvp", "execvpe",
    "fexecve", "posix_spawn", "posix_spawnp", "popen", "system", "syscall.forkExec", "syscall.Exec",
];

pub struct UserSide {
    pub engine: Engine,
    resolver: Resolver,
    /// `None` if any `syscall:` probes are the BPF engine's.
    syscalls: Option<Syscalls>,
    python: callscope_python::Resolver,
    is_jit_asked_for: bool,
    has_mentioned_python: bool,
    /// By the file's address, which the engine keeps alive, and by whether it is the program.
    targets: HashMap<(*const Elf, bool), Arc<[Target]>>,
    /// The probes have been checked against a whole program.
    is_checked: bool,
    withdrawn: Withdrawn,
}

impl UserSide {
    pub fn new(engine: Engine, request: Request, decision: &Decision) -> Result<UserSide> {
        let is_jit_asked_for = python::is_jit_asked_for(&decision.pids);
        Ok(UserSide {
            engine,
            syscalls: decision.patches_syscalls.then(|| Syscalls::resolve(&request)).transpose()?,
            python: callscope_python::Resolver::new(&request, is_jit_asked_for),
            is_jit_asked_for,
            // A set that is switched off may have such probes.
            has_mentioned_python: request.has_sets,
            resolver: resolver_for(request),
            targets: HashMap::new(),
            is_checked: false,
            withdrawn: Withdrawn::default(),
        })
    }

    /// Waits until the keeper has left the target.
    pub fn close(self) -> io::Result<()> {
        // With these gone, the engine holds the targets alone, and frees them in the background.
        drop(self.targets);
        self.engine.close()
    }

    pub fn is_checked(&self) -> bool {
        self.is_checked
    }

    /// Does all the analysis that it can before any of these processes is touched. Returns those
    /// that cannot be patched, each with the reason.
    pub fn examine(
        &mut self,
        pids: &[u32],
        out: &mut dyn Consumer,
    ) -> Result<HashMap<u32, String>> {
        let mut unfit = HashMap::new();
        let mut all_objects = Vec::new();
        for pid in pids {
            // If it cannot be inspected, or is being traced already, the keeper says why.
            let is_free = Status::of(*pid).is_ok_and(|status| status.number("TracerPid") == 0);
            let objects = match self.engine.inspect(*pid) {
                Ok(objects) if is_free => objects,
                _ => continue,
            };
            let targets = self.resolve(&objects, out)?;
            let probed = objects.iter().zip(targets).filter(|(_, targets)| !targets.is_empty());
            if let Some((object, at)) = Engine::find_modified(*pid, probed.map(|(it, _)| it)) {
                let path = object.elf.path().display();
                unfit.insert(*pid, format!("its code differs from {path} at {at:#x}"));
            }
            all_objects.extend(objects);
        }
        if !all_objects.is_empty() && !self.is_checked {
            self.check(&all_objects)?;
        }
        Ok(unfit)
    }

    /// Patches the processes that need it, and reports what the engine has met. Returns whether
    /// there were any.
    pub fn serve(&mut self, ids: &mut Ids, out: &mut dyn Consumer) -> Result<bool> {
        let mut served = false;
        while let Some(scan) = self.engine.next_scan() {
            self.foresee(&scan.coming);
            let targets = self.resolve(&scan.objects, out)?;
            if scan.is_complete && !self.is_checked && !scan.objects.is_empty() {
                self.check(&scan.objects)?;
            }
            self.engine.patch(scan, targets, ids, out)?;
            served = true;
        }
        // Before that, the objects that were inspected for an attach belong to no process yet.
        if self.is_checked && self.engine.is_settled() {
            for elf in self.engine.sweep_files() {
                self.targets.remove(&(Arc::as_ptr(&elf), false));
                self.targets.remove(&(Arc::as_ptr(&elf), true));
                self.resolver.forget(&elf);
            }
        }
        self.report_notices(out)?;
        Ok(served)
    }

    fn report_notices(&mut self, out: &mut dyn Consumer) -> Result<()> {
        for notice in self.engine.take_notices() {
            match notice {
                Notice::Untraced { program, why } if !self.is_checked => {
                    bail!("cannot trace {}: {why}", escape(&program))
                }
                Notice::Untraced { program, why } => {
                    let refusal = Refusal {
                        function: "*".to_owned(),
                        message: format!("{program} ran untraced: {why}"),
                        object: program,
                        reason: Reason::Unsupported,
                        remedy: "trace it by itself, as root".to_owned(),
                    };
                    out.accept(Item::Skipped(Arc::new(refusal)))?;
                }
                Notice::TookRegister => say(
                    "the program uses the GS register, which the patch engine needs; leaving it",
                ),
                Notice::KeeperDied => {
                    say("the keeper process was killed; the program runs on, untraced")
                }
            }
        }
        Ok(())
    }

    pub fn check_switchable(&self) -> Result<()> {
        if self.engine.runs_go() {
            bail!(
                "a running Go program's code cannot be changed safely; start the trace with --engine uprobe"
            );
        }
        Ok(())
    }

    /// Begins to put other probes in force. They are once the engine is settled.
    pub fn switch(&mut self, request: Request) -> Result<()> {
        if let Some(syscalls) = &mut self.syscalls {
            *syscalls = Syscalls::resolve(&request)?;
        }
        self.python = callscope_python::Resolver::new(&request, self.is_jit_asked_for);
        self.resolver = resolver_for(request);
        self.targets.clear();
        self.engine.rescan();
        Ok(())
    }

    /// Begins to take out the probes of these functions, in every process and for good.
    pub fn withdraw(&mut self, withdrawn: &Withdrawn) {
        for targets in self.targets.values_mut() {
            if targets.iter().any(|target| withdrawn.includes(target)) {
                *targets = targets.iter().filter(|it| !withdrawn.includes(it)).cloned().collect();
            }
        }
        self.withdrawn = withdrawn.clone();
        self.engine.rescan();
    }

    /// The probes in force that have matched nothing so far.
    pub fn unmatched(&self) -> Vec<Refusal> {
        [self.resolver.unmatched(), self.python.unmatched()].concat()
    }

    fn foresee(&mut self, objects: &[MappedObject]) {
        for object in objects {
            self.engine.foresee(object, self.resolver.takes_all_of(&object.elf, object.is_program));
        }
    }

    fn resolve(
        &mut self,
        objects: &[MappedObject],
        out: &mut dyn Consumer,
    ) -> Result<Vec<Arc<[Target]>>> {
        let key = |object: &MappedObject| (Arc::as_ptr(&object.elf), object.is_program);
        self.foresee(objects);
        for object in objects {
            if let Entry::Vacant(entry) = self.targets.entry(key(object)) {
                let Resolution { mut targets, mut refusals } =
                    self.resolver.resolve(&object.elf, object.is_program);
                if let Some(syscalls) = &mut self.syscalls {
                    targets.extend_from_slice(&syscalls.targets);
                    refusals.append(&mut syscalls.refusals);
                }
                if self.python.has_probes() {
                    let interpreted = self.python.resolve(&object.elf);
                    targets.extend(interpreted.targets);
                    refusals.extend(interpreted.refusals);
                } else if !self.has_mentioned_python && object.elf.is_cpython() {
                    self.has_mentioned_python = true;
                    python::mention(&object.elf);
                }
                targets.retain(|target| !self.withdrawn.includes(target));
                entry.insert(targets.into());
                refusals.into_iter().try_for_each(|refusal| self.engine.refuse(refusal, out))?;
            }
        }
        Ok(objects.iter().map(|object| self.targets[&key(object)].clone()).collect())
    }

    /// A probe that matches nothing is an error, unless the program could still bring in a match.
    fn check(&mut self, objects: &[MappedObject]) -> Result<()> {
        if let Some(refusal) = self.python.refusal() {
            bail!("{}", describe(refusal));
        }
        let may_come = |refusal: &Refusal| {
            let is_awaited = |object: &&MappedObject| {
                self.resolver.awaits_code_from(refusal, &object.elf, object.is_program)
            };
            self.resolver.may_yet_match(refusal)
                && objects.iter().filter(is_awaited).any(can_load_code)
        };
        let (later, never): (Vec<_>, Vec<_>) = self.unmatched().into_iter().partition(may_come);
        if !never.is_empty() {
            bail!("{}", never.iter().map(describe).collect::<Vec<_>>().join("\ncallscope: "));
        }
        for refusal in later {
            say(format_args!(
                "warning: {}; the program may load or run it later",
                describe(&refusal)
            ));
        }
        self.is_checked = true;
        Ok(())
    }
}

fn resolver_for(request: Request) -> Resolver {
    Resolver::new(Request { vector_registers: true, ..request })
}

fn can_load_code(MappedObject { elf, is_program, .. }: &MappedObject) -> bool {
    let is_static = *is_program && (elf.interpreter().is_none() || elf.is_go());
    // The C library always brings dlopen into a static program, so that one is no evidence.
    let defines = |name: &&str| {
        is_static && !name.starts_with("dl") && elf.symbols_named(name).next().is_some()
    };
    elf.imports().iter().any(|import| LOADS_CODE.contains(&import.name.as_str()))
        || LOADS_CODE.iter().any(defines)
}

pub fn describe(refusal: &Refusal) -> String {
    let remedy =
        if refusal.remedy.is_empty() { String::new() } else { format!("; {}", refusal.remedy) };
    escape(&format!("{}{remedy} [{}]", refusal.message, refusal.reason.word())).into_owned()
}
