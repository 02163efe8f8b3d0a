//! Probes of whole calls: what is read at the entry and what at the return, and what becomes of
//! several probes and triggers on one function.

use callscope_arch::Registers;
use callscope_model::{Expr, Location, Read, Storage, Target};

use super::evaluate::{Evaluated, Evaluator};
use super::{CaptureError, MAX_PROBES_OF_A_PLACE, Scope, check_items, logic};
use crate::Spec;
use crate::spec::term::{Item, Term};

/// As [`super::check`], for a probe of calls. Each scope is that of its target's entry.
pub fn check_call<'a>(
    spec: &Spec,
    calls: impl IntoIterator<Item = (&'a dyn Scope, &'a Target)>,
) -> Result<(), CaptureError> {
    check_items(spec, calls, |item, (scope, target)| {
        let exit = is_read_at_return(spec, item).then_some(&target.function.exit);
        Evaluator::new(*scope, &target.capture, exit).check(item)
    })
}

/// Applies probes and triggers to a `target` that shows a function's parameters and result.
///
/// Gives one target, or a trigger and a plain one whose conditions exclude each other. A condition
/// that `target` has is kept. A spec whose condition cannot be evaluated is left out, and comes
/// back with the reason.
pub fn compile_call<'a>(
    target: Target,
    probes: &[&'a Spec],
    triggers: &[&'a Spec],
    scope: &dyn Scope,
) -> (Vec<Target>, Vec<(&'a Spec, CaptureError)>) {
    if !probes.iter().chain(triggers).any(|spec| spec.reads_values()) {
        return (vec![Target { trigger: !triggers.is_empty(), ..target }], Vec::new());
    }
    if probes.len() + triggers.len() > MAX_PROBES_OF_A_PLACE {
        let refuse = |spec: &&'a Spec| (*spec, CaptureError::too_many_probes());
        return (Vec::new(), probes.iter().chain(triggers).map(refuse).collect());
    }
    let mut both = target.clone();
    let mut entry = Evaluator::new(scope, &target.capture, None);
    let mut exit = Evaluator::new(scope, &target.capture, Some(&target.function.exit));
    let is_alone = probes.len() + triggers.len() == 1;
    let mut errors = Vec::new();
    let mut probe_tests = Vec::new();
    let mut trigger_tests = Vec::new();
    let mut return_tests = Vec::new();
    let is_trigger = (0..).map(|index| index >= probes.len());
    for (spec, is_trigger) in probes.iter().chain(triggers).zip(is_trigger) {
        let (at_entry, at_return) = match tests(spec, is_trigger, &mut entry, &mut exit) {
            Ok(tests) => tests,
            Err(error) => {
                errors.push((*spec, error));
                continue;
            }
        };
        // The return does not know which probe let the call in, so each tests its entry again.
        let again = if is_alone { None } else { exit.test(spec.condition.iter()).ok().flatten() };
        return_tests.push((at_return, again));
        if is_trigger {
            trigger_tests.push(at_entry);
        } else {
            probe_tests.push(at_entry);
        }
        for item in &spec.items {
            if is_read_at_return(spec, item) {
                exit.add(item, &mut both.function.exit);
            } else {
                entry.add(item, &mut both.capture);
            }
        }
    }
    let exit = &mut both.function.exit;
    if return_tests.iter().any(|(own, _)| own.is_some()) {
        let tests = return_tests.into_iter().map(|(own, again)| again.or(own));
        exit.keep_if = logic::any(tests.collect()).map(|test| exit.plan.add(Read::Word(test)));
    }
    both.capture.plan.keeps_arguments |= exit.plan.reads_entry();
    (split(both, probe_tests, trigger_tests), errors)
}

fn is_read_at_return(spec: &Spec, item: &Item) -> bool {
    spec.reads_at_return() || matches!(item, Item::Value { term, .. } if term.needs_result())
}

/// The parts of a condition for the entry and for the return.
fn tests(
    spec: &Spec,
    is_trigger: bool,
    entry: &mut Evaluator<'_>,
    exit: &mut Evaluator<'_>,
) -> Evaluated<(Option<Expr>, Option<Expr>)> {
    // A test of the arguments alone gives the same answer at the entry, where it costs less and
    // also covers a function that leaves by a tail call.
    let must_wait = |part: &&Term| {
        part.needs_result()
            || spec.reads_at_return()
                && (part.contains(&|term| matches!(term, Term::Register(_) | Term::StackPointer))
                    || entry.test([*part].into_iter()).is_ok_and(|test| {
                        test.iter().any(|it| can_change(it, entry.scope.options().registers()))
                    }))
    };
    let parts = spec.condition.iter().flat_map(Term::conjuncts);
    let (late, early): (Vec<_>, Vec<_>) = parts.partition(must_wait);
    if is_trigger && !late.is_empty() {
        let message = "a trigger is decided when the call begins, before its result is known";
        return Err(CaptureError::new(message, "test the result in a probe, not in a trigger"));
    }
    Ok((entry.test(early.into_iter())?, exit.test(late.into_iter())?))
}

/// Whether an expression reads anything but arguments, in registers or on the stack.
fn can_change(expr: &Expr, registers: &Registers) -> bool {
    let is_in_memory = |part: &Expr| matches!(part, Expr::Load(..));
    let is_on_stack = |address: &Expr| {
        address.contains(&|part| registers.register_of(part) == Some(registers.stack_pointer))
            && !address.contains(&is_in_memory)
    };
    expr.contains(&|part| match part {
        Expr::Load(address, _) => !is_on_stack(address),
        Expr::TextIs(..) | Expr::CommIs(_) | Expr::Task(_) => true,
        _ => false,
    })
}

fn split(target: Target, probes: Vec<Option<Expr>>, triggers: Vec<Option<Expr>>) -> Vec<Target> {
    let with = |trigger, condition| {
        let mut target = Target { trigger, ..target.clone() };
        logic::narrow(&mut target.capture.plan, condition);
        target
    };
    match (probes.is_empty(), triggers.is_empty()) {
        (true, true) => Vec::new(),
        (false, true) => vec![with(false, logic::any(probes))],
        (true, false) => vec![with(true, logic::any(triggers))],
        (false, false) => {
            let Some(fires) = logic::any(triggers) else { return vec![with(true, None)] };
            let rests = logic::not(logic::false_on_null(fires.clone()));
            let shown = logic::and(rests, logic::any(probes).unwrap_or(logic::TRUE));
            vec![with(true, Some(fires)), with(false, Some(shown))]
        }
    }
}

/// How a return reads what was at `location` on entry. Memory is read as it is by then.
pub(super) fn seen_from_return(location: &Location, scope: &dyn Scope) -> Location {
    let registers = scope.options().registers();
    let storage = |storage: &Storage| match storage {
        Storage::Memory(address) => from_kept_registers(address, registers).map(Storage::Memory),
        Storage::Value(word) => from_kept_registers(word, registers).map(Storage::Value),
        Storage::Vector(_) | Storage::FloatStack(_) => None,
        Storage::Const(_) | Storage::Missing => Some(storage.clone()),
    };
    let seen = match location {
        Location::Whole(whole) if !scope.arguments_survive() => storage(whole).map(Location::Whole),
        Location::Pieces(pieces) if !scope.arguments_survive() => {
            let piece = |(part, size): &(Storage, u32)| Some((storage(part)?, *size));
            pieces.iter().map(piece).collect::<Option<_>>().map(Location::Pieces)
        }
        _ => Some(location.clone()),
    };
    let why = "only the first six integer argument registers are kept until the return";
    seen.unwrap_or_else(|| Location::Unavailable(why.into()))
}

fn from_kept_registers(expr: &Expr, registers: &Registers) -> Option<Expr> {
    let inner = |expr: &Expr| from_kept_registers(expr, registers).map(Box::new);
    Some(match expr {
        Expr::Reg(register) => registers.on_entry(*register)?,
        Expr::Argument(_) => registers.on_entry(registers.register_of(expr)?)?,
        Expr::Vector(_) | Expr::Result(_) | Expr::StackPointer | Expr::ReturnAddress => {
            return None;
        }
        Expr::Load(address, size) => Expr::Load(inner(address)?, *size),
        Expr::Unary(op, operand) => Expr::Unary(*op, inner(operand)?),
        Expr::Binary(op, left, right) => Expr::Binary(*op, inner(left)?, inner(right)?),
        Expr::Select(parts) => {
            let [test, then, otherwise] =
                parts.each_ref().map(|it| from_kept_registers(it, registers));
            Expr::select(test?, then?, otherwise?)
        }
        _ => expr.clone(),
    })
}
