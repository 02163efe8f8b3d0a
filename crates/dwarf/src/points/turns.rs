//! Finds where the turns of an unrolled loop begin, which LLVM's line table does not show.
//!
//! The loop's counter gives them away: it gets a new location for each turn, which is the last one
//! plus a constant, and each time the code is back at the same line and column.

use callscope_model::{Expr, FileAddress, Location, Storage};
use rustc_hash::FxHashMap;

use crate::counters::{is_first_step, is_step};
use crate::flow::{Flow, Node};
use crate::line_table::LineTable;
use crate::location_list;
use crate::{Dwarf, Effects, Subprogram, Variable};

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
    for (die, list) in dwarf.units.die(function.die).iter().flat_map(location_list::of_variables) {
        let changes: Vec<FileAddress> = list.starts().collect();
        let value = |node| {
            let variable = Variable::new(&die.clone().lineage());
            match dwarf.described_location(&variable, function, address(node)) {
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
                && (is_step(&before, &after) || is_first_step(&before, &after))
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
