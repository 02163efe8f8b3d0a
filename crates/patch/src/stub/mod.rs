//! Generates the code that writes records.
//!
//! A probe in a thunk is a few bytes: it pushes its site's id and calls a body. Sites that do the
//! same thing share one body, and the bodies share the routines of [`runtime`].
//!
//! Every register that a stub touches is saved on the stack, never in the thread's block, so the
//! program is unharmed even if two threads come to share a block after the keeper has died. The
//! keeper gets a thread out of a stub before any signal handler runs, so stubs are not re-entrant.

mod body;
mod expr;
mod reads;
mod runtime;

use callscope_arch::x86_64;
use callscope_keeper::layout::block;
use callscope_model::{Expr, FunctionId, Plan, Read, Role};
use callscope_sites::Point;
use iced_x86::code_asm::{AsmMemoryOperand, CodeAssembler, CodeLabel, qword_ptr};
use iced_x86::{BlockEncoderOptions, IcedError};
use rustc_hash::{FxHashMap, FxHashSet};

use runtime::Runtime;

type Emit<T = ()> = Result<T, IcedError>;

const RED_ZONE: i32 = 128;

/// What the stubs of one object in one process depend on.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub bias: u64,
    /// The address of the process's pool header.
    pub header: u64,
    pub ring_bytes: u64,
    /// Threads are recorded only inside triggers.
    pub gated: bool,
}

/// What a site does to its thread's open triggers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Gate {
    /// It runs whether or not a trigger is open.
    Ignores,
    Obeys,
    Opens,
    /// An exit that ends a trigger only at the end of a tail call from it.
    ClosesInnermost,
    Closes,
    Lands,
}

/// What a site does about hidden exits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Awaiting {
    No,
    Begins,
    Needed,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Hook {
    Loader,
    Sandbox,
    Unmap,
}

/// All that a body's code depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Recipe<'a> {
    plan: &'a Plan,
    /// Done in place of writing a record.
    hook: Option<Hook>,
    gate: Gate,
    awaiting: Awaiting,
    /// The flags and the red zone are dead.
    at_boundary: bool,
    as_callee: bool,
    /// The site's file address, if the plan needs it.
    address: Option<u64>,
}

impl<'a> Recipe<'a> {
    fn of(point: &'a Point, gated: bool, triggers: &FxHashSet<FunctionId>) -> Recipe<'a> {
        let (site, plan) = (&point.site, &point.site.capture.plan);
        let hook = match site.role {
            Role::Loader => Some(Hook::Loader),
            Role::Sandbox => Some(Hook::Sandbox),
            Role::Unmap => Some(Hook::Unmap),
            _ => None,
        };
        let gate = match site.role {
            _ if !gated || hook.is_some() => Gate::Ignores,
            Role::Entry | Role::LibraryCall | Role::LibraryEntry if site.trigger => Gate::Opens,
            Role::Return if site.function.is_some_and(|id| triggers.contains(&id)) => Gate::Closes,
            Role::Return => Gate::ClosesInnermost,
            Role::Landing => Gate::Lands,
            _ => Gate::Obeys,
        };
        let awaiting = match site.role {
            Role::Tail | Role::LibraryCall | Role::LibraryEntry => Awaiting::Begins,
            _ if point.only_if_awaited => Awaiting::Needed,
            _ => Awaiting::No,
        };
        let reads_flags =
            plan.expressions().any(|expr| expr.contains(&|part| *part == Expr::Reg(x86_64::FLAGS)));
        let (at_boundary, as_callee) = (point.at_boundary && !reads_flags, point.as_callee);
        let address = plan.reads.contains(&Read::Stack).then_some(point.address.0);
        Recipe { plan, hook, gate, awaiting, at_boundary, as_callee, address }
    }

    fn needs_open_gate(&self) -> bool {
        !matches!(self.gate, Gate::Ignores | Gate::Opens)
    }
}

/// How a point's probe is made.
struct Probe {
    site: u32,
    /// The body's offset in the code.
    body: u64,
    at_boundary: bool,
    /// The probe tests the gate itself, to make an idle site as cheap as it can be.
    tests_gate: bool,
}

/// The stubs of one object. The code runs at any address.
pub struct Stubs {
    pub code: Vec<u8>,
    /// The offsets of the loads that may fault, each with that of the way on if it does.
    pub fixups: Vec<(u64, u64)>,
    probes: Vec<Probe>,
}

impl Stubs {
    /// The most bytes that [`Stubs::emit_probe`] appends.
    pub const PROBE_BOUND: usize = 21;

