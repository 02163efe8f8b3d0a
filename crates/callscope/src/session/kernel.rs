//! The BPF side of a session: kernel probes, syscalls, tracepoints and uprobes.

use std::path::Path;

use anyhow::{Result, bail};
use callscope_elf::DebugSearch;
use callscope_model::{Consumer, Ids, Inbox};
use callscope_probe::Request;

/// Whose events are wanted.
pub enum Scope<'a> {
    /// A child that has been forked and waits to exec `program`, and all that it starts.
    Command { pid: u32, program: &'a Path },
    Process(u32),
    All,
}

pub struct Setup<'a> {
    pub scope: Scope<'a>,
    pub request: &'a Request,
    pub search: &'a DebugSearch,
    /// The request's user probes are this side's to place, as uprobes.
    pub uprobes: bool,
    /// The patch engine follows the same threads and reports their names and ends. Records then go
    /// to the inbox, and user triggers gate them through each thread's block.
    pub patched: bool,
    /// Processes of callscope itself.
    pub own_pids: &'a [u32],
}

pub struct KernelSide;

impl KernelSide {
    /// Resolves and attaches. Fails if a probe matches nothing and never can.
    pub fn start(_: &Setup<'_>, _: &mut Ids, _: &mut dyn Consumer) -> Result<KernelSide> {
        bail!("this build has no BPF engine")
    }

    /// Passes on what has happened, without blocking. Returns whether there was anything.
    pub fn poll(&mut self, _: &mut Inbox, _: &mut Ids, _: &mut dyn Consumer) -> Result<bool> {
        Ok(false)
    }

    /// Puts another set of probes in force.
    pub fn switch(&mut self, _: &Request, _: &mut Ids, _: &mut dyn Consumer) -> Result<()> {
        Ok(())
    }

    /// Stops recording and passes on what is left, losses too. Returns the functions probed.
    pub fn finish(self, _: &mut Inbox, _: &mut Ids, _: &mut dyn Consumer) -> Result<u64> {
        Ok(0)
    }
}
