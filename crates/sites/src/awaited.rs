//! Finds the returns that end a call made elsewhere: after a tail call, or a library call.

use std::collections::{BTreeMap, VecDeque};

use callscope_arch::Registers;
use callscope_code::module::{Destination, Outline};
use callscope_model::{Capture, Expr, FileAddress, Plan, Read};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::Mode;
use crate::analysis::{Analysis, calls};
use crate::imports::{LibraryCall, address_taken_ifuncs, address_taken_imports};
use crate::process::{Location, Process};

/// The most reads of memory that one return makes for the sake of others.
const MEMORY_READS: usize = 12;
/// Beyond this many candidates, indirect tail calls are not followed: every candidate is patched.
const POINTER_TARGETS: usize = 8192;
#[rustfmt::skip]
const LOADER_INTERFACE: [&str; 9] =
    ["dlopen", "dlmopen", "dlclose", "dlsym", "dlvsym", "dlerror", "dladdr", "dladdr1", "dlinfo"];

/// The reads that the callers who wait at one return instruction need, for their results.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Awaited {
    pub reads: Vec<Read>,
    /// For callers that might get here through a pointer.
    pub speculative: Vec<Read>,
}

/// By the address of the return instruction.
pub(crate) type Returns = BTreeMap<FileAddress, Awaited>;

/// Somewhere that a waiting call can get to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Node {
    Code {
        at: Location,
        through_pointer: bool,
    },
    /// Any function whose address this object takes.
    Pointer {
        object: usize,
    },
}

/// The awaited returns of each object.
pub(crate) fn returns(
    process: &Process,
    mode: Mode,
    library_calls: &[LibraryCall],
) -> Vec<Returns> {
    let (reads, wave, queue) = Default::default();
    let mut search = Search { process, mode, reads, wave, queue };
    for (object, (analysis, targets)) in process.objects.iter().enumerate() {
        // Go's tail calls lead into its runtime, where there may be no stack to spare for a probe.
        if analysis.elf.is_go() {
            continue;
        }
        for (target, call) in calls(targets) {
            let Ok(outline) = analysis.outline_of(call) else { continue };
            let mut nodes = search.successors(object, &outline, false);
            if nodes.contains(&Node::Pointer { object }) {
                // A library may have been handed a callback.
                nodes.extend(process.program().map(|object| Node::Pointer { object }));
            }
            for node in nodes {
                search.reach(node, &result_reads(&target.function.exit, analysis));
            }
        }
    }
    for call in library_calls {
        let exit = &call.target.function.exit;
        let mut reads = result_reads(exit, process.analysis(call.object));
        // The call's arguments are kept under its stack pointer, which every one of its exits has.
        reads.extend(exit.plan.reads.iter().filter(|read| needs_entry(read)).cloned());
        for at in &call.definitions {
            search.reach(Node::Code { at: *at, through_pointer: false }, &reads);
        }
    }
    search.finish()
}

struct Search<'a> {
    process: &'a Process<'a>,
    mode: Mode,
    reads: FxHashMap<Node, Vec<Read>>,
    wave: VecDeque<Node>,
    /// The next wave.
    queue: VecDeque<Node>,
}

