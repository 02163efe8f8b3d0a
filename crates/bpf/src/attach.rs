//! Puts programs on places, by whatever means the kernel has.

use std::ffi::{CStr, CString};
use std::ops::AddAssign;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::{io, thread};

use callscope_model::Address;
use libbpf_sys as bpf;

use crate::load::{Loaded, Program};
use crate::skips::Skips;
use crate::support::Functions;
use crate::sys::{self, PerfTarget};
use crate::{ProbeKind, Support};

/// How many calls of probed functions can be open at once on the whole machine, at the least.
const RETURN_HOOKS: usize = 16384;
/// The part of a function's cookie that leads to its entry's sites.
const ENTRY_HALF: u64 = u32::MAX as u64;
/// Closing a link is mostly waiting for RCU grace periods, some of which threads can share.
const CLOSING_THREADS: usize = 16;
/// So many single kprobes take a noticeable time to place or remove.
pub const MANY_KPROBES: usize = 20;

/// A file with uprobes in it.
#[derive(Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct UserFile {
    pub path: CString,
    /// The one process that gets breakpoints, if not all do.
    pub pid: Option<u32>,
}

/// Where a program can run.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Spot {
    /// The entry and the return of the kernel function at this address.
    Function(Address),
    /// A kernel instruction.
    Instruction(Address),
    /// As `Function`, at `[MODULE:]SYMBOL[+OFFSET]`, whenever the kernel has that.
    NamedFunction(Box<str>),
    /// As `Instruction`, in the same way.
    NamedInstruction(Box<str>),
    Syscall(u32),
    /// By its id and its name.
    Tracepoint(u32, CString),
    /// An instruction at this offset in a file, and the offset of its semaphore or zero.
    User(Arc<UserFile>, u64, u64),
}

impl Spot {
    pub fn kind(&self) -> ProbeKind {
        match self {
            Spot::Function(_) => ProbeKind::Function,
            Spot::Instruction(_) => ProbeKind::Instruction,
            Spot::NamedFunction(_) | Spot::NamedInstruction(_) => ProbeKind::Awaited,
            Spot::Syscall(_) => ProbeKind::Syscall,
            Spot::Tracepoint(..) => ProbeKind::Tracepoint,
            Spot::User(..) => ProbeKind::Uprobe,
        }
    }

    fn shares_link_with(&self, other: &Spot, support: &Support) -> bool {
        match (self, other) {
            (Spot::Function(_), Spot::Function(_)) => support.has_multi_kprobes(),
            (Spot::User(one, ..), Spot::User(other, ..)) => support.uprobe_multi && one == other,
            _ => false,
        }
    }

    fn semaphore(&self) -> u64 {
        if let Spot::User(_, _, semaphore) = self { *semaphore } else { 0 }
    }

    fn number(&self) -> u64 {
        match *self {
            Spot::Function(address) | Spot::Instruction(address) => address.0,
            Spot::User(_, offset, _) => offset,
            Spot::NamedFunction(_) | Spot::NamedInstruction(_) => 0,
            Spot::Syscall(number) | Spot::Tracepoint(number, _) => number.into(),
        }
    }
}

/// Links that stand or fall together, and the spots that they reach.
pub struct Attachment {
    pub spots: Vec<Spot>,
    pub links: Vec<OwnedFd>,
    /// The reading from which skipped hits count, if these are single kprobes that interrupts reach.
    skips_at_start: Option<Skips>,
}

impl Attachment {
    fn new(spots: Vec<Spot>, links: Vec<OwnedFd>) -> Attachment {
        Attachment { spots, links, skips_at_start: None }
    }

    pub fn is_single_kprobe(&self, support: &Support) -> bool {
        match self.spots[0].kind() {
            ProbeKind::Function => support.functions == Functions::Single,
            kind => matches!(kind, ProbeKind::Instruction | ProbeKind::Awaited),
        }
    }

    /// Starts to count what the kernel skips. Until its sites are enabled, that is no loss.
    pub fn start_counting(&mut self, loaded: &Loaded) -> io::Result<()> {
        if self.is_single_kprobe(&loaded.support) && loaded.sees_interrupts() {
            self.skips_at_start = Some(Skips::read(loaded, &self.links)?);
        }
        Ok(())
    }

    /// What the kernel lost without running a program, so that nothing else shows it.
    pub fn missed(&self, loaded: &Loaded) -> io::Result<Missed> {
        let mut missed = Missed::default();
        if let Some(start) = self.skips_at_start {
            missed.records = Skips::read(loaded, &self.links)?.since(start);
        } else if self.spots[0].kind() == ProbeKind::Function
            && loaded.support.functions == Functions::Session
        {
            // With no return hook left, a session skips the entry too.
            missed.calls_without_hook = sys::missed_calls(self.links[0].as_fd())?;
        }
        Ok(missed)
    }
}

