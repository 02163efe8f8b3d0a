//! Where the values of a Rust function are. Its ABI is unspecified, so parameters come from the
//! debug info alone, and a result only where the code bears out what its layout predicts.

use callscope_arch::x86_64;
use callscope_model::{BinaryOp, Expr, Location, Storage, Type, TypeId};

use super::subject::{Sighting, Subject, sources, stack_offset};
use super::{DROPPED, OPTIMISED_OUT};
use crate::abi::rust::{Scalar, scalars};
use crate::abi::sysv::UNCERTAIN;
use crate::abi::{Locations, from_pieces, in_memory, register, storages, unavailable};
use crate::code::Carrier;
use crate::types::{size_of, strip};

const RAX: Carrier = Carrier::General(x86_64::RAX);
const RDX: Carrier = Carrier::General(x86_64::RDX);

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
            if let Some(start) = stack_offset(slot)
                && size > Some(8)
                && scalars(subject.dwarf, ty).is_none() =>
        {
            let mut others = all.iter().flat_map(|other| &other.location).flat_map(storages);
            let is_overlapped = others.any(|other| {
                matches!(other, Storage::Memory(at) if stack_offset(at) == start.checked_add(8))
            });
            if is_overlapped { in_memory(slot.clone().load(8)) } else { unavailable(UNCERTAIN) }
        }
        Some(location) => location.clone(),
        None => unavailable(OPTIMISED_OUT),
    }
}

fn result(subject: &Subject<'_>, sightings: &[Sighting]) -> Option<Location> {
    let (function, body) = (subject.function, &subject.body);
    let size = size_of(subject.dwarf, function.result)?;
    let is_primitive = !matches!(*strip(subject.dwarf, function.result), Type::Aggregate(_));
    // If a result is in memory, its address is the first argument.
    let first_parameter = function.parameters.iter().zip(sightings).find_map(|(variable, seen)| {
        let is_float = |source: &Carrier| matches!(source, Carrier::Vector(_));
        let is_passed = size_of(subject.dwarf, variable.ty) != Some(0);
        (is_passed && (seen.sources.is_empty() || !seen.sources.iter().all(is_float)))
            .then_some(seen)
    });
    let is_direct =
        first_parameter.map(|seen| seen.sources.contains(&Carrier::General(x86_64::RDI)));

    let takes_no_address =
        is_direct.unwrap_or_else(|| !body.receives(Carrier::General(x86_64::RDI)));

    let (location, is_confirmed) = match scalars(subject.dwarf, function.result).as_deref() {
        Some([]) => return Some(Location::Pieces(Vec::new())),
        Some([Scalar { size: 16, is_float: false, .. }]) => (
            Location::Pieces(vec![(register(x86_64::RAX), 8), (register(x86_64::RDX), 8)]),
            takes_no_address,
        ),
        // A `repr(C)` struct around a float goes in an integer register.
        Some(all @ [only]) => (in_registers(all), is_primitive || !only.is_float),
        // Under `extern "C"` a pair may share a register, which two whole words cannot.
        Some(all @ [_, second]) if size <= 16 => {
            (in_registers(all), second.offset == 8 && takes_no_address)
        }
        _ if size <= 8 => {
            let is_elsewhere =
                [RDX, Carrier::Vector(0)].iter().any(|at| body.sets_before_return(*at));
            (Some(Location::Whole(register(x86_64::RAX))).filter(|_| !is_elsewhere)?, true)
        }
        _ if size <= 16 && first_parameter.is_some_and(|seen| seen.sources.is_empty()) => {
            return None;
        }
        _ if size <= 16 && body.sets_before_return(RDX) => return None,
        _ if function.optimised => return subject.result_in_memory(sightings),
        _ => return (is_direct != Some(true)).then(|| in_memory(Expr::Reg(x86_64::RAX))),
    };
    let registers = sources(&location);
    let is_set = |at: &Carrier| body.sets_before_return(*at) || body.returns(*at);
    let is_there = match registers[..] {
        // Whatever is dropped from a pair, the rest moves to the first register.
        [RAX, RDX] if function.is_clone_or_rewritten => body.returns(RDX),
        _ if function.is_clone_or_rewritten => subject.returns_in(&location),
        _ if is_confirmed => registers.iter().all(|at| body.may_change(*at)),
        [RAX, RDX] | [Carrier::Vector(0), Carrier::Vector(1)] => is_set(&registers[1]),
        _ => registers.iter().all(is_set),
    };
    is_there.then_some(location)
}

/// Each scalar takes the next result register of its kind.
fn in_registers(scalars: &[Scalar]) -> Location {
    let (mut integers, mut floats) = ([x86_64::RAX, x86_64::RDX].into_iter(), 0..);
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
        pieces.extend((scalar.offset > end).then(|| (Storage::Missing, scalar.offset - end)));
        pieces.push((storage.unwrap_or(Storage::Missing), scalar.size));
        end = scalar.offset + scalar.size;
    }
    from_pieces(pieces)
}