impl Search<'_> {
    fn reach(&mut self, node: Node, reads: &[Read]) {
        let is_new = !self.reads.contains_key(&node);
        if merge(self.reads.entry(node).or_default(), reads) || is_new {
            self.queue.push_back(node);
        }
    }

    /// The nodes come in waves, and the code of a whole wave is analysed at once.
    fn next(&mut self) -> Option<Node> {
        if self.wave.is_empty() {
            std::mem::swap(&mut self.wave, &mut self.queue);
            self.wave.par_iter().for_each(|node| {
                if let Node::Code { at, .. } = node {
                    drop(self.process.analysis(at.object).outline_at(at.address));
                }
            });
        }
        self.wave.pop_front()
    }

    fn finish(mut self) -> Vec<Returns> {
        let mut returns = vec![Returns::new(); self.process.objects.len()];
        let mut done: FxHashMap<Node, usize> = FxHashMap::default();
        while let Some(node) = self.next() {
            let reads = self.reads[&node].clone();
            if done.insert(node, reads.len()) == Some(reads.len()) {
                continue;
            }
            let next = match node {
                Node::Pointer { object } => self.pointer_targets(object),
                Node::Code { at, through_pointer } => {
                    let Ok(outline) = self.process.analysis(at.object).outline_at(at.address)
                    else {
                        continue;
                    };
                    for exit in
                        outline.exits.iter().filter(|it| it.destination == Destination::Caller)
                    {
                        let awaited = returns[at.object].entry(exit.address).or_default();
                        let Awaited { reads: certain, speculative } = awaited;
                        if through_pointer {
                            let of_result = reads.iter().filter(|read| !needs_entry(read));
                            merge(speculative, &Vec::from_iter(of_result.cloned()));
                        } else {
                            merge(certain, &reads);
                        }
                    }
                    let mut next = self.successors(at.object, &outline, through_pointer);
                    // A uprobe is too dear to place on so slim a chance.
                    next.retain(|it| self.mode == Mode::Patch || matches!(it, Node::Code { .. }));
                    next
                }
            };
            next.into_iter().for_each(|next| self.reach(next, &reads));
        }
        returns
    }

    fn successors(&self, object: usize, outline: &Outline, through_pointer: bool) -> Vec<Node> {
        let code = |at| Node::Code { at, through_pointer };
        let mut nodes = Vec::new();
        for exit in &outline.exits {
            match exit.destination {
                Destination::Caller | Destination::Computed(_) => {}
                Destination::Code(address) => nodes.push(code(Location { object, address })),
                Destination::Slot(address) => {
                    match self.process.through_slot(Location { object, address }) {
                        Some(functions) => nodes.extend(functions.into_iter().map(code)),
                        None => nodes.push(Node::Pointer { object }),
                    }
                }
            }
        }
        if outline.jumps_through_pointer && !self.is_loader_interface(object, outline) {
            nodes.push(Node::Pointer { object });
        }
        nodes
    }

    /// In the GNU C Library these jump through a hook, which only a static program's `dlopen` sets.
    fn is_loader_interface(&self, object: usize, outline: &Outline) -> bool {
        let elf = &self.process.analysis(object).elf;
        let names = outline.ranges.first().map_or(&[][..], |range| elf.symbols_at(range.start));
        elf.soname() == Some("libc.so.6")
            && names.iter().any(|symbol| LOADER_INTERFACE.contains(&symbol.name.as_str()))
    }

    fn pointer_targets(&self, object: usize) -> Vec<Node> {
        let process = self.process;
        let own = process.analysis(object).address_taken_functions();
        if own.len() > POINTER_TARGETS {
            return Vec::new();
        }
        let mut targets: Vec<_> = own.iter().map(|&address| Location { object, address }).collect();
        if let Some(program) = process.program().filter(|program| *program != object) {
            // A resolver takes the address of all its choices, which are much of the C library.
            // A pointer leads to one only if something takes the address of its IFUNC.
            let choices = process.analysis(object).ifunc_choices();
            targets.retain(|at| choices.binary_search(&at.address).is_err());
            targets.extend(address_taken_ifuncs(process, object));
            targets
                .extend(address_taken_imports(process, program).filter(|at| at.object == object));
        }
        targets.extend(address_taken_imports(process, object));
        targets.into_iter().map(|at| Node::Code { at, through_pointer: true }).collect()
    }
}

/// Adds the reads that are missing, within the limit, and says whether there were any.
fn merge(known: &mut Vec<Read>, reads: &[Read]) -> bool {
    let before = known.len();
    for read in reads {
        let is_full = || known.iter().filter(|it| touches_memory(it)).count() >= MEMORY_READS;
        if !(known.contains(read) || touches_memory(read) && is_full()) {
            known.push(read.clone());
        }
    }
    known.len() > before
}

/// Whether a read uses the arguments that were kept at an entry, and no address of its object.
fn needs_entry(read: &Read) -> bool {
    let plan = Plan { reads: vec![read.clone()], ..Plan::default() };
    let is_own = |part: &Expr| matches!(part, Expr::Address(_));
    plan.reads_entry() && !plan.expressions().any(|expr| expr.contains(&is_own))
}

pub(crate) fn touches_memory(read: &Read) -> bool {
    match read {
        Read::Word(expr) => expr.can_fault(),
        Read::Vector { .. } | Read::FloatStack(_) => false,
        Read::Bytes { .. } | Read::Text { .. } | Read::Comm | Read::Stack => true,
        Read::Walk(_) => true,
    }
}

/// The reads of a return that depend on nothing but the result, and so mean the same in any
/// function that returns it.
fn result_reads(exit: &Capture, analysis: &Analysis) -> Vec<Read> {
    let registers = Registers::of(analysis.elf.architecture());
    let reads = exit.plan.reads.iter();
    reads.filter(|read| registers.survives_tail_call(read)).cloned().collect()
}
