//! The interpreter's sites, and what each writes. [`crate::raw`] has the layout of that.

mod names;
mod values;

use std::sync::Arc;

use callscope_model::{
    BinaryOp, Capture, Expr, FileAddress, Function, Guard, Layout, Place, Plan, Provider, Read,
    Role, Space, Step, Target, UnaryOp, Walk,
};

use crate::interpreter::Interpreter;
use crate::raw::{DESCRIPTION, Event, MOST_PARAMETERS, RESUMED, tag};
use crate::release::offset;
use crate::wishes::Wishes;

/// The locals of the walks.
const CODE: u8 = 0;
const COUNT: u8 = 1;
const PARAMETER: u8 = 2;
/// [`values`] has those from here on.
const FIRST_FREE: u8 = 3;

/// The low bits of `RESUME`'s argument say what it comes after. They are zero at a frame's start.
const RESUME_PLACE: u64 = 3;
/// `CO_VARARGS` and `CO_VARKEYWORDS` are these bits of `co_flags`. Each adds a parameter.
const STAR_PARAMETER_BITS: [u64; 2] = [2, 3];
const FRAME_OWNED_BY_GENERATOR: u64 = 1;

/// The most bytes that are copied of these.
const NAME_LIMIT: u32 = 256;
const PATH_LIMIT: u32 = 1024;
const PARAMETER_NAME_LIMIT: u32 = 64;

/// The targets that give the calls which `wishes` may select, and perhaps others.
pub(crate) fn targets(
    interpreter: &Interpreter,
    object: &Arc<str>,
    wishes: &Wishes,
) -> Vec<Target> {
    let Interpreter { release, table, state, .. } = interpreter;
    let mut planner = Planner { interpreter, object, wishes, targets: Vec::new() };
    let frame = &state.frame;

    let is_resumed = and(state.oparg.clone(), RESUME_PLACE);
    for address in table.handlers(release.opcodes.resume) {
        planner.add(address, Event::Begin, frame, None, planner.begin(frame, is_resumed.clone()));
    }
    let passed = Expr::Argument(1);
    let steps = planner.begin(&passed, Expr::Const(1));
    planner.add(interpreter.evaluate, Event::Begin, &passed, Some(planner.skips_resume()), steps);

    let top = planner.untagged(field(&state.stack_pointer, -8));
    for address in table.handlers(release.opcodes.leave) {
        planner.add(address, Event::Leave, frame, None, planner.value(top.clone()));
    }
    let constants = field(&planner.code(frame), offset::CO_CONSTS);
    let constant = element(constants.offset(release.tuple_items), state.oparg.clone());
    for address in table.handlers(release.opcodes.return_const) {
        planner.add(address, Event::Leave, frame, None, planner.value(constant.clone()));
    }

    for unwinding in &interpreter.unwindings {
        let follow = |offsets: &[i64]| {
            offsets.iter().fold(unwinding.thread.clone(), |pointer, at| field(&pointer, *at))
        };
        let path = release.thread.to_exception_type;
        let is_raising = follow(&path[..1]);
        let steps = vec![values::type_name(&follow(path), NAME_LIMIT)];
        let frame = follow(release.thread.to_frame);
        planner.add(unwinding.address, Event::Unwind, &frame, Some(is_raising), steps);
    }

    for sign in &interpreter.jit_signs {
        let role = Role::Hit { file: None, line: None, inlined: false };
        let plan = plan(Event::Compiled, &Expr::Const(0), sign.condition.clone(), Vec::new());
        planner.push(sign.address, role, false, plan);
    }
    // Another code object may get the same address, and must then be described again.
    planner.push(interpreter.free_code, Role::Guard(Guard::Unmap), false, Plan::default());
    planner.targets
}

struct Planner<'a> {
    interpreter: &'a Interpreter,
    object: &'a Arc<str>,
    wishes: &'a Wishes,
    targets: Vec<Target>,
}

