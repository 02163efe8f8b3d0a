//! Finds where the iterations of an unrolled loop begin, which LLVM's line table does not show.
//!
//! The loop's counter gives them away: it gets a new location for each iteration, which is the last one
//! plus a constant, and each time the code is back at the same line and column.

use callscope_arch::Registers;
use callscope_code::{Effects, Graph, Node};
use callscope_dwarf::{Dwarf, LineTable, Subprogram};
use callscope_model::{Expr, Location, Storage};
use rustc_hash::FxHashMap;

use crate::counters::{is_first_step, is_step};

/// For each iteration that follows another with no branch between them, its first instruction and the
/// other's.
pub(crate) type Iterations = FxHashMap<Node, Node>;

pub(crate) fn iterations(
    dwarf: &Dwarf,
    function: &Subprogram,
    graph: &Graph,
    table: &LineTable,
    registers: &'static Registers,
) -> Iterations {
    let address = |node: Node| graph.address(node);
    let position = |node| table.row_at(address(node)).map(|row| (row.file, row.line, row.column));
    let mut iterations = Iterations::default();
    if !function.optimised || !function.compiler.is_llvm() {
        return iterations;
    }
    for (variable, changes) in dwarf.moving_variables(function) {
        let value = |node| match dwarf.location(&variable, function, address(node)) {
            Location::Whole(Storage::Value(value)) => Some(value),
            _ => None,
        };
        for &[last, next] in changes.array_windows() {
            let Some(to) = graph.node(next) else { continue };
            // The first iteration's location may have held since before the loop.
            let from = (0..=to).rfind(|node| address(*node) <= last || graph.starts_block(*node));
            if let Some(from) = from.filter(|from| *from < to)
                && position(from).is_some_and(|it| it.1 != 0 && Some(it) == position(to))
                && let Some((before, after)) = value(from).zip(value(to))
                && (is_step(&before, &after) || is_first_step(&before, &after))
                // Otherwise it is the same value, described anew, or a macro that counts.
                && (from..to).all(|node| !Effects::none(registers).with(&graph.steps[node].instruction).reach(&before))
                && (matches!(before, Expr::Const(_)) || graph.is_in_simple_loop(to))
            {
                iterations.insert(to, from);
            }
        }
    }
    iterations
}
