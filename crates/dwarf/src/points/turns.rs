//! Finds where the turns of an unrolled loop begin, which LLVM's line table does not show.
//!
//! The loop's counter gives them away: it gets a new location for each turn, which is the last one
//! plus a constant, and each time the code is back at the same line and column.

use callscope_model::interpret::Machine;
use callscope_model::{Expr, Location, Storage};
use gimli::constants as c;
use rustc_hash::FxHashMap;

use crate::die::Die;
use crate::flow::{Flow, Node};
use crate::line_table::LineTable;
use crate::location_list::LocationList;
use crate::{Dwarf, Effects, Subprogram, Variable};

/// The most that a counter is taken to grow or shrink by in one turn.
const LARGEST_STEP: u32 = 256;

/// For each turn that follows another with no branch between them, its first instruction and the
/// other's.
pub(super) type Turns = FxHashMap<Node, Node>;

pub(super) fn unrolled(
    dwarf: &Dwarf,
    function: &Subprogram,
    flow: &Flow,
    table: &LineTable,
) -> Turns {
    let address = |node: Node| flow.steps[node].address;
    let position = |node| table.row_at(address(node)).map(|row| (row.file, row.line, row.column));
    let mut turns = Turns::default();
    for die in dwarf.units.die(function.die).iter().flat_map(located_variables) {
        let list = die.value(c::DW_AT_location).and_then(|it| LocationList::read(&die, it).ok());
        let changes: Vec<u64> = list.iter().flat_map(LocationList::starts).collect();
        let value = |node| {
            let variable = Variable::new(&die.clone().lineage());
            match dwarf.location(&variable, function, address(node)) {
                Location::Whole(Storage::Value(value)) => Some(value),
                _ => None,
            }
        };
        for &[last, next] in changes.array_windows() {
            let Some(to) = flow.node(next) else { continue };
            // The first turn's location may have held since before the loop.
            let from = (0..=to).rfind(|node| address(*node) <= last || !flow.runs_on(*node));
            if let Some(from) = from.filter(|from| *from < to)
                && position(from).is_some_and(|it| it.1 != 0 && Some(it) == position(to))
                && let Some((before, after)) = value(from).zip(value(to))
                && is_step(&before, &after)
                // Otherwise it is the same value, described anew, or a macro that counts.
                && (from..to).all(|node| !Effects::of(&flow.steps[node].instruction).reach(&before))
                && (matches!(before, Expr::Const(_)) || flow.is_in_loop(to, 1))
            {
                turns.insert(to, from);
            }
        }
    }
    turns
}

fn located_variables<'a>(function: &Die<'a>) -> impl Iterator<Item = Die<'a>> + use<'a> {
    let (units, unit) = (function.units, function.unit);
    let variables = function.walk().filter(|step| {
        matches!(step.tag(), c::DW_TAG_variable | c::DW_TAG_formal_parameter)
            && step.has(c::DW_AT_location)
    });
    variables.filter_map(move |step| Die::read(units, unit, step.offset))
}

/// Whether two values differ by a little when the registers hold round numbers that are far apart.
fn is_step(before: &Expr, after: &Expr) -> bool {
    let registers = std::array::from_fn(|number| (number as u64 + 1) << 20);
    let machine = Machine { registers, ..Machine::default() };
    machine.evaluate(before).zip(machine.evaluate(after)).is_some_and(|(before, after)| {
        (1..=LARGEST_STEP).contains(&(after.wrapping_sub(before) as i32).unsigned_abs())
    })
}
