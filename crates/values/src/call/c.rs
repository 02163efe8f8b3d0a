//! Where the values of a C or C++ function are: by the ABI, unless there is a sign that the
//! function does not follow it.

use callscope_dwarf::{Compiler, Variable};
use callscope_model::{Expr, Location, Storage, Type, TypeId, TypeSource};

use super::subject::{Sighting, Subject, sources, sources_of};
use super::{DROPPED, OPTIMISED_OUT, undecided};
use crate::abi::{Locations, UNCERTAIN, Variant, locate_by, retain, storages, unavailable};
use crate::types::{find_nested, peek, size_of, strip};

pub(super) fn locate(subject: &Subject<'_>) -> Locations {
    let function = subject.function;
    let sightings = subject.sightings();
    let abi = convention(subject, &sightings);
    let all = || function.parameters.iter().zip(&sightings).zip(&abi.parameters);
    // LLVM may change the signature of a function whose callers it all knows, and keep its name.
    let by_llvm = function.optimised && function.compiler != Compiler::Gcc;
    let is_local = by_llvm && !is_global(subject);
    let is_contradicted = all().any(|((_, seen), expected)| contradicts(subject, seen, expected));
    let may_be_changed = |((variable, seen), expected): ((&Variable, &Sighting), &Location)| {
        let is_seen_whole = sources(expected).iter().all(|source| seen.sources.contains(source));
        !is_seen_whole
            && (!subject.marks_rewrites() || may_be_promoted(subject, variable.ty, expected))
    };
    let may_be_rewritten = function.is_clone_or_rewritten
        || is_local && (is_contradicted || all().any(may_be_changed))
        || is_contradicted && !function.optimised;

    let locate = |((variable, seen), expected): ((&Variable, &Sighting), &Location)| {
        let or = |why| seen.location.clone().unwrap_or(unavailable(why));
        match expected {
            _ if may_be_rewritten => or(OPTIMISED_OUT),
            Location::Unavailable(_) => or(UNCERTAIN),
            _ if is_contradicted && !confirms(subject, seen, expected) => unavailable(UNCERTAIN),
            _ if by_llvm => without_unused(subject, variable, seen, expected),
            _ => expected.clone(),
        }
    };
    let parameters = all().map(locate).collect();

    // LLVM stops computing a constant result, and then removes it from the signature and says so.
    // It leaves out the second step if the address of one of the function's labels is taken.
    let may_be_dropped = function.is_clone_or_rewritten
        || is_local && (!subject.marks_rewrites() || subject.dwarf.has_labels(function));
    let result = match &abi.result {
        Location::Whole(Storage::Memory(address))
            if is_local || may_be_dropped && matches!(address, Expr::Entry(_)) =>
        {
            subject.result_in_memory(&sightings)
        }
        expected if (may_be_dropped || is_contradicted) && !sources(expected).is_empty() => {
            if subject.returns_in(expected) {
                Some(abi.result)
            } else {
                None
            }
        }
        Location::Whole(Storage::FloatStack(_)) if may_be_dropped => None,
        _ => Some(abi.result),
    };
    Locations { parameters, result: result.unwrap_or(unavailable(DROPPED)) }
}

/// Whether LLVM could pass what a pointer in the value points to instead, which it does not record.
fn may_be_promoted(subject: &Subject<'_>, ty: TypeId, expected: &Location) -> bool {
    let is_scalar = |ty| matches!(*peek(subject.dwarf, ty), Type::Base { .. } | Type::Enum { .. });
    let is_struct = |ty| matches!(*peek(subject.dwarf, ty), Type::Aggregate(_));
    match &*strip(subject.dwarf, ty) {
        Type::Aggregate(aggregate) if !matches!(expected, Location::Whole(Storage::Memory(_))) => {
            find_nested(subject.dwarf, aggregate, |member| {
                !is_scalar(member.ty) && !is_struct(member.ty)
            })
            .is_some()
        }
        _ => !is_scalar(ty),
    }
}

