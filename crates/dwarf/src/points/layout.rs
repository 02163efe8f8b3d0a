//! Which instructions of one function belong to which line of which copy of a source function.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHasher};

use super::Point;
use crate::flow::{Arrival, Flow, Node};
use crate::line_table::Row;
use crate::once_per_run::{Chooser, Start};
use crate::{Body, Compiler, Dwarf, Language, Subprogram};

/// How many alternatives a point offers.
const MAX_LATER: usize = 8;

/// A line of one copy of a source function.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Line {
    number: u32,
    /// An index into [`Layout::bodies`].
    body: usize,
    file: Arc<str>,
}

pub(super) struct Layout {
    bodies: Vec<Arc<Body>>,
    flow: Flow,
    /// For each instruction, the rows at which lines can start there, in order.
    starts: Vec<Vec<(Line, Row)>>,
    lines: BTreeMap<Line, Vec<Node>>,
    /// Where the function's first lines are probed instead of at its entry.
    after_prologue: Option<Node>,
}

/// When it optimises, GCC writes a statement row just where each statement begins, and copies the
/// row with the statement. Other line tables only say which line each instruction is for.
fn marks_statements(function: &Subprogram) -> bool {
    function.compiler == Compiler::Gcc && function.optimised
}

impl Layout {
    pub fn new(dwarf: &Dwarf, function: &Arc<Subprogram>) -> Option<Layout> {
        let unit = dwarf.units.get(function.die.unit)?;
        let table = unit.lines(&dwarf.units);
        let flow = Flow::read(&dwarf.elf, function)?;
        let bodies = dwarf.bodies(function);
        let owners = Owners::new(&bodies, &flow);
        let mut starts = vec![Vec::new(); flow.steps.len()];
        for (node, step) in flow.steps.iter().enumerate() {
            let mut rows: Vec<&Row> = table.rows_in(step.address..step.address + 1).collect();
            if function.compiler.is_llvm() {
                // LLVM marks a statement only where the line changes, whatever jumps there.
                let is_start = !rows.is_empty() || flow.is_label(node);
                rows = table.row_at(step.address).filter(|_| is_start).into_iter().collect();
            } else {
                rows.retain(|row| row.is_statement);
            }
            for row in rows {
                if row.line != 0
                    && step.arrival != Some(Arrival::Dead)
                    && let Some(file) = unit.file(row.file.into())
                {
                    let line = Line { number: row.line, body: owners.of(node, row, &file), file };
                    starts[node].push((line, *row));
                }
            }
        }
        // Go runs its entry again after growing the stack.
        let skips_prologue = !function.optimised || function.language == Language::Go;
        let prologue_end = dwarf.prologue_end(function).filter(|_| skips_prologue);
        let after_prologue = prologue_end.and_then(|address| flow.node(address));
        let mut layout = Layout { bodies, flow, starts, lines: BTreeMap::new(), after_prologue };
        layout.lines = layout.group_by_line();
        layout.settle_opening_lines();
        Some(layout)
    }

    pub fn function(&self) -> &Subprogram {
        &self.bodies[0].function
    }

    fn group_by_line(&self) -> BTreeMap<Line, Vec<Node>> {
        let mut lines = BTreeMap::<Line, Vec<Node>>::new();
        for (node, starts) in self.starts.iter().enumerate() {
            for (line, _) in &starts[self.before_loop(node)..] {
                lines.entry(line.clone()).or_default().push(node);
            }
        }
        lines
    }

