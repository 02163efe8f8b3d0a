//! Tries each kind of probe on a call whose answer is known, before a trace relies on it.
//!
//! Kernels change what they give a probe, and a program that reads the wrong thing still runs. So a
//! thread of callscope's own makes an `mmap` call that must fail, and calls a function of its own,
//! under the same programs and kinds of link that the trace will use. The records must then show the
//! arguments, the result, matching stack pointers, the thread's id and that no interrupt was running.

use std::ffi::CString;
use std::hint::black_box;
use std::sync::Arc;
use std::{io, thread};

use callscope_model::record::{Reading, Record};
use callscope_model::{Address, Capture, Expr, Plan, Read, Role, Site, SiteId, Space};
use callscope_sys::procfs;
use zerocopy::IntoBytes;

use crate::abi::{CACHED_COOKIES, MESSAGE_WORDS, Message};
use crate::attach::{Attacher, Spot, UserFile};
use crate::load::{Loaded, Program};
use crate::probes::{Failure, Placed, Probe, ProbeSet};
use crate::ring::{Ring, message_length};
use crate::tables::{self, Tables};
use crate::{Error, Landmarks, ProbeKind, arch, sys};

/// An address, a length, `PROT_READ`, `MAP_PRIVATE`, a descriptor that cannot be open, an offset.
const ARGUMENTS: [u64; 6] = [0x1234_5678_9000, 0x6000, 1, 2, 0x7fff_fff1, 0x7000];
const RESULT: u64 = -libc::EBADF as u64;
/// The kernel turns the offset into a number of pages on the way.
const CORE_ARGUMENTS: [u64; 6] =
    [ARGUMENTS[0], ARGUMENTS[1], ARGUMENTS[2], ARGUMENTS[3], ARGUMENTS[4], 7];
/// Enough of the caller's saved registers to hold all its arguments.
const SAVED_REGISTER_BYTES: u32 = 128;

/// What one site's record must hold.
enum Answer {
    /// Exactly these words, one for each read.
    Words(Vec<u64>),
    /// One run of bytes, with all the arguments among its words.
    HasArguments,
}

/// One probe of the trial.
struct Question {
    kind: ProbeKind,
    spot: Spot,
    /// The entry and the return, or the hit.
    sites: Vec<(Arc<Site>, Answer)>,
    /// It is no fault if this one never fires: a compiler may inline the function.
    may_be_silent: bool,
}

/// What a trial borrows from the engine.
pub struct Trial<'a> {
    pub loaded: &'a Loaded,
    pub tables: &'a mut Tables,
    pub ring: &'a Ring,
    pub landmarks: &'a Landmarks,
    /// Gets the messages of other threads, if a trace is already running.
    pub others: &'a mut Vec<u64>,
}

