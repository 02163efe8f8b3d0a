//! Finds the loops whose code does several of the source's turns each time round.

use callscope_model::FileAddress;
use rustc_hash::FxHashMap;

use super::MergedTurns;
use super::turns::Turns;
use crate::Subprogram;
use crate::flow::{Flow, Node};
use crate::line_table::LineTable;
use crate::loops::Loops;

#[derive(Default)]
pub(super) struct MergedLoops {
    loops: Loops,
    /// For each loop that LLVM may have unrolled, by its head: how many turns it does at a time.
    /// GCC's rows show every turn.
    unrolled: FxHashMap<FileAddress, usize>,
}

impl MergedLoops {
    pub fn find(function: &Subprogram, flow: &Flow, table: &LineTable, turns: &Turns) -> Self {
        if !function.optimised {
            return MergedLoops::default();
        }
        let loops = Loops::of(flow);
        let heads = loops.iter().filter_map(|it| flow.node(it.head));
        let straight = heads.filter(|it| function.compiler.is_llvm() && flow.is_in_loop(*it, 1));
        let count = |head: Node| {
            let found = 1 + flow.straight(head).filter(|node| turns.contains_key(node)).count();
            (flow.steps[head].address, found.max(repeats(flow, table, head)))
        };
        MergedLoops { unrolled: straight.map(count).collect(), loops }
    }

    /// `probed` has all the places of the line that `node` is one of.
    pub fn at(&self, flow: &Flow, node: Node, probed: &[Node]) -> Option<MergedTurns> {
        let around = self.loops.innermost(flow.steps[node].address)?;
        if around.is_vectorised {
            return Some(MergedTurns::Vectorised);
        }
        let turns = *self.unrolled.get(&around.head)?;
        let inside = probed.iter().filter(|other| around.contains(flow.steps[**other].address));
        (inside.count() < turns).then_some(MergedTurns::Unrolled)
    }
}

/// How many turns a loop with no branches of its own seems to have been unrolled to: most of its
/// instructions then come that many times, each time for the same column.
fn repeats(flow: &Flow, table: &LineTable, head: Node) -> usize {
    let mut copies = FxHashMap::<_, usize>::default();
    for step in flow.straight(head).map(|node| &flow.steps[node]) {
        let position = table.row_at(step.address).map(|row| (row.file, row.line, row.column));
        *copies.entry((step.is_setup, position, step.instruction.code())).or_default() += 1;
    }
    let working = copies.iter().filter(|((is_setup, ..), _)| !is_setup);
    let most = working.map(|(_, count)| *count).max().unwrap_or(1);
    // One turn often needs an instruction fewer.
    let repeated: usize = copies.values().filter(|count| **count >= (most - 1).max(2)).sum();
    if repeated * 2 >= copies.values().sum() { most } else { 1 }
}
