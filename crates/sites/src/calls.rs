//! The points of a target in its own object: a function's entry and exits, or one instruction.

use callscope_code::module::{Destination, Exit, Outline};
use callscope_model::{
    BinaryOp, Call, Cause, Expr, FileAddress, Layout, Place, Plan, Read, Role, RuntimeFrame,
    Target, UnaryOp,
};
use rustc_hash::FxHashMap;

use crate::Mode;
use crate::analysis::{Analysis, calls};
use crate::awaited::{Returns, touches_memory};
use crate::claim::{Claim, Denial, Draft, add_if_it_fits};
use crate::hooks::equals;

/// How the names start of code that the C library enters by returning or jumping to it, with
/// something other than a return address on top of the stack. Unwinders also know the signal
/// trampoline by its bytes.
const NOT_CALLED: [&str; 6] = [
    "__restore_rt",
    "__kernel_rt_sigreturn",
    "__startcontext",
    "__start_context",
    "_dl_runtime_resolve",
    "_dl_runtime_profile",
];

/// How the names start of the pieces that LLVM cuts out of several functions, to share them.
const OUTLINED: &str = "OUTLINED_FUNCTION_";

/// Makes the claims of one object's targets.
pub(crate) struct Claimant<'a> {
    analysis: &'a Analysis,
    mode: Mode,
    awaited: &'a Returns,
    /// The source names of the probed `.part` clones, by entry.
    parts: FxHashMap<FileAddress, &'a str>,
}

impl<'a> Claimant<'a> {
    pub fn new(
        analysis: &'a Analysis,
        mode: Mode,
        targets: &'a [Target],
        awaited: &'a Returns,
    ) -> Self {
        let is_part = |call: &Call| {
            analysis.elf.symbols_at(call.entry).iter().any(|symbol| symbol.name.contains(".part."))
        };
        let parts = calls(targets).filter(|(_, call)| is_part(call));
        let parts = parts.map(|(target, call)| (call.entry, &*target.function.name)).collect();
        Claimant { analysis, mode, awaited, parts }
    }

    /// `None` if the target is not a place in this object's code.
    pub fn claim(&self, target: &'a Target) -> Option<Claim<'a>> {
        let at = |address: &FileAddress, role| {
            Draft::of(target, self.analysis.module().past_landing_pad(*address), role)
        };
        let drafts = match &target.place {
            Place::Call(call) => self.call(target, call),
            Place::Point { address, file, line, inlined } => Ok(vec![at(
                address,
                Role::Hit { file: file.clone(), line: *line, inlined: *inlined },
            )]),
            Place::Marker { address, semaphore, file, line } => {
                let role = Role::Hit { file: file.clone(), line: *line, inlined: false };
                Ok(vec![Draft { semaphore: *semaphore, ..at(address, role) }])
            }
            Place::Handler { address, role } => Ok(vec![at(address, role.clone())]),
            Place::Landing { address } => {
                let mut landing = at(address, Role::Landing);
                landing.layout.jump = Some(Cause::Exception);
                return Some(Claim::hidden(vec![landing]));
            }
            Place::Import { .. } | Place::Syscall { .. } | Place::Tracepoint { .. } => return None,
        };
        Some(Claim { function: Some(&target.function), drafts })
    }

    /// The returns that others wait for. Those that a probed function covers are dropped later.
    pub fn hidden_exits(&self) -> Claim<'static> {
        let exits = self.awaited.iter().map(|(address, awaited)| {
            let mut plan = Plan::default();
            for read in awaited.reads.iter().chain(&awaited.speculative) {
                add_if_it_fits(&mut plan, read);
            }
            self.return_at(*address, plan, Layout::default())
        });
        Claim::hidden(exits.collect())
    }

    fn call(&self, target: &Target, call: &Call) -> Result<Vec<Draft>, Denial> {
        if NOT_CALLED.iter().any(|name| target.function.name.starts_with(name))
            || self.analysis.module().replaces_a_branch(call.entry)
        {
            return Err(Denial::NotCalled);
        }
        let outline = self.analysis.outline_of(call);
        let outline = outline.map_err(|obstacle| Denial::Obstacle(obstacle, call.entry))?;
        let address = self.analysis.module().past_landing_pad(call.entry);
        let is_conventional = call.compiled && !self.breaks_convention(call.entry);
        let entry =
            Draft { at_boundary: is_conventional, ..Draft::of(target, address, Role::Entry) };
        let mut drafts = vec![entry.with_return_address(Expr::ReturnAddress)];
        for back in &outline.loops {
            match self.mode {
                Mode::Patch => drafts[0].want.loops.push(back.address),
                Mode::Uprobe => {
                    drafts.push(marker(
                        target,
                        call,
                        back.address,
                        Role::Loop,
                        back.condition.clone(),
                    ));
                }
            }
        }
        drafts.extend(outline.exits.iter().map(|exit| Draft {
            at_boundary: is_conventional && exit.is_certain,
            ..self.exit(target, call, &outline, exit)
        }));
        Ok(drafts)
    }