impl Trial<'_> {
    /// Returns the kinds that failed, each with what was wrong. Their programs must be loaded.
    pub fn run(mut self, kinds: &[ProbeKind]) -> Result<Vec<(ProbeKind, String)>, Error> {
        let mut faults = Vec::new();
        let mut questions = Questions::default();
        for &kind in kinds {
            if let Err(why) = questions.add(kind, self.landmarks) {
                faults.push((kind, why));
            }
        }
        let mut questions = questions.all;
        let probes: Vec<Probe> = questions.iter().map(Question::probe).collect();
        let attacher = Attacher { loaded: self.loaded, pads_pools: false };
        let mut set = ProbeSet::for_trial();
        let refused = set.replace(&probes, self.tables, &attacher)?;
        let records = self.make_calls()?;
        set.replace(&[], self.tables, &attacher)?;
        drop(set);
        self.forget_cookies(kinds)?;

        drop_wrong_instruction(&mut questions, &refused);
        for question in &questions {
            let outcome = match refused.iter().find(|(spot, _)| *spot == question.spot) {
                Some(_) if question.may_be_silent => Ok(()),
                Some((_, failure)) => Err(failure.to_string()),
                None => question.check(&records),
            };
            if let Err(why) = outcome
                && faults.iter().all(|(kind, _)| *kind != question.kind)
            {
                faults.push((question.kind, why));
            }
        }
        Ok(faults)
    }

    /// Makes the calls on a thread that does nothing else, and returns its records.
    fn make_calls(&mut self) -> Result<Vec<u64>, Error> {
        let program = self.loaded.program(Program::SetOnTrial);
        let set_on_trial = move |on: bool| match sys::run(program, on.into())? {
            0 => Err(io::Error::other("there is no room for another thread")),
            _ => Ok(()),
        };
        let calls = move || -> io::Result<u32> {
            let tid = rustix::thread::gettid().as_raw_pid() as u32;
            set_on_trial(true)?;
            sys::failing_mmap(ARGUMENTS);
            let [a, b, c, d, e, f] = ARGUMENTS;
            black_box(black_box(known_function as KnownFunction)(a, b, c, d, e, f));
            set_on_trial(false)?;
            Ok(tid)
        };
        let tid = thread::scope(|scope| {
            let thread = thread::Builder::new().spawn_scoped(scope, calls)?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        let tid = tid.map_err(Error::system("try the probes"))?;

        let mut messages = Vec::new();
        self.ring.take(&mut messages);
        let mut records = Vec::new();
        let mut rest = &messages[..];
        while let Some(&first_word) = rest.first() {
            let message;
            (message, rest) = rest.split_at(message_length(first_word));
            if (first_word >> 32) as u32 != tid {
                self.others.extend_from_slice(message);
            } else if first_word as u16 == Message::Record as u16 {
                records.extend_from_slice(&message[MESSAGE_WORDS..]);
            }
        }
        Ok(records)
    }

    /// The trace may probe the same places, with sites of its own.
    fn forget_cookies(&self, kinds: &[ProbeKind]) -> Result<(), Error> {
        if kinds.contains(&ProbeKind::Syscall) {
            tables::update(self.loaded, "syscalls", &[libc::SYS_mmap as u32], &[0_u64])?;
        }
        if kinds.contains(&ProbeKind::Function) {
            let indexes: Vec<u32> = (0..CACHED_COOKIES as u32).collect();
            let empty = vec![[0_u64; 2]; CACHED_COOKIES];
            tables::update(self.loaded, "cached_cookies", &indexes, &empty)?;
        }
        Ok(())
    }
}

/// Of the offsets at which a function's code may start, the first that takes a probe is the real one.
fn drop_wrong_instruction(questions: &mut Vec<Question>, refused: &[(Spot, Failure)]) {
    let Some(first) = questions.iter().position(|it| it.kind == ProbeKind::Instruction) else {
        return;
    };
    let is_refused = refused.iter().any(|(spot, _)| *spot == questions[first].spot);
    questions.remove(if is_refused { first } else { first + 1 });
}

type KnownFunction = extern "C" fn(u64, u64, u64, u64, u64, u64) -> u64;

#[inline(never)]
extern "C" fn known_function(a: u64, b: u64, c: u64, d: u64, e: u64, f: u64) -> u64 {
    a ^ b.rotate_left(7) ^ c.rotate_left(13) ^ d.rotate_left(19) ^ e.rotate_left(29) ^ f
}

/// Where a uprobe on [`known_function`] goes.
fn known_function_spot() -> Result<Spot, String> {
    let address = known_function as KnownFunction as usize as u64;
    let pid = std::process::id();
    let mappings = procfs::mappings(pid)
        .map_err(|error| format!("callscope's own mappings cannot be read: {error}"))?;
    let mapping = mappings.iter().find(|mapping| mapping.range.contains(&address));
    let mapping = mapping.ok_or("callscope's own code is not among its mappings")?;
    let path = format!("/proc/self/map_files/{:x}-{:x}", mapping.range.start, mapping.range.end);
    let file = UserFile { path: CString::new(path).expect("no NUL"), pid: Some(pid) };
    Ok(Spot::User(Arc::new(file), address - mapping.range.start + mapping.offset, 0))
}

#[derive(Default)]
struct Questions {
    all: Vec<Question>,
    sites: u32,
}

impl Questions {
    fn add(&mut self, kind: ProbeKind, landmarks: &Landmarks) -> Result<(), String> {
        let handler = || {
            let missing = || format!("the kernel has no symbol {}", arch::MMAP_HANDLER);
            landmarks.mmap_handler.ok_or_else(missing)
        };
        let hit = || Role::Hit { file: None, line: None, inlined: false };
        let saved_registers = || bytes_at(Expr::Argument(0), SAVED_REGISTER_BYTES);
        let arguments = || words((0..6).map(Expr::Argument));
        let result = || (Role::Return, words([Expr::Result(0)]), Answer::Words(vec![RESULT]));
        match kind {
            ProbeKind::Function => {
                // The first runs on the machine and keeps its arguments. The second is plain.
                let plan = Plan { keeps_arguments: true, ..saved_registers() };
                let kept = bytes_at(Expr::Entry(0), SAVED_REGISTER_BYTES);
                let sites = [
                    (Role::Entry, plan, Answer::HasArguments),
                    (Role::Return, kept, Answer::HasArguments),
                    result(),
                ];
                self.ask(kind, Spot::Function(handler()?), sites);
                if let Some(core) = landmarks.mmap_core {
                    let entry = (Role::Entry, arguments(), Answer::Words(CORE_ARGUMENTS.into()));
                    self.ask(kind, Spot::Function(core), [entry, result()]).may_be_silent = true;
                }
            }
            ProbeKind::Instruction => {
                let handler: Address = handler()?;
                for offset in arch::FIRST_INSTRUCTIONS {
                    let site = (hit(), saved_registers(), Answer::HasArguments);
                    self.ask(kind, Spot::Instruction(handler + offset), [site]);
                }
            }
            ProbeKind::Awaited => {
                let entry = (Role::Entry, saved_registers(), Answer::HasArguments);
                self.ask(kind, Spot::NamedFunction(arch::MMAP_HANDLER.into()), [entry, result()]);
            }
            ProbeKind::Syscall => {
                let entry = (Role::Entry, arguments(), Answer::Words(ARGUMENTS.into()));
                self.ask(kind, Spot::Syscall(libc::SYS_mmap as u32), [entry, result()]);
            }
            ProbeKind::Tracepoint => {
                let id = landmarks.sys_enter.ok_or("tracefs has no raw_syscalls:sys_enter")?;
                // The common fields and the syscall's number each take a word.
                let number = Expr::Context.offset(8).load(8);
                let mmap = Expr::Const(libc::SYS_mmap as u64);
                let plan = Plan {
                    condition: Some(Expr::binary(callscope_model::BinaryOp::Eq, number, mmap)),
                    ..bytes_at(Expr::Context.offset(16), size_of_val(&ARGUMENTS) as u32)
                };
                let spot = Spot::Tracepoint(id, c"sys_enter".into());
                self.ask(kind, spot, [(hit(), plan, Answer::HasArguments)]);
            }
            ProbeKind::Uprobe => {
                let site = (hit(), arguments(), Answer::Words(ARGUMENTS.into()));
                self.ask(kind, known_function_spot()?, [site]);
            }
        }
        Ok(())
    }

    fn ask(
        &mut self,
        kind: ProbeKind,
        spot: Spot,
        sites: impl IntoIterator<Item = (Role, Plan, Answer)>,
    ) -> &mut Question {
        let mut question = Question { kind, spot, sites: Vec::new(), may_be_silent: false };
        for (role, plan, answer) in sites {
            // No consumer sees these sites, so their ids need only differ from each other.
            self.sites += 1;
            let site = Site {
                id: SiteId(self.sites),
                role,
                space: Space::Kernel,
                function: None,
                trigger: false,
                capture: Arc::new(Capture { plan, ..Capture::default() }),
                layout: Default::default(),
            };
            question.sites.push((Arc::new(site), answer));
        }
        self.all.push_mut(question)
    }
}

fn words(values: impl IntoIterator<Item = Expr>) -> Plan {
    Plan { reads: values.into_iter().map(Read::Word).collect(), ..Plan::default() }
}

fn bytes_at(address: Expr, size: u32) -> Plan {
    let read = Read::Bytes { address, length: Expr::Const(size.into()), limit: size };
    Plan { reads: vec![read], ..Plan::default() }
}

impl Question {
    fn probe(&self) -> Probe {
        let placed = |(site, _): &(Arc<Site>, Answer)| Placed::at(Arc::clone(site));
        Probe::new(self.spot.clone(), self.sites.iter().map(placed).collect())
    }

    fn check(&self, records: &[u64]) -> Result<(), String> {
        let mut entry_stack_pointer = None;
        for (site, answer) in &self.sites {
            let part = if site.role == Role::Return { "the return" } else { "the call" };
            let own: Vec<Record<'_>> =
                Record::all(records).filter(|record| record.site() == site.id).collect();
            let record = match own[..] {
                [record] => record,
                [] if self.may_be_silent && entry_stack_pointer.is_none() => return Ok(()),
                [] => return Err(format!("{part} was not seen, or was taken for an interrupt")),
                _ => return Err(format!("{part} was seen {} times", own.len())),
            };
            if record.context() != 0 {
                return Err(format!("{part} was taken for an interrupt"));
            }
            if *entry_stack_pointer.get_or_insert(record.stack_pointer()) != record.stack_pointer()
            {
                return Err("the return did not have the call's stack pointer".to_owned());
            }
            if !answer.is_in(&site.capture.plan, record.payload()) {
                return Err(format!("{part} showed wrong values"));
            }
        }
        Ok(())
    }
}

impl Answer {
    fn is_in(&self, plan: &Plan, payload: &[u64]) -> bool {
        match self {
            Answer::Words(words) => payload == words,
            Answer::HasArguments => {
                let Some((reading, _)) = Reading::split(&plan.reads[0], payload) else {
                    return false;
                };
                let has = |word: &u64| reading.bytes.chunks(8).any(|own| own == word.as_bytes());
                ARGUMENTS.iter().all(has)
            }
        }
    }
}
