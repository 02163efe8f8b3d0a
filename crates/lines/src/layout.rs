//! Which instructions of one function belong to which line of which copy of a source function.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use callscope_arch::Registers;
use callscope_code::{Arrival, Code, Control, Effects, Graph, Node};
use callscope_dwarf::{Body, Dwarf, Language, Row, Subprogram, View};
use rustc_hash::FxHasher;

use crate::joins::Joins;
use crate::merged::MergedLoops;
use crate::once_per_run::{Chooser, Start};
use crate::owners::Owners;
use crate::point::{Early, Point};
use crate::rows::{Line, marks_statements};
use crate::unrolled::{self, Iterations};

/// How many alternatives a point offers.
const MAX_LATER: usize = 8;

pub(crate) struct Layout {
    registers: &'static Registers,
    bodies: Vec<Arc<Body>>,
    graph: Graph,
    /// For each instruction, the rows at which lines can start there, in order. The last may be
    /// those of the next address that come before its label.
    starts: Vec<Vec<(Line, Row)>>,
    /// For each instruction, the file and the line that it was made for.
    code_lines: Vec<(u32, u32)>,
    /// Where the iterations of unrolled loops begin, if the rows do not say.
    iterations: Iterations,
    merged: MergedLoops,
    lines: BTreeMap<Line, Vec<Node>>,
    /// Where the function's first lines are probed instead of at its entry.
    after_prologue: Option<Node>,
}

impl Layout {
    pub fn new(dwarf: &Dwarf, code: Code<'_>, function: &Arc<Subprogram>) -> Option<Layout> {
        let unit = dwarf.lines_of(function)?;
        let table = unit.table;
        let registers = code.registers();
        let graph = Graph::read(code, function.entry, &function.ranges, function.optimised)?;
        let bodies = dwarf.bodies(function);
        let owners = Owners::new(&bodies, &graph);
        let iterations = unrolled::iterations(dwarf, function, &graph, table, registers);
        let mut starts = vec![Vec::new(); graph.steps.len()];
        for (node, step) in graph.steps.iter().enumerate() {
            let address = step.instruction.address;
            let mut rows: Vec<&Row> = table.rows_in(address..address + 1).collect();
            if function.compiler.is_llvm() {
                // LLVM marks a statement only where the line changes, whatever jumps there.
                if !rows.is_empty() || graph.is_label(node) || iterations.contains_key(&node) {
                    rows = Vec::from_iter(table.row_at(address));
                }
            } else {
                rows.retain(|row| row.is_statement);
            }
            for row in rows {
                if row.line != 0
                    && step.arrival != Some(Arrival::Dead)
                    && let Some(file) = unit.file(row.file)
                {
                    let line = Line { number: row.line, body: owners.of(node, row, &file), file };
                    starts[node].push((line, *row));
                }
            }
        }
        // Go runs its entry again after growing the stack.
        let skips_prologue = !function.optimised || function.language == Language::Go;
        let prologue_end = if skips_prologue { dwarf.prologue_end(function) } else { None };
        let after_prologue = prologue_end.and_then(|address| graph.node(address));
        let rows = graph.steps.iter().map(|step| table.row_at(step.instruction.address));
        let code_lines = rows.map(|row| row.map_or((0, 0), |row| (row.file, row.line))).collect();
        let merged = MergedLoops::find(function, &graph, table, &iterations, registers);
        let mut layout = Layout {
            registers,
            bodies,
            graph,
            starts,
            code_lines,
            iterations,
            merged,
            lines: BTreeMap::new(),
            after_prologue,
        };
        layout.lines = layout.group_by_line();
        if marks_statements(function) {
            layout.move_rows_off_labels(dwarf);
            layout.lines = layout.group_by_line();
        }
        layout.settle_opening_lines();
        Some(layout)
    }

    pub fn function(&self) -> &Subprogram {
        &self.bodies[0].function
    }

    fn group_by_line(&self) -> BTreeMap<Line, Vec<Node>> {
        let mut lines = BTreeMap::<Line, Vec<Node>>::new();
        for (node, starts) in self.starts.iter().enumerate() {
            for (line, _) in starts {
                lines.entry(line.clone()).or_default().push(node);
            }
        }
        lines
    }

    /// Gives the rows before a label to the instruction that falls into it. They have no place if
    /// that is a branch.
    fn move_rows_off_labels(&mut self, dwarf: &Dwarf) {
        let has_label = |body: usize, first, last| {
            dwarf.label_lines(&self.bodies[body]).any(|line| (first..=last).contains(&line))
        };
        let joins = Joins {
            graph: &self.graph,
            starts: &self.starts,
            code_lines: &self.code_lines,
            lines: &self.lines,
            has_label: &has_label,
        };
        let counts: Vec<_> = (0..self.starts.len()).map(|node| joins.rows_before(node)).collect();
        for (node, count) in counts.into_iter().enumerate().filter(|(_, count)| *count > 0) {
            let rows: Vec<_> = self.starts[node].drain(..count).collect();
            if self.graph.steps[node - 1].successors == [node] {
                self.starts[node - 1].extend(rows);
            }
        }
    }