/// What the kernel skipped at the probes of some links.
#[derive(Clone, Copy, Default)]
pub struct Missed {
    /// Entries, returns and hits that arrived while another probe was running.
    pub records: u64,
    pub calls_without_hook: u64,
}

impl AddAssign for Missed {
    fn add_assign(&mut self, more: Missed) {
        self.records += more.records;
        self.calls_without_hook += more.calls_without_hook;
    }
}

pub fn detach(attachments: Vec<Attachment>) {
    close_together(attachments.into_iter().flat_map(|each| each.links).collect());
}

pub fn close_together(mut links: Vec<OwnedFd>) {
    let share = links.len().div_ceil(CLOSING_THREADS);
    thread::scope(|scope| {
        while links.len() > share {
            let theirs = links.split_off(links.len() - share);
            // If no thread can be had, dropping the closure closes them here.
            if let Err(error) = thread::Builder::new().spawn_scoped(scope, || drop(theirs)) {
                log::info!("closing links without a thread of their own: {error}");
            }
        }
        drop(links);
    });
}

#[derive(Default)]
pub struct Attached {
    pub attachments: Vec<Attachment>,
    pub failures: Vec<(Spot, io::Error)>,
}

pub struct Attacher<'a> {
    pub loaded: &'a Loaded,
    /// Multi links take their return hooks from a pool, which is to be made large enough for calls
    /// that block. Listing an address twice only enlarges that pool.
    pub pads_pools: bool,
}