    pub fn generate(points: &[Point], setting: Setting) -> Emit<Stubs> {
        let is_trigger = |point: &&Point| point.site.trigger;
        let triggers =
            points.iter().filter(is_trigger).filter_map(|point| point.site.function).collect();
        let mut writer = Writer {
            code: CodeAssembler::new(64)?,
            placed: FxHashSet::default(),
            fixups: Vec::new(),
            setting,
        };
        let runtime = Runtime::emit(&mut writer)?;
        let mut bodies = FxHashMap::default();
        let mut uses = Vec::with_capacity(points.len());
        for point in points {
            let recipe = Recipe::of(point, setting.gated, &triggers);
            let label = match bodies.get(&recipe) {
                Some(label) => *label,
                None => *bodies.entry(recipe).or_insert(body::emit(&mut writer, &runtime, recipe)?),
            };
            uses.push((point.site.id.0, recipe, label));
        }

        let assembled =
            writer.code.assemble_options(0, BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS)?;
        let offset =
            |label: &CodeLabel| assembled.label_ip(writer.placed.get(label).unwrap_or(label));
        let fixups = writer
            .fixups
            .iter()
            .map(|(load, then)| Ok((offset(load)?, offset(then)?)))
            .collect::<Emit<_>>()?;
        let probe = |(site, recipe, label): (u32, Recipe<'_>, CodeLabel)| {
            let tests_gate = recipe.at_boundary && recipe.needs_open_gate();
            Ok(Probe { site, body: offset(&label)?, at_boundary: recipe.at_boundary, tests_gate })
        };
        let probes = uses.into_iter().map(probe).collect::<Emit<_>>()?;
        Ok(Stubs { code: assembled.inner.code_buffer, fixups, probes })
    }

    /// Appends the probe for a point, to run at `address` with the stubs at `base`.
    pub fn emit_probe(&self, point: usize, address: u64, base: u64, code: &mut Vec<u8>) {
        let (probe, start) = (&self.probes[point], code.len());
        if probe.tests_gate {
            // cmp byte gs:[OPEN], 0; je over the push and the call
            code.extend([0x65, 0x80, 0x3c, 0x25, block::OPEN as u8, 0, 0, 0, 0, 0x74, 10]);
        }
        if !probe.at_boundary {
            // lea rsp, [rsp - 128]
            code.extend([0x48, 0x8d, 0x64, 0x24, -RED_ZONE as u8]);
        }
        // push site; call body
        code.push(0x68);
        code.extend(probe.site.to_le_bytes());
        code.push(0xe8);
        let next = address + (code.len() - start) as u64 + 4;
        code.extend(((base + probe.body).wrapping_sub(next) as u32).to_le_bytes());
    }
}

/// The assembler, and what is noted beside the code.
struct Writer {
    code: CodeAssembler,
    /// A copy of a label that was made before it was placed does not know where that was.
    placed: FxHashSet<CodeLabel>,
    fixups: Vec<(CodeLabel, CodeLabel)>,
    setting: Setting,
}

impl Writer {
    fn labels<const N: usize>(&mut self) -> [CodeLabel; N] {
        [(); N].map(|()| self.code.create_label())
    }

    /// Places a label. Unlike the assembler's own way, this allows several in one place.
    fn place(&mut self, label: &mut CodeLabel) -> Emit {
        self.code.set_label(label)?;
        self.placed.insert(*label);
        self.code.zero_bytes()
    }

    /// Marks the next instruction as a load that the keeper skips to `then` if it faults.
    fn risky(&mut self, then: CodeLabel) -> Emit {
        let [mut load] = self.labels();
        self.place(&mut load)?;
        self.fixups.push((load, then));
        Ok(())
    }
}

/// A word of the thread's block.
fn own(offset: u64) -> AsmMemoryOperand {
    qword_ptr(offset).gs()
}