    /// Where an inlined call begins: one point for each time that it is made.
    pub fn entries(&self, entry: Point) -> Vec<Point> {
        let call = &*entry.body;
        if !marks_statements(self.function()) {
            // The lowest address may be that of a block that was laid out early.
            let nodes = call.ranges.iter().filter_map(|range| self.graph.node(range.start));
            let first = nodes.min_by_key(|node| self.graph.order[*node]);
            let address = first.map_or(call.entry, |node| self.graph.address(node));
            return vec![Point { address, view: None, ..entry }];
        }
        // GCC marks each copy of the call's start with a row for the function's name, though the
        // call's entry has room for only one address.
        let marked = self.points(|copy, _, line| copy.die == call.die && Some(line) == call.line);
        let as_entry =
            |Point { address, view, early, .. }| Point { address, view, early, ..entry.clone() };
        if marked.is_empty() { vec![entry] } else { marked.into_iter().map(as_entry).collect() }
    }

    /// The line with the function's name and the one with its opening brace run once for each call.
    fn settle_opening_lines(&mut self) {
        let Some(entry) = self.graph.node(self.function().entry) else { return };
        let own = &self.bodies[0];
        let named =
            own.file.clone().zip(own.line).map(|(file, number)| Line { number, body: 0, file });
        let mut lines = Vec::from_iter(named);
        if self.after_prologue.is_some() {
            lines.extend(self.starts[entry].first().map(|(line, _)| line.clone()));
        }
        for line in lines {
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
                || self.iterations.get(&(node + 1)).is_some_and(|from| {
                    self.code_lines[*from..=node].iter().any(|(_, it)| *it == line.number)
                })
        };
        let may_be_unrolled = self.function().optimised && !is_marked;
        let start = |&node: &Node| Start {
            node,
            is_fresh: is_marked && self.follows_other_line(line, node),
            likeness: if may_be_unrolled { self.likeness(line, node) } else { None },
        };
        let first = nodes.iter().min_by_key(|node| self.graph.order[**node]).copied();
        let chooser = Chooser { graph: &self.graph, ends_run: &ends_run };
        let chosen = chooser.choose(nodes.iter().map(start).collect());
        let point = |&node: &Node| Point {
            begins_line: Some(node) == first,
            merged_iterations: self.merged.at(&self.graph, node, &chosen),
            ..self.point(line, node)
        };
        chosen.iter().map(point).collect()
    }

    /// Whether a statement of another line has begun at an instruction before this line does.
    fn follows_other_line(&self, line: &Line, node: Node) -> bool {
        let mut before = self.starts[node].iter().take_while(|(other, _)| other != line);
        before.any(|(other, _)| other.body == line.body)
    }

    fn point(&self, line: &Line, node: Node) -> Point {
        let step = &self.graph.steps[node];
        let row = self.starts[node].iter().find(|(other, _)| other == line).map(|(_, row)| row);
        let early = row.filter(|row| row.address > step.instruction.address).map(|row| {
            let mut effects = Effects::none(self.registers).with(&step.instruction);
            // What the statement stores itself is not meant to have happened.
            effects.memory &= self.code_lines[node] != (row.file, row.line);
            Early { address: row.address, effects }
        });
        let is_at_join = early.is_none() && step.predecessors.len() > 1;
        let later = self.run(line, node).skip(1).take(MAX_LATER);
        Point {
            address: step.instruction.address,
            file: Some(Arc::clone(&line.file)),
            line: Some(line.number),
            body: Arc::clone(&self.bodies[line.body]),
            later: later.map(|later| self.graph.address(later)).collect(),
            begins_line: true,
            view: row.map(|row| View { number: row.view, is_at_join }),
            early,
            merged_iterations: None,
        }
    }

    /// The straight code of a line from one instruction on.
    fn run(&self, line: &Line, start: Node) -> impl Iterator<Item = Node> {
        std::iter::successors(Some(start), move |&node| {
            let next = node + 1;
            let goes_on = self.graph.steps[node].instruction.control == Control::Next
                && self.starts.get(next)?.iter().all(|(other, _)| other == line)
                && !self.graph.is_label(next)
                && !self.iterations.contains_key(&next);
            goes_on.then_some(next)
        })
    }

    /// A digest of the code at a start. Code that only sets up registers has none, because the
    /// scheduler scatters many such pieces of one call.
    fn likeness(&self, line: &Line, start: Node) -> Option<u64> {
        let is_continued = start.checked_sub(1).is_some_and(|previous| {
            let last_start = self.starts[..=previous].iter().rev().find_map(|rows| rows.last());
            !self.graph.is_label(start) && last_start.is_some_and(|(other, _)| other == line)
        });
        if is_continued {
            return None;
        }
        let mut hasher = FxHasher::default();
        let mut is_empty = true;
        let mut column = 0;
        for node in self.run(line, start) {
            column = self.starts[node].last().map_or(column, |(_, row)| row.column);
            if !self.graph.steps[node].instruction.class.is_setup() {
                (column, self.graph.steps[node].instruction.operation).hash(&mut hasher);
                is_empty = false;
            }
        }
        (!is_empty).then(|| hasher.finish())
    }
}