impl Attacher<'_> {
    /// Attaches to spots, each with its cookie. Their programs must be loaded.
    pub fn attach(&self, mut spots: Vec<(Spot, u64)>) -> Attached {
        spots.sort_unstable();
        let mut attached = Attached::default();
        for (spot, link) in self.link_instructions_together(&mut spots) {
            match link {
                Ok(link) => attached.attachments.push(Attachment::new(vec![spot], vec![link])),
                Err(error) => attached.failures.push((spot, error)),
            }
        }
        for batch in spots.chunk_by(|a, b| a.0.shares_link_with(&b.0, &self.loaded.support)) {
            self.bisect(batch, &mut attached);
        }
        attached
    }

    /// If many of `spots` are instructions, takes out and links those that tracefs accepts.
    ///
    /// Soon after a kprobe is turned on, the kernel makes it a jump, and holds up all other kprobes
    /// for an RCU grace period. Tracefs can do the slow part, which is to check a kprobe, while it is
    /// still off. So all are defined first, and then turned on within a few grace periods.
    fn link_instructions_together(
        &self,
        spots: &mut Vec<(Spot, u64)>,
    ) -> Vec<(Spot, io::Result<OwnedFd>)> {
        let place_of = |spot: &Spot| match spot {
            Spot::Instruction(address) => Some(format!("{:#x}", address.0)),
            Spot::NamedInstruction(place) => Some(place.to_string()),
            _ => None,
        };
        if spots.iter().filter_map(|(spot, _)| place_of(spot)).count() < MANY_KPROBES {
            return Vec::new();
        }
        let mut defined = Vec::new();
        spots.retain(|(spot, cookie)| {
            let id = place_of(spot).and_then(|place| self.define(&place, false).ok());
            defined.extend(id.map(|id| (spot.clone(), id, *cookie)));
            id.is_none()
        });
        defined
            .into_iter()
            .map(|(spot, id, cookie)| (spot, self.link_defined(id, cookie)))
            .collect()
    }

    /// One bad address fails a whole link, and the kernel does not say which.
    fn bisect(&self, batch: &[(Spot, u64)], attached: &mut Attached) {
        match (self.link(batch), batch) {
            (Ok(links), _) => {
                let spots = batch.iter().map(|(spot, _)| spot.clone()).collect();
                attached.attachments.push(Attachment::new(spots, links));
            }
            (Err(error), [(spot, _)]) => attached.failures.push((spot.clone(), error)),
            (Err(_), _) => {
                let (left, right) = batch.split_at(batch.len() / 2);
                self.bisect(left, attached);
                self.bisect(right, attached);
            }
        }
    }

    fn link(&self, batch: &[(Spot, u64)]) -> io::Result<Vec<OwnedFd>> {
        let support = &self.loaded.support;
        let (spot, cookie) = &batch[0];
        let link = match spot {
            Spot::Function(_) => return self.link_functions(batch),
            Spot::Instruction(address) => self.kprobe(address.0, false, *cookie),
            Spot::NamedFunction(place) => {
                let at_return = self.named_kprobe(place, true, cookie & !ENTRY_HALF)?;
                return Ok(vec![at_return, self.named_kprobe(place, false, cookie & ENTRY_HALF)?]);
            }
            Spot::NamedInstruction(place) => self.named_kprobe(place, false, *cookie),
            // The hooks for all syscalls are in place, and read the cookie from a map.
            Spot::Syscall(_) => return Ok(Vec::new()),
            Spot::Tracepoint(id, name) => return self.link_tracepoint(*id, name, *cookie),
            Spot::User(file, offset, semaphore) => {
                let program = self.loaded.program(Program::Uprobe);
                if support.uprobe_multi {
                    let offsets = batch
                        .iter()
                        .map(|(spot, cookie)| (spot.number(), spot.semaphore(), *cookie));
                    sys::uprobe_multi(program, &file.path, offsets, file.pid.unwrap_or(0))
                } else {
                    let pmu = support.uprobes().map_err(io::Error::other)?;
                    let target = PerfTarget::Uprobe {
                        pmu,
                        path: &file.path,
                        offset: *offset,
                        semaphore: *semaphore,
                        pid: file.pid,
                    };
                    sys::perf_link(program, &target, *cookie)
                }
            }
        };
        Ok(vec![link?])
    }

    fn link_tracepoint(&self, id: u32, name: &CStr, cookie: u64) -> io::Result<Vec<OwnedFd>> {
        let program = self.loaded.program(Program::Tracepoint);
        let mut links = vec![sys::perf_link(program, &PerfTarget::Tracepoint { id }, cookie)?];
        if self.loaded.sees_interrupts() {
            match sys::raw_tracepoint(self.loaded.program(Program::TracepointSkips), name) {
                // Those of single syscalls have no raw form, and never fire in an interrupt.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                link => links.push(link?),
            }
        }
        Ok(links)
    }

    /// The probe attached last runs first. That must be the entry, which then sees the return
    /// address before the return probe replaces it.
    fn link_functions(&self, batch: &[(Spot, u64)]) -> io::Result<Vec<OwnedFd>> {
        let multi = |program, attach_type, half: u64, count| {
            let functions = batch.iter().map(|(spot, cookie)| (spot.number(), cookie & half));
            let program = self.loaded.program(program);
            sys::kprobe_multi(
                program,
                attach_type,
                functions.cycle().take(count),
                half == !ENTRY_HALF,
            )
        };
        let padded = batch.len().max(self.addresses_for_enough_hooks());
        Ok(match self.loaded.support.functions {
            Functions::Session => {
                vec![multi(Program::Session, bpf::BPF_TRACE_KPROBE_SESSION, u64::MAX, padded)?]
            }
            Functions::Multi => vec![
                multi(Program::KprobeMulti, bpf::BPF_TRACE_KPROBE_MULTI, !ENTRY_HALF, padded)?,
                multi(Program::KprobeMulti, bpf::BPF_TRACE_KPROBE_MULTI, ENTRY_HALF, batch.len())?,
            ],
            Functions::Single => {
                let (spot, cookie) = &batch[0];
                vec![
                    self.kprobe(spot.number(), true, cookie & !ENTRY_HALF)?,
                    self.kprobe(spot.number(), false, cookie & ENTRY_HALF)?,
                ]
            }
        })
    }

    /// A pool holds two hooks for each CPU and each address in the link's list, repeated or not.
    fn addresses_for_enough_hooks(&self) -> usize {
        if !self.pads_pools {
            return 0;
        }
        RETURN_HOOKS / (2 * sys::cpus())
    }

    fn named_kprobe(&self, place: &str, at_return: bool, cookie: u64) -> io::Result<OwnedFd> {
        self.link_defined(self.define(place, at_return)?, cookie)
    }

    fn define(&self, place: &str, at_return: bool) -> io::Result<u32> {
        self.loaded.with_janitor(|janitor| janitor.group.define(place, at_return))
    }

    fn link_defined(&self, id: u32, cookie: u64) -> io::Result<OwnedFd> {
        sys::perf_link(self.loaded.program(Program::Kprobe), &PerfTarget::Tracepoint { id }, cookie)
    }

    fn kprobe(&self, address: u64, at_return: bool, cookie: u64) -> io::Result<OwnedFd> {
        let pmu = self.loaded.support.kprobes().map_err(io::Error::other)?;
        let target = PerfTarget::Kprobe { pmu, address, at_return };
        sys::perf_link(self.loaded.program(Program::Kprobe), &target, cookie)
    }
}