    /// Whether there is a sign that the flags are live where a function begins or ends.
    fn breaks_convention(&self, entry: FileAddress) -> bool {
        let mut symbols = self.analysis.elf.symbols_at(entry).iter();
        symbols.any(|symbol| symbol.name.starts_with(OUTLINED))
            || self.analysis.module().passes_flags(entry)
    }

    fn exit(&self, target: &Target, call: &Call, outline: &Outline, exit: &Exit) -> Draft {
        let (role, condition) = match &exit.destination {
            Destination::Caller => {
                let plan = self.return_plan(target, exit.address);
                return self.return_at(exit.address, plan, call.exit_layout);
            }
            // The rest of this same call, which the compiler split off.
            Destination::Code(to) if self.parts.get(to) == Some(&&*target.function.name) => {
                (Role::Loop, exit.condition.clone())
            }
            Destination::Code(_) | Destination::Slot(_) => (Role::Tail, exit.condition.clone()),
            Destination::Computed(to) => (Role::Tail, Some(leaves(outline, call.entry, to))),
        };
        marker(target, call, exit.address, role, condition)
    }

    /// A return, which reads `errno` if a call that it may end asks for that and this object has it.
    fn return_at(&self, address: FileAddress, mut plan: Plan, mut layout: Layout) -> Draft {
        if let Some(index) = plan.reads.iter().position(|read| *read == Read::Word(Expr::Errno))
            && let Some(errno) = self.analysis.errno()
        {
            let low_half = Expr::Unary(UnaryOp::ZeroExtend(4), Box::new(Expr::Result(0)));
            let may_have_failed = Expr::binary(
                BinaryOp::Or,
                equals(Expr::Result(0), 0),
                equals(low_half, u32::MAX.into()),
            );
            let value = Expr::select(may_have_failed, errno.clone().load(4), Expr::Const(0));
            plan.reads[index] = Read::Word(value);
            layout.errno = Some(index);
        }
        Draft { layout, ..Draft::new(address, Role::Return, plan) }
    }

    /// A function's own reads, then those for the results of its tail callers.
    fn return_plan(&self, target: &Target, address: FileAddress) -> Plan {
        let mut plan = target.function.exit.plan.clone();
        if let Some(awaited) = self.awaited.get(&address) {
            // A caller through a pointer has the callee's type, and so needs no other memory.
            let is_typed = target.function.exit.value.is_some();
            let speculative =
                awaited.speculative.iter().filter(|it| !(is_typed && touches_memory(it)));
            for read in awaited.reads.iter().chain(speculative) {
                add_if_it_fits(&mut plan, read);
            }
        }
        plan
    }
}

/// A point that records no values, only which frame it is in.
fn marker(
    target: &Target,
    call: &Call,
    address: FileAddress,
    role: Role,
    condition: Option<Expr>,
) -> Draft {
    let mut plan = Plan { condition, ..Plan::default() };
    let reads = &target.function.exit.plan.reads;
    let runtime = call.exit_layout.runtime.map(|frame| RuntimeFrame {
        lane: plan.add(reads[frame.lane].clone()),
        key: plan.add(reads[frame.key].clone()),
        ..frame
    });
    Draft { layout: Layout { runtime, ..Layout::default() }, ..Draft::new(address, role, plan) }
}

/// Whether a jump to `to` is a call: it leaves the function, or starts it again.
fn leaves(outline: &Outline, entry: FileAddress, to: &Expr) -> Expr {
    let outside = outline.ranges.iter().map(|range| {
        let start = range.start + u64::from(range.start == entry);
        let offset = Expr::binary(BinaryOp::Sub, to.clone(), Expr::Address(start));
        Expr::binary(BinaryOp::LeUnsigned, Expr::Const(range.end - start), offset)
    });
    outside.reduce(|a, b| Expr::binary(BinaryOp::And, a, b)).unwrap_or(Expr::Const(1))
}
