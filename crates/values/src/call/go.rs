//! The parameters and results of a Go function.

use callscope_arch::Registers;
use callscope_dwarf::{Dwarf, Subprogram, Variable};
use callscope_model::{Field, Location, Member, Piece, Plan, Shape, Source, Storage};

use super::{CallValues, Parameter};
use crate::abi::UNCERTAIN;
use crate::abi::go::Assigner;
use crate::abi::{storages, unavailable};
use crate::go::{Runtime, interface};
use crate::{Options, field, shape};

/// The locations of the parameters, and those of the results.
type Places = (Vec<Location>, Vec<Location>);

pub(super) fn capture(
    call: &mut CallValues,
    runtime: &Runtime<'_>,
    dwarf: &Dwarf,
    function: &Subprogram,
    options: &Options,
) {
    let (parameters, results) = locate(runtime, dwarf, function);
    let show = |plan: &mut Plan, Parameter { name, ty, location }: &Parameter| {
        interface::field(plan, runtime, dwarf, name, *ty, location, options)
            .unwrap_or_else(|| field(plan, dwarf, name, *ty, location, options))
    };
    // The compiler names a blank parameter `~p0`, and no function can use one.
    call.parameters =
        parameters.into_iter().filter(|known| !known.name.starts_with(['~', '.'])).collect();
    call.at_entry.args =
        call.parameters.iter().map(|known| show(&mut call.at_entry.plan, known)).collect();
    let mut fields: Vec<Field> =
        results.iter().map(|known| show(&mut call.at_exit.plan, known)).collect();
    call.at_exit.value = if fields.len() > 1 { Some(tuple(fields)) } else { fields.pop() };
    match <[_; 1]>::try_from(results) {
        Ok([only]) => call.result = Some(only),
        Err(results) => call.several_results = results,
    }
}

/// Some releases list a result twice.
pub(super) fn results(function: &Subprogram) -> impl Iterator<Item = &Variable> {
    let is_first = |(index, result): &(usize, &Variable)| {
        !function.results[..*index].iter().any(|earlier| earlier.name == result.name)
    };
    function.results.iter().enumerate().filter(is_first).map(|(_, result)| result)
}

/// The ABI places every value, but only if none is missing from the list: debug info leaves out the
/// dictionary of a generic function and, in older releases, blank parameters. The size of the
/// arguments in the runtime's own table tells whether any is.
fn locate(
    runtime: &Runtime<'_>,
    dwarf: &Dwarf,
    function: &Subprogram,
) -> (Vec<Parameter>, Vec<Parameter>) {
    let described: Vec<Location> = function
        .parameters
        .iter()
        .map(|known| dwarf.location(known, function, function.entry))
        .collect();
    // The dictionary comes first, or since Go 1.20 after the receiver.
    let dictionaries: &[Option<usize>] = match function.name.rsplit_once(']') {
        None => &[None],
        Some((_, "")) => &[Some(0), None],
        Some(_) if runtime.release().is_some_and(|release| release < 20) => &[Some(0), None],
        Some(_) => &[Some(1), Some(0), None],
    };
    let is_complete = |(locations, frame_size): &(Places, u64)| {
        let agrees = |(assigned, described)| {
            first_register(described).is_none_or(|first| storages(assigned).any(|at| at == first))
        };
        runtime.arguments_size(function.entry) == Some(*frame_size)
            && locations.0.iter().zip(&described).all(agrees)
    };
    let mut attempts = dictionaries.iter().filter_map(|at| assign_all(dwarf, function, *at));
    let (parameters, located) = match attempts.find(is_complete) {
        Some((places, _)) => places,
        None => locate_with_gaps(dwarf, function, &described),
    };
    let named = |(known, location): (&Variable, Location)| Parameter {
        name: known.name.clone(),
        ty: known.ty,
        location,
    };
    (
        function.parameters.iter().zip(parameters).map(named).collect(),
        results(function).zip(located).map(named).collect(),
    )
}

/// The places that the ABI gives, with a dictionary at that position, and the size of the arguments.
fn assign_all(
    dwarf: &Dwarf,
    function: &Subprogram,
    dictionary: Option<usize>,
) -> Option<(Places, u64)> {
    let mut assigner = Assigner::new(Registers::of(dwarf.elf().architecture()));
    let mut parameters = Vec::new();
    for position in 0..=function.parameters.len() {
        if dictionary == Some(position) {
            assigner.skip_word();
        }
        if let Some(known) = function.parameters.get(position) {
            parameters.push(assigner.assign(dwarf, known.ty)?);
        }
    }
    assigner.start_results();
    let results = results(function).map(|known| assigner.assign(dwarf, known.ty));
    Some(((parameters, results.collect::<Option<_>>()?), assigner.frame_size()))
}

/// Parameters start in the registers that the debug info names, and results in registers do not
/// depend on the parameters.
fn locate_with_gaps(dwarf: &Dwarf, function: &Subprogram, described: &[Location]) -> Places {
    let mut assigner = Assigner::new(Registers::of(dwarf.elf().architecture()));
    let parameter = |(known, described): (&Variable, &Location)| {
        assigner.skip_to(described);
        let assigned = assigner.assign(dwarf, known.ty)?;
        let is_confirmed = storages(&assigned).eq(storages(described));
        match first_register(&assigned) {
            Some(_) => is_confirmed.then_some(assigned),
            None => {
                matches!(described, Location::Whole(Storage::Memory(_))).then(|| described.clone())
            }
        }
    };
    let or_uncertain = |location: Option<Location>| location.unwrap_or(unavailable(UNCERTAIN));
    let parameters =
        function.parameters.iter().zip(described).map(parameter).map(or_uncertain).collect();
    assigner.start_results();
    let result = |known: &Variable| {
        assigner.assign(dwarf, known.ty).filter(|at| first_register(at).is_some())
    };
    (parameters, results(function).map(result).map(or_uncertain).collect())
}

fn first_register(location: &Location) -> Option<&Storage> {
    storages(location).find(|storage| matches!(storage, Storage::Value(_) | Storage::Vector(_)))
}

/// Shows several results as a list, by laying their bytes end to end.
fn tuple(fields: Vec<Field>) -> Field {
    let (mut members, mut all, mut offset): (Vec<Member>, _, _) = (Vec::new(), Vec::new(), 0);
    for Field { shape, source, .. } in fields {
        let (shape, pieces) = match source {
            Source::Pieces(pieces) => (shape, pieces),
            Source::Unavailable(why) => (Shape::Unavailable(why), Vec::new()),
            Source::Whole(_) => (Shape::Unavailable(UNCERTAIN.into()), Vec::new()),
        };
        members.push(shape::field(offset, shape));
        offset += pieces.iter().map(Piece::size).sum::<u32>();
        all.extend(pieces);
        // A value that was cut short must not run on into the next.
        all.push(Piece::Missing { size: 1 });
        offset += 1;
    }
    Field { name: "".into(), shape: Shape::Tuple(members.into()), source: Source::Pieces(all) }
}
