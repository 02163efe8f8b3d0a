//! The patch engine's side of a session: it joins the engine to the resolver.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use anyhow::{Result, bail};
use callscope_model::{Architecture, Consumer, Ids, Item, Reason, Refusal};
use callscope_patch::{Engine, MappedObject, Notice, Scan};
use callscope_probe::Request;
use callscope_report::escape;
use callscope_sites::{Loaded, Placement};
use callscope_sys::procfs::Status;

use super::analysis::Analysis;
use super::budget::Withdrawn;
use super::progress::AnalysisBar;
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
    analysis: Analysis,
    withdrawn: Withdrawn,
    /// The probes have been checked against a whole program.
    is_checked: bool,
}

impl UserSide {
    pub fn new(engine: Engine, request: Request, decision: &Decision) -> Result<UserSide> {
        let analysis = Analysis::new(request, decision, &format!("{:?}", engine.config()))?;
        Ok(UserSide { engine, analysis, withdrawn: Withdrawn::default(), is_checked: false })
    }

    /// Waits until the keeper has left the target.
    pub fn close(mut self) -> io::Result<()> {
        let closed = self.engine.close();
        self.analysis.close_cache();
        // Freeing all that it holds would delay the end of the trace.
        std::mem::forget(self.analysis);
        closed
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
            let targets = self.analysis.resolve(&objects, &mut self.engine, out)?;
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
            self.analysis.foresee(&scan.coming, &mut self.engine);
            let mut placement = self.place(&scan, ids, out)?;
            if !self.withdrawn.is_empty() {
                let files = scan.objects.iter().map(|object| &object.elf);
                let is_withdrawn = |function: &_| self.withdrawn.has(function);
                self.engine.placer().reduce(&mut placement, files, is_withdrawn, ids);
            }
            self.engine.patch(scan, placement, ids, out)?;
            served = true;
        }
        // Before that, the objects that were inspected for an attach belong to no process yet.
        if self.is_checked && self.engine.is_settled() {
            for elf in self.engine.sweep_files() {
                self.analysis.forget(&elf);
            }
        }
        self.report_notices(out)?;
        Ok(served)
    }

    /// Where the probes go in a process: as the cache has it, or else as analysis finds.
    fn place(&mut self, scan: &Scan, ids: &mut Ids, out: &mut dyn Consumer) -> Result<Placement> {
        let objects = &scan.objects;
        let lookup = if scan.is_complete { self.analysis.lookup(objects) } else { None };
        if let Some(lookup) = &lookup
            && let Some(outcome) = self.analysis.recall(lookup, objects, &mut self.engine, ids)
        {
            self.is_checked = true;
            outcome.refusals.into_iter().try_for_each(|it| self.engine.refuse(it, out))?;
            return Ok(self.engine.placer().placement_of(outcome.objects));
        }
        let bar = AnalysisBar::new(objects.iter().filter(|it| !self.analysis.has_resolved(it)));
        let targets = self.analysis.resolve(objects, &mut self.engine, out)?;
        if scan.is_complete && !self.is_checked && !objects.is_empty() {
            bar.aside(|| self.check(objects))?;
        }
        bar.begin_planning();
        let loaded = objects.iter().zip(targets);
        let loaded = loaded.map(|(object, targets)| Loaded { elf: object.elf.clone(), targets });
        let placement = self.engine.placer().place(&loaded.collect::<Vec<_>>(), ids);
        if let Some(lookup) = lookup {
            self.analysis.remember(lookup, objects, &placement);
        }
        Ok(placement)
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
                Notice::TookRegister(name) => say(format!(
                    "the program uses {name}, which the patch engine needs; leaving it"
                )),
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
        self.analysis.switch(request)?;
        self.engine.rescan();
        Ok(())
    }

    /// Begins to take out the probes of these functions, in every process and for good.
    pub fn withdraw(&mut self, withdrawn: &Withdrawn) {
        self.withdrawn = withdrawn.clone();
        if !callscope_sites::can_reduce(Architecture::HOST) {
            self.analysis.withdraw(withdrawn);
        }
        self.engine.rescan();
    }

    /// Begins to put in force the patches of a trace that never had those functions.
    pub fn plan_afresh(&mut self) {
        log::info!("planning the patches afresh, without what is over the budget");
        self.analysis.withdraw(&self.withdrawn);
        self.engine.rescan();
    }

    /// The probes in force that have matched nothing so far.
    pub fn unmatched(&self) -> Vec<Refusal> {
        self.analysis.unmatched()
    }

    /// A probe that matches nothing is an error, unless the program could still bring in a match.
    fn check(&mut self, objects: &[MappedObject]) -> Result<()> {
        if let Some(refusal) = self.analysis.python.refusal() {
            bail!("{}", describe(refusal));
        }
        let may_come = |refusal: &Refusal| {
            let is_awaited = |object: &&MappedObject| {
                self.analysis.resolver.awaits_code_from(refusal, &object.elf, object.is_program)
            };
            self.analysis.resolver.may_yet_match(refusal)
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
