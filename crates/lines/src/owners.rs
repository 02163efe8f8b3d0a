//! Which copy of which source function a row of the line table is about.

use std::sync::Arc;

use callscope_code::{Graph, Node};
use callscope_dwarf::{Body, Row};
use rustc_hash::FxHashMap;

use crate::rows::marks_statements;

pub(crate) struct Owners<'a> {
    bodies: &'a [Arc<Body>],
    /// For each instruction, the innermost body whose ranges hold it.
    innermost: Vec<usize>,
    /// For each file, the bodies defined in it, sorted by line.
    by_file: FxHashMap<Arc<str>, Vec<usize>>,
}

impl<'a> Owners<'a> {
    pub fn new(bodies: &'a [Arc<Body>], graph: &Graph) -> Owners<'a> {
        let mut innermost = vec![0; graph.steps.len()];
        let mut by_file = FxHashMap::<_, Vec<usize>>::default();
        let node = |address| graph.steps.partition_point(|step| step.instruction.address < address);
        for (index, body) in bodies.iter().enumerate() {
            for range in &body.ranges {
                innermost[node(range.start)..node(range.end)].fill(index);
            }
            if let Some(file) = &body.file {
                by_file.entry(Arc::clone(file)).or_default().push(index);
            }
        }
        by_file.values_mut().for_each(|list| list.sort_by_key(|index| bodies[*index].line));
        Owners { bodies, innermost, by_file }
    }

    /// A statement's row can stand at an instruction of another function, so for GCC the line
    /// decides the function, and the address only which copy.
    pub fn of(&self, node: Node, row: &Row, file: &str) -> usize {
        let holder = self.innermost[node];
        if !marks_statements(&self.bodies[0].function) {
            return holder;
        }
        let Some(in_file) = self.by_file.get(file) else { return holder };
        let body = |index: &usize| &*self.bodies[*index];
        let above = &in_file[..in_file.partition_point(|index| body(index).line <= Some(row.line))];
        let is_here = |body: &Body| body.entry == row.address || body.contains(row.address);
        // The lines after a lambda are those of the function around it.
        let nearest =
            above.iter().map(body).rfind(|b| is_here(b) || !b.name.contains("operator()"));
        let Some(nearest) = nearest else { return holder };
        let copies = above.iter().rev().filter(|index| body(index).origin == nearest.origin);
        let rank = |index: &&usize| {
            let copy = body(index);
            let begins = copy.entry == row.address && copy.entry_view <= Some(row.view);
            let edges = copy.ranges.iter().flat_map(|range| [range.start, range.end]);
            let distance =
                edges.chain([copy.entry]).map(|edge| edge.0.abs_diff(row.address.0)).min();
            let latest = std::cmp::Reverse(if begins { copy.entry_view } else { None });
            (!begins, latest, if copy.contains(row.address) { None } else { distance })
        };
        copies.min_by_key(rank).copied().unwrap_or(holder)
    }
}
