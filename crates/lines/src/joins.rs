//! Finds GCC's statements that share an address with a label, but come before it.
//!
//! A statement that ends a block and needs no code, such as a `goto` to the next instruction or the
//! `i = 0` before a loop, gets the address at which other paths join. A probe there would fire for
//! those too. The line table does not show the label, so the order of the statements must tell.

use std::collections::BTreeMap;

use callscope_code::{Class, Graph, Node};
use callscope_dwarf::Row;
use rustc_hash::FxHashSet;

use crate::rows::Line;

/// How many instructions are searched for the statements before one.
const SEARCHED: usize = 256;

/// A line and a column.
type Position = (u32, u32);

/// The statements of one body that can be the last to have begun. `None` is for none at all.
type Latest = FxHashSet<Option<Position>>;

pub(crate) struct Joins<'a> {
    pub graph: &'a Graph,
    /// For each instruction, the rows at which lines can start there.
    pub starts: &'a [Vec<(Line, Row)>],
    /// For each instruction, the file and the line that it was made for.
    pub code_lines: &'a [(u32, u32)],
    /// The instructions at which each line starts.
    pub lines: &'a BTreeMap<Line, Vec<Node>>,
    /// Whether a body's source has a label that `goto` can name, between these lines.
    pub has_label: &'a dyn Fn(usize, u32, u32) -> bool,
}

impl Joins<'_> {
    /// How many of an instruction's rows are known to come before its label.
    pub fn rows_before(&self, node: Node) -> usize {
        let graph = self.graph;
        let (falls, jumps): (Vec<Node>, Vec<Node>) =
            graph.steps[node].predecessors.iter().partition(|from| **from + 1 == node);
        // Rows before a label that is aligned have the address of the padding.
        let is_padding = |from: &Node| {
            matches!(graph.steps[*from].instruction.class, Class::Nop | Class::Padding)
        };
        if falls.iter().all(is_padding) || jumps.is_empty() {
            return 0;
        }
        let is_loop = jumps.iter().any(|from| graph.order[*from] >= graph.order[node]);
        let mut count = if is_loop { self.before_loop(node) } else { 0 };
        let rows = &self.starts[node];
        for (index, (line, row)) in rows.iter().enumerate().skip(count) {
            let mut code = self.graph.rest_of_block(node);
            if code.any(|node| self.code_lines[node] == (row.file, row.line)) {
                break;
            }
            let earlier = rows[..index].iter().rposition(|(other, _)| other.body == line.body);
            let Some(jumped) = self.latest(&jumps, line.body) else { break };
            let previous = match earlier {
                Some(at) if at < count => Some(position(&rows[at].1)),
                Some(_) => None,
                None => self.latest(&falls, line.body).and_then(only),
            };
            let has_own_copies = !is_loop && only(jumped.clone()) == Some(position(row));
            let is_inner = |(number, column): &Position| *number > row.line && *column > row.column;
            let is_loop_head = is_loop && jumped.iter().flatten().any(is_inner);
            let follows = previous.is_some_and(|it| self.follows(it, line, row, &jumped));
            if has_own_copies || follows && !is_loop_head {
                count = index + 1;
            }
        }
        count
    }

    /// The statements of a loop are indented further than those before it.
    fn before_loop(&self, node: Node) -> usize {
        let rows = &self.starts[node];
        let is_followed_by_inner = |index: &usize| {
            let line = &rows[*index].0;
            let columns = rows.iter().filter(|(other, _)| other == line).map(|(_, row)| row.column);
            let next = rows[index + 1..].iter().find(|(other, _)| other.body == line.body);
            next.is_some_and(|(next, row)| {
                next.number > line.number && Some(row.column) > columns.min()
            })
        };
        (0..rows.len()).rfind(is_followed_by_inner).map_or(0, |index| index + 1)
    }

    /// Whether a statement can only be reached from the `previous` one, which no jump comes from.
    fn follows(&self, previous: Position, line: &Line, row: &Row, jumped: &Latest) -> bool {
        let mut above = self.lines.range(..line).rev().map(|(other, _)| other);
        let above = above.find(|other| other.body == line.body && other.number < line.number);
        above.is_some_and(|above| (above.number, row.column) == previous)
            && !jumped.contains(&Some(previous))
            && !(self.has_label)(line.body, previous.0, row.line)
    }

    /// At the ends of these instructions. `None` if they are too far back.
    fn latest(&self, nodes: &[Node], body: usize) -> Option<Latest> {
        let mut seen = FxHashSet::default();
        let mut pending = nodes.to_vec();
        let mut latest = Latest::default();
        while let Some(node) = pending.pop() {
            let step = &self.graph.steps[node];
            if let Some((_, row)) = self.starts[node].iter().rfind(|it| it.0.body == body) {
                latest.insert(Some(position(row)));
                continue;
            }
            if step.arrival.is_some() {
                latest.insert(None);
            }
            pending.extend(step.predecessors.iter().filter(|from| seen.insert(**from)));
            if seen.len() > SEARCHED {
                return None;
            }
        }
        Some(latest)
    }
}

fn position(row: &Row) -> Position {
    (row.line, row.column)
}

fn only(latest: Latest) -> Option<Position> {
    if latest.len() == 1 { latest.into_iter().next().flatten() } else { None }
}