/// Link-time optimisation makes external functions local too, which only the symbol shows.
fn is_global(subject: &Subject<'_>) -> bool {
    subject.function.external
        && subject.body.code.elf.symbols_at(subject.body.entry).iter().any(|symbol| symbol.global)
}

/// The places that the function's calling convention gives. Gcc does not say when that is
/// Microsoft's, so it is told by where the parameters are seen.
fn convention(subject: &Subject<'_>, sightings: &[Sighting]) -> Locations {
    let Subject { dwarf: types, function, .. } = *subject;
    let parameters: Vec<TypeId> = function.parameters.iter().map(|known| known.ty).collect();
    let architecture = types.elf().architecture();
    let fits = |abi: &Locations| {
        !sightings.iter().zip(&abi.parameters).any(|(seen, at)| contradicts(subject, seen, at))
    };
    let locate = |variant| {
        let values = parameters.iter().copied().chain([function.result]);
        let place = |types: &dyn TypeSource| {
            locate_by(architecture, variant, types, &parameters, function.result)
        };
        undecided::locate(types, values, place, fits)
    };
    let mut abi = locate(Variant::Usual);
    let is_uncertain = abi.parameters.last().unwrap_or(&abi.result) == &unavailable(UNCERTAIN);
    if is_uncertain && subject.body.uses_wide_vectors() {
        abi = locate(Variant::WideVectors);
    }
    if fits(&abi) || function.is_clone_or_rewritten {
        return abi;
    }
    let foreign = locate(Variant::Foreign);
    if fits(&foreign) { foreign } else { abi }
}

fn confirms(subject: &Subject<'_>, seen: &Sighting, expected: &Location) -> bool {
    let takes_nothing = storages(expected).next().is_none();
    (takes_nothing || !seen.sources.is_empty()) && !contradicts(subject, seen, expected)
}

fn contradicts(subject: &Subject<'_>, seen: &Sighting, expected: &Location) -> bool {
    let registers = sources(expected);
    if registers.is_empty() {
        return false;
    }
    // A small class takes the same register by value as by reference, and only clang says which.
    let is_behind_pointer = |location: &Location| {
        storages(location)
            .any(|it| matches!(it, Storage::Memory(at) if subject.stack_offset(at).is_none()))
    };
    let differs_in_kind = subject.function.compiler == Compiler::Gcc
        && seen
            .location
            .as_ref()
            .is_some_and(|it| is_behind_pointer(it) != is_behind_pointer(expected));
    differs_in_kind || !seen.sources.iter().all(|source| registers.contains(source))
}

/// LLVM's callers pass nothing for a parameter that the function does not use, even if it is
/// external, so a register counts only if the debug info names it or the code reads it.
fn without_unused(
    subject: &Subject<'_>,
    parameter: &Variable,
    seen: &Sighting,
    expected: &Location,
) -> Location {
    let is_passed = |storage: &Storage| match (storage, &sources_of(storage)[..]) {
        (_, [carrier]) if seen.sources.contains(carrier) => true,
        (Storage::Memory(Expr::Load(slot, _)), _) => subject.uses_stack_argument(slot, 8),
        (Storage::Memory(slot), [base]) if *base == subject.stack() => {
            subject.uses_stack_argument(slot, size_of(subject.dwarf, parameter.ty).unwrap_or(0))
        }
        (_, carriers) => carriers.iter().all(|carrier| subject.body.receives(*carrier)),
    };
    // A parameter that stays one argument is passed whole or not at all.
    let is_one_argument = !subject.registers.splits_arguments;
    match storages(expected).next() {
        Some(_) if is_one_argument && storages(expected).any(is_passed) => expected.clone(),
        Some(_) => retain(expected, is_passed).unwrap_or(unavailable(OPTIMISED_OUT)),
        None => expected.clone(),
    }
}