    /// How many of an instruction's rows come before the label of a loop that starts there.
    ///
    /// A statement that needs no code, such as the `i = 0` before a loop, shares its address with
    /// the loop's first statement, and a probe there would fire on every turn. The line table does
    /// not show the label, but the loop's statements are indented further.
    fn before_loop(&self, node: Node) -> usize {
        let (rows, predecessors) = (&self.starts[node], &self.flow.steps[node].predecessors);
        let is_loop =
            predecessors.iter().any(|from| self.flow.order[*from] >= self.flow.order[node])
                && predecessors.iter().any(|from| from + 1 == node);
        if !is_loop || !marks_statements(self.function()) {
            return 0;
        }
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

    /// The instructions at which an inlined call begins, one for each time that it is made,
    /// with their views.
    pub fn entries(&self, call: &Body) -> Vec<(u64, Option<u32>)> {
        let address = |node: Node| self.flow.steps[node].address;
        if !marks_statements(self.function()) {
            // The lowest address may be that of a block that was laid out early.
            let nodes = call.ranges.iter().filter_map(|range| self.flow.node(range.start));
            let first = nodes.min_by_key(|node| self.flow.order[*node]);
            return vec![(first.map_or(call.entry, address), None)];
        }
        // GCC marks each copy of the call's start with a row for the function's name, though the
        // call's entry has room for only one address.
        let marked = self.points(|copy, _, line| copy.die == call.die && Some(line) == call.line);
        let marked = marked.iter().map(|point| (point.address, point.view));
        let marked: Vec<_> = marked.collect();
        if marked.is_empty() { vec![(call.entry, call.entry_view)] } else { marked }
    }

    /// The line with the function's name and the one with its opening brace run once for each call.
    fn settle_opening_lines(&mut self) {
        let Some(entry) = self.flow.node(self.function().entry) else { return };
        let own = &self.bodies[0];
        let named =
            own.file.clone().zip(own.line).map(|(file, number)| Line { number, body: 0, file });
        let opening = self.starts[entry].first().map(|(line, _)| line.clone());
        for line in named.into_iter().chain(opening.filter(|_| self.after_prologue.is_some())) {
            self.lines.insert(line, vec![self.after_prologue.unwrap_or(entry)]);
        }
    }

    /// The points of the lines that `wanted` accepts, given the copy, the file and the line.
    pub fn points(&self, wanted: impl Fn(&Body, &str, u32) -> bool) -> Vec<Point> {
        let lines = self.lines.iter();
        let lines =
            lines.filter(|(line, _)| wanted(&self.bodies[line.body], &line.file, line.number));
        lines.flat_map(|(line, nodes)| self.points_of(line, nodes)).collect()
    }

    fn points_of(&self, line: &Line, nodes: &[Node]) -> Vec<Point> {
        let is_marked = marks_statements(self.function());
        let ends_run = |node: Node| {
            let last = self.starts[node].iter().rfind(|(other, _)| other.body == line.body);
            is_marked && last.is_some_and(|(other, _)| other != line)
        };
        let may_be_unrolled = self.function().optimised && !is_marked;
        let start = |&node: &Node| Start {
            node,
            likeness: may_be_unrolled.then(|| self.likeness(line, node)).flatten(),
        };
        let first = nodes.iter().min_by_key(|node| self.flow.order[**node]).copied();
        let chooser = Chooser { flow: &self.flow, ends_run: &ends_run };
        let point = |node: Node| Point {
            address: self.flow.steps[node].address,
            file: Some(Arc::clone(&line.file)),
            line: Some(line.number),
            body: Arc::clone(&self.bodies[line.body]),
            later: (self.run(line, node).skip(1).take(MAX_LATER))
                .map(|later| self.flow.steps[later].address)
                .collect(),
            begins_line: Some(node) == first,
            view: self.starts[node]
                .iter()
                .find(|(other, _)| other == line)
                .map(|(_, row)| row.view),
        };
        chooser.choose(nodes.iter().map(start).collect()).into_iter().map(point).collect()
    }

    /// The straight code of a line from one instruction on.
    fn run(&self, line: &Line, start: Node) -> impl Iterator<Item = Node> {
        std::iter::successors(Some(start), move |&node| {
            let next = node + 1;
            let goes_on = self.flow.steps[node].is_plain
                && self.starts.get(next)?.iter().all(|(other, _)| other == line)
                && !self.flow.is_label(next);
            goes_on.then_some(next)
        })
    }

    /// A digest of the code at a start. Code that only sets up registers has none, because the
    /// scheduler scatters many such pieces of one call.
    fn likeness(&self, line: &Line, start: Node) -> Option<u64> {
        let is_continued = start.checked_sub(1).is_some_and(|previous| {
            let last_start = self.starts[..=previous].iter().rev().find_map(|rows| rows.last());
            !self.flow.is_label(start) && last_start.is_some_and(|(other, _)| other == line)
        });
        let mut hasher = FxHasher::default();
        let mut is_empty = true;
        let mut column = 0;
        for node in self.run(line, start).filter(|_| !is_continued) {
            column = self.starts[node].last().map_or(column, |(_, row)| row.column);
            if !self.flow.steps[node].is_setup {
                (column, self.flow.steps[node].mnemonic).hash(&mut hasher);
                is_empty = false;
            }
        }
        (!is_empty).then(|| hasher.finish())
    }
}

/// Tells which copy of which source function a row is about.
struct Owners<'a> {
    bodies: &'a [Arc<Body>],
    /// For each instruction, the innermost body whose ranges hold it.
    innermost: Vec<usize>,
    /// For each file, the bodies defined in it, sorted by line.
    by_file: FxHashMap<Arc<str>, Vec<usize>>,
}

impl<'a> Owners<'a> {
    fn new(bodies: &'a [Arc<Body>], flow: &Flow) -> Owners<'a> {
        let mut innermost = vec![0; flow.steps.len()];
        let mut by_file = FxHashMap::<_, Vec<usize>>::default();
        let node = |address| flow.steps.partition_point(|step| step.address < address);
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
    fn of(&self, node: Node, row: &Row, file: &str) -> usize {
        let holder = self.innermost[node];
        let in_file = self.by_file.get(file).filter(|_| marks_statements(&self.bodies[0].function));
        let Some(in_file) = in_file else { return holder };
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
            let distance = edges.chain([copy.entry]).map(|edge| edge.abs_diff(row.address)).min();
            let latest = std::cmp::Reverse(copy.entry_view.filter(|_| begins));
            (!begins, latest, distance.filter(|_| !copy.contains(row.address)))
        };
        copies.min_by_key(rank).copied().unwrap_or(holder)
    }
}
