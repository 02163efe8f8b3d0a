//! Where the values of a Rust function are. Its ABI is unspecified, so parameters come from the
//! debug info alone, and a result only where the code bears out what its layout predicts.

use callscope_code::Carrier;
use callscope_model::{BinaryOp, Expr, Location, Reg, Storage, Type, TypeId, TypeSource};

use super::subject::{Sighting, Subject, sources};
use super::{DROPPED, OPTIMISED_OUT};
use crate::abi::rust::{Scalar, scalars};
use crate::abi::{
    Locations, UNCERTAIN, in_memory, locate as locate_c, register, storages, unavailable,
};
use crate::types::{size_of, strip};

pub(super) fn locate(subject: &Subject<'_>) -> Locations {
    let sightings = subject.sightings();
    let pairs = subject.function.parameters.iter().zip(&sightings);
    let parameters =
        pairs.map(|(variable, seen)| parameter(subject, variable.ty, seen, &sightings)).collect();
    let failure = if subject.function.is_clone_or_rewritten { DROPPED } else { UNCERTAIN };
    Locations { parameters, result: result(subject, &sightings).unwrap_or(unavailable(failure)) }
}

fn parameter(subject: &Subject<'_>, ty: TypeId, seen: &Sighting, all: &[Sighting]) -> Location {
    let size = size_of(subject.dwarf, ty);
    match &seen.location {
        _ if size == Some(0) => Location::Pieces(Vec::new()),
        // A block of memory is passed by its address. When that goes on the stack, LLVM describes
        // the slot as if it held the value itself, as under `extern "C"` it would.
        Some(Location::Whole(Storage::Memory(slot)))
            if let Some(start) = subject.stack_offset(slot)
                && size > Some(8)
                && scalars(subject.dwarf, ty).is_none() =>
        {
            let mut others = all.iter().flat_map(|other| &other.location).flat_map(storages);
            let is_overlapped = others.any(|other| {
                matches!(other, Storage::Memory(at) if subject.stack_offset(at) == start.checked_add(8))
            });
            if is_overlapped { in_memory(slot.clone().load(8)) } else { unavailable(UNCERTAIN) }
        }
        Some(location) => location.clone(),
        None => unavailable(OPTIMISED_OUT),
    }
}

fn result(subject: &Subject<'_>, sightings: &[Sighting]) -> Option<Location> {
    let Subject { function, body, registers, .. } = subject;
    let &[first, second, ..] = registers.results else { return None };
    let pair = [first, second].map(Carrier::General);
    let result_address = Carrier::General(registers.result_address);
    let size = size_of(subject.dwarf, function.result)?;
    let is_primitive = !matches!(*strip(subject.dwarf, function.result), Type::Aggregate(_));
    // If a result is in memory, its address is the first argument, or has a register of its own.
    let is_an_argument = registers.arguments.contains(&registers.result_address);
    let first_parameter = function.parameters.iter().zip(sightings).find_map(|(variable, seen)| {
        let is_float = |source: &Carrier| matches!(source, Carrier::Vector(_));
        let is_passed = size_of(subject.dwarf, variable.ty) != Some(0);
        (is_passed && (seen.sources.is_empty() || !seen.sources.iter().all(is_float)))
            .then_some(seen)
    });
    let is_direct = first_parameter
        .filter(|_| is_an_argument)
        .map(|seen| seen.sources.contains(&result_address));
    let takes_no_address = is_direct.unwrap_or_else(|| !body.receives(result_address));

    let is_floats = || {
        let by_c =
            locate_c(subject.dwarf.architecture(), subject.dwarf, &[], function.result).result;
        storages(&by_c).any(|storage| matches!(storage, Storage::Vector(_)))
    };

    let (location, is_confirmed) = match scalars(subject.dwarf, function.result).as_deref() {
        Some([]) => return Some(Location::Pieces(Vec::new())),
        Some([Scalar { size: 16, is_float: false, .. }]) => {
            (Location::Pieces(vec![(register(first), 8), (register(second), 8)]), takes_no_address)
        }
        // A `repr(C)` struct around a float goes in an integer register.
        Some(all @ [only]) => {
            (in_registers(all, registers.results), is_primitive || !only.is_float)
        }
        // Under `extern "C"` a pair may share a register, which two whole words cannot.
        Some(all @ [_, last]) if size <= 16 => {
            (in_registers(all, registers.results), last.offset == 8 && takes_no_address)
        }
        _ if size <= 8 => {
            let is_elsewhere =
                [pair[1], Carrier::Vector(0)].iter().any(|at| body.sets_before_return(*at));
            if is_elsewhere {
                return None;
            }
            (Location::Whole(register(first)), true)
        }
        _ if !is_an_argument && size <= 16 && takes_no_address => return None,
        // Under `extern "C"`, up to four floats come back in vector registers.
        _ if !is_an_argument && takes_no_address && is_floats() => return None,
        _ if !is_an_argument => return subject.result_in_memory(sightings),
        _ if size <= 16 && first_parameter.is_some_and(|seen| seen.sources.is_empty()) => {
            return None;
        }
        _ if size <= 16 && body.sets_before_return(pair[1]) => return None,
        _ if function.optimised => return subject.result_in_memory(sightings),
        _ if is_direct == Some(true) => return None,
        _ => return Some(in_memory(Expr::Reg(first))),
    };
    let carriers = sources(&location);
    let is_set = |at: &Carrier| body.sets_before_return(*at) || body.returns(*at);
    // A float that is returned as it was passed is in its place already.
    let is_handed_back = |at: &Carrier| {
        let mut parameters = function.parameters.iter().zip(sightings);
        parameters.any(|(variable, seen)| variable.ty == function.result && seen.sources == [*at])
    };
    let is_there = match carriers[..] {
        // Whatever is dropped from a pair, the rest moves to the first register.
        _ if carriers == pair && function.is_clone_or_rewritten => body.returns(pair[1]),
        _ if function.is_clone_or_rewritten => subject.returns_in(&location),
        _ if is_confirmed => carriers.iter().all(|at| body.may_change(*at) || is_handed_back(at)),
        _ if carriers == pair => is_set(&pair[1]),
        [Carrier::Vector(0), second @ Carrier::Vector(1)] => is_set(&second),
        _ => carriers.iter().all(is_set),
    };
    if is_there { Some(location) } else { None }
}

/// Each scalar takes the next result register of its kind.
fn in_registers(scalars: &[Scalar], results: &[Reg]) -> Location {
    let mut integers = results.iter().copied();
    let mut floats = 0..;
    let mut pieces = Vec::new();
    let mut end = 0;
    for scalar in scalars {
        let storage = match scalar {
            Scalar { is_float: true, .. } => floats.next().map(Storage::Vector),
            Scalar { is_bit: true, .. } => integers.next().map(|general| {
                Storage::Value(Expr::binary(BinaryOp::And, Expr::Reg(general), Expr::Const(1)))
            }),
            _ => integers.next().map(register),
        };
        if scalar.offset > end {
            pieces.push((Storage::Missing, scalar.offset - end));
        }
        pieces.push((storage.unwrap_or(Storage::Missing), scalar.size));
        end = scalar.offset + scalar.size;
    }
    Location::from_pieces(pieces)
}