impl Planner<'_> {
    /// Adds a site for the frames that may be triggers, and one for the others.
    fn add(
        &mut self,
        address: FileAddress,
        event: Event,
        frame: &Expr,
        condition: Option<Expr>,
        steps: Vec<Step>,
    ) {
        let role = if event == Event::Begin { Role::Entry } else { Role::Return };
        let name = field(&self.code(frame), offset::CO_QUALNAME);
        let release = self.interpreter.release;
        let as_trigger = names::may_match(self.wishes.names(true), &name, release);
        let as_probe = names::may_match(self.wishes.names(false), &name, release);
        let as_other = select(as_trigger.clone(), Expr::Const(0), as_probe);
        for (is_trigger, test) in [(true, as_trigger), (false, as_other)] {
            if test == Expr::Const(0) {
                continue;
            }
            let test = select(condition.clone().unwrap_or(Expr::Const(1)), test, Expr::Const(0));
            let test = Some(test).filter(|test| *test != Expr::Const(1));
            self.push(address, role.clone(), is_trigger, plan(event, frame, test, steps.clone()));
        }
    }

    fn push(&mut self, address: FileAddress, role: Role, trigger: bool, plan: Plan) {
        let function = Function {
            name: "python:*".into(),
            object: self.object.clone(),
            provider: Provider::Python,
            space: Space::User,
            file: None,
            line: None,
            exit: Capture::default(),
        };
        self.targets.push(Target {
            function,
            place: Place::Handler { address, role },
            trigger,
            capture: Capture { plan, ..Capture::default() },
            layout: Layout::default(),
        });
    }

    fn untagged(&self, reference: Expr) -> Expr {
        match self.interpreter.release.reference_tags {
            0 => reference,
            tags => and(reference, !tags),
        }
    }

    fn code(&self, frame: &Expr) -> Expr {
        self.untagged(field(frame, self.interpreter.release.frame.code))
    }

    /// At the start of `_PyEval_EvalFrameDefault`: whether a generator goes on without a `RESUME`,
    /// as it does when an exception is thrown into it.
    fn skips_resume(&self) -> Expr {
        let is_thrown = Expr::Unary(UnaryOp::ZeroExtend(4), Expr::Argument(2).into());
        let Some(quirks) = &self.interpreter.release.frame.quirks else { return is_thrown };
        let frame = Expr::Argument(1);
        let owner = frame.clone().offset(quirks.owner).load(1);
        let last_opcode = field(&frame, quirks.prev_instr).load(1);
        let has_jumped = equal(last_opcode, Expr::Const(quirks.jump_backward_no_interrupt.into()));
        let is_generator = equal(owner, Expr::Const(FRAME_OWNED_BY_GENERATOR));
        select(is_thrown, Expr::Const(1), select(is_generator, has_jumped, Expr::Const(0)))
    }

    fn begin(&self, frame: &Expr, is_resumed: Expr) -> Vec<Step> {
        let release = self.interpreter.release;
        let code = Expr::Local(CODE);
        let int = |offset| code.clone().offset(offset).load(4);
        let mut count = add(int(release.code.argcount), int(release.code.kwonlyargcount));
        for bit in STAR_PARAMETER_BITS {
            count = add(count, and(shift_right(int(offset::CO_FLAGS), bit), 1));
        }
        let mut steps = vec![
            Step::Let(CODE, self.code(frame)),
            Step::Let(COUNT, count),
            Step::Once { key: code.clone(), steps: self.description(frame) },
            Step::Word(code),
        ];
        if is_resumed == Expr::Const(1) {
            steps.push(word(RESUMED));
            return steps;
        }
        let local = element(frame.clone().offset(release.frame.locals), Expr::Local(PARAMETER));
        let arguments = for_each_parameter(self.value(self.untagged(local)));
        steps.push(Step::If(is_resumed, vec![word(RESUMED)], arguments));
        steps
    }

    fn description(&self, frame: &Expr) -> Vec<Step> {
        let release = self.interpreter.release;
        let code = Expr::Local(CODE);
        let line = code.clone().offset(release.code.firstlineno).load(4);
        let mut steps = vec![word(DESCRIPTION), Step::Word(line)];
        steps.extend(self.name(field(&code, offset::CO_QUALNAME), NAME_LIMIT));
        steps.extend(self.name(field(&code, offset::CO_FILENAME), PATH_LIMIT));

        // The first of a module's globals is its `__name__`.
        let globals = field(frame, release.frame.globals);
        let key = values::dict_key(&globals, Expr::Const(0));
        let mut first = self.name(key.clone().load(8), PARAMETER_NAME_LIMIT);
        first.extend(self.name(field(&key, 8), NAME_LIMIT));
        let is_split = field(&globals, offset::MA_VALUES);
        let has_first = select(is_split, Expr::Const(0), field(&globals, offset::MA_USED));
        steps.push(Step::If(has_first, first, vec![word(tag::ABSENT), word(tag::ABSENT)]));

        steps.push(Step::Copy(Read::Bytes {
            address: field(&code, offset::CO_LOCALSPLUSKINDS).offset(offset::BYTES_TEXT),
            length: Expr::Local(COUNT),
            limit: MOST_PARAMETERS,
        }));
        let names = field(&code, offset::CO_LOCALSPLUSNAMES).offset(release.tuple_items);
        let name = self.name(element(names, Expr::Local(PARAMETER)), PARAMETER_NAME_LIMIT);
        steps.extend(for_each_parameter(name));
        steps
    }
}

fn plan(event: Event, frame: &Expr, condition: Option<Expr>, steps: Vec<Step>) -> Plan {
    let walk = Walk { label: event as u32, frame: frame.clone(), steps };
    Plan { condition, reads: vec![Read::Walk(walk.into())], ..Plan::default() }
}

fn for_each_parameter(steps: Vec<Step>) -> Vec<Step> {
    let count = Expr::Local(COUNT);
    vec![
        Step::Word(count.clone()),
        Step::Repeat { counter: PARAMETER, count, limit: MOST_PARAMETERS, steps },
    ]
}

fn word(value: u64) -> Step {
    Step::Word(Expr::Const(value))
}

/// The word at an offset in an object.
fn field(object: &Expr, offset: i64) -> Expr {
    object.clone().offset(offset).load(8)
}

/// A word of an array.
fn element(array: Expr, index: Expr) -> Expr {
    add(array, times(index, 8)).load(8)
}

fn add(left: Expr, right: Expr) -> Expr {
    Expr::binary(BinaryOp::Add, left, right)
}

fn times(value: Expr, factor: u64) -> Expr {
    Expr::binary(BinaryOp::Mul, value, Expr::Const(factor))
}

fn and(value: Expr, mask: u64) -> Expr {
    Expr::binary(BinaryOp::And, value, Expr::Const(mask))
}

fn shift_right(value: Expr, bits: u64) -> Expr {
    Expr::binary(BinaryOp::Shr, value, Expr::Const(bits))
}

fn equal(left: Expr, right: Expr) -> Expr {
    Expr::binary(BinaryOp::Eq, left, right)
}

/// As [`Expr::select`], but a constant test is decided now.
fn select(test: Expr, then: Expr, otherwise: Expr) -> Expr {
    match test {
        Expr::Const(0) => otherwise,
        Expr::Const(_) => then,
        _ if then == otherwise => then,
        _ => Expr::select(test, then, otherwise),
    }
}
