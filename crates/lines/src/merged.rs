//! Finds the loops whose code does several of the source's iterations each time round.

use callscope_arch::Registers;
use callscope_code::{Graph, Loops, Node};
use callscope_dwarf::{LineTable, Subprogram};
use callscope_model::FileAddress;
use rustc_hash::FxHashMap;

use crate::point::MergedIterations;
use crate::unrolled::Iterations;

#[derive(Default)]
pub(crate) struct MergedLoops {
    loops: Loops,
    /// For each loop that LLVM may have unrolled, by its head: how many iterations it does at a time.
    /// GCC's rows show every iteration.
    unrolled: FxHashMap<FileAddress, usize>,
}

impl MergedLoops {
    pub fn find(
        function: &Subprogram,
        graph: &Graph,
        table: &LineTable,
        iterations: &Iterations,
        registers: &'static Registers,
    ) -> Self {
        if !function.optimised {
            return MergedLoops::default();
        }
        let loops = Loops::of(graph, registers);
        let heads = loops.iter().filter_map(|it| graph.node(it.head));
        let straight =
            heads.filter(|it| function.compiler.is_llvm() && graph.is_in_simple_loop(*it));
        let count = |head: Node| {
            let found =
                1 + graph.rest_of_block(head).filter(|node| iterations.contains_key(node)).count();
            (graph.address(head), found.max(repeats(graph, table, head)))
        };
        MergedLoops { unrolled: straight.map(count).collect(), loops }
    }

    /// `probed` has all the places of the line that `node` is one of.
    pub fn at(&self, graph: &Graph, node: Node, probed: &[Node]) -> Option<MergedIterations> {
        let around = self.loops.innermost(graph.address(node))?;
        if around.is_vectorised {
            return Some(MergedIterations::Vectorised);
        }
        let iterations = *self.unrolled.get(&around.head)?;
        let inside = probed.iter().filter(|other| around.contains(graph.address(**other)));
        (inside.count() < iterations).then_some(MergedIterations::Unrolled)
    }
}

/// How many iterations a loop with no branches of its own seems to have been unrolled to: most of its
/// instructions then come that many times, each time for the same column.
fn repeats(graph: &Graph, table: &LineTable, head: Node) -> usize {
    let mut copies = FxHashMap::<_, usize>::default();
    for step in graph.rest_of_block(head).map(|node| &graph.steps[node]) {
        let position =
            table.row_at(step.instruction.address).map(|row| (row.file, row.line, row.column));
        *copies
            .entry((step.instruction.class.is_setup(), position, step.instruction.form))
            .or_default() += 1;
    }
    let working = copies.iter().filter(|((is_setup, ..), _)| !is_setup);
    let most = working.map(|(_, count)| *count).max().unwrap_or(1);
    // One iteration often needs an instruction fewer.
    let repeated: usize = copies.values().filter(|count| **count >= (most - 1).max(2)).sum();
    if repeated * 2 >= copies.values().sum() { most } else { 1 }
}
