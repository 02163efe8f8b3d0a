//! Which instructions of one function belong to which line of which copy of a source function.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxHasher;

use super::joins::Joins;
use super::merged::MergedLoops;
use super::owners::Owners;
use super::turns::{self, Turns};
use super::{Early, Point};
use crate::flow::{Arrival, Flow, Node};
use crate::line_table::Row;
use crate::location_list::View;
use crate::once_per_run::{Chooser, Start};
use crate::{Body, Compiler, Dwarf, Effects, Language, Subprogram};

/// How many alternatives a point offers.
const MAX_LATER: usize = 8;

/// A line of one copy of a source function.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Line {
    pub number: u32,
    /// An index into [`Layout::bodies`].
    pub body: usize,
    file: Arc<str>,
}

pub(super) struct Layout {
    bodies: Vec<Arc<Body>>,
    pub flow: Flow,
    /// For each instruction, the rows at which lines can start there, in order. The last may be
    /// those of the next address that come before its label.
    pub starts: Vec<Vec<(Line, Row)>>,
    /// For each instruction, the file and the line that it was made for.
    pub code_lines: Vec<(u32, u32)>,
    /// Where the turns of unrolled loops begin, if the rows do not say.
    turns: Turns,
    merged: MergedLoops,
    pub lines: BTreeMap<Line, Vec<Node>>,
    /// Where the function's first lines are probed instead of at its entry.
    after_prologue: Option<Node>,
}

/// When it optimises, GCC writes a statement row just where each statement begins, and copies the
/// row with the statement. Other line tables only say which line each instruction is for.
pub(super) fn marks_statements(function: &Subprogram) -> bool {
    function.compiler == Compiler::Gcc && function.optimised
}

impl Layout {
    pub fn new(dwarf: &Dwarf, function: &Arc<Subprogram>) -> Option<Layout> {
        let unit = dwarf.units.get(function.die.unit)?;
        let table = unit.lines(&dwarf.units);
        let flow = Flow::read(&dwarf.elf, function)?;
        let bodies = dwarf.bodies(function);
        let owners = Owners::new(&bodies, &flow);
        let turns = match function.optimised && function.compiler.is_llvm() {
            true => turns::unrolled(dwarf, function, &flow, table),
            false => Turns::default(),
        };
        let mut starts = vec![Vec::new(); flow.steps.len()];
        for (node, step) in flow.steps.iter().enumerate() {
            let mut rows: Vec<&Row> = table.rows_in(step.address..step.address + 1).collect();
            if function.compiler.is_llvm() {
                // LLVM marks a statement only where the line changes, whatever jumps there.
                let is_start = !rows.is_empty() || flow.is_label(node) || turns.contains_key(&node);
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
        let rows = flow.steps.iter().map(|step| table.row_at(step.address));
        let code_lines = rows.map(|row| row.map_or((0, 0), |row| (row.file, row.line))).collect();
        let merged = MergedLoops::find(function, &flow, table, &turns);
        let mut layout = Layout {
            bodies,
            flow,
            starts,
            code_lines,
            turns,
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
        let joins = Joins { layout: self, has_label: &has_label };
        let counts: Vec<_> = (0..self.starts.len()).map(|node| joins.rows_before(node)).collect();
        for (node, count) in counts.into_iter().enumerate().filter(|(_, count)| *count > 0) {
            let rows: Vec<_> = self.starts[node].drain(..count).collect();
            if self.flow.steps[node - 1].successors == [node] {
                self.starts[node - 1].extend(rows);
            }
        }
    }

    /// Where an inlined call begins: one point for each time that it is made.
    pub fn entries(&self, entry: Point) -> Vec<Point> {
        let call = &*entry.body;
        if !marks_statements(self.function()) {
            // The lowest address may be that of a block that was laid out early.
            let nodes = call.ranges.iter().filter_map(|range| self.flow.node(range.start));
            let first = nodes.min_by_key(|node| self.flow.order[*node]);
            let address = first.map_or(call.entry, |node| self.flow.steps[node].address);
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
                || self.turns.get(&(node + 1)).is_some_and(|from| {
                    self.code_lines[*from..=node].iter().any(|(_, it)| *it == line.number)
                })
        };
        let may_be_unrolled = self.function().optimised && !is_marked;
        let start = |&node: &Node| Start {
            node,
            is_fresh: is_marked && self.follows_other_line(line, node),
            likeness: may_be_unrolled.then(|| self.likeness(line, node)).flatten(),
        };
        let first = nodes.iter().min_by_key(|node| self.flow.order[**node]).copied();
        let chooser = Chooser { flow: &self.flow, ends_run: &ends_run };
        let chosen = chooser.choose(nodes.iter().map(start).collect());
        let point = |&node: &Node| Point {
            begins_line: Some(node) == first,
            merged_turns: self.merged.at(&self.flow, node, &chosen),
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
        let step = &self.flow.steps[node];
        let row = self.starts[node].iter().find(|(other, _)| other == line).map(|(_, row)| row);
        let early = row.filter(|row| row.address > step.address).map(|row| {
            let mut effects = Effects::of(&step.instruction);
            // What the statement stores itself is not meant to have happened.
            effects.memory &= self.code_lines[node] != (row.file, row.line);
            Early { address: row.address, effects }
        });
        let is_at_join = early.is_none() && step.predecessors.len() > 1;
        let later = self.run(line, node).skip(1).take(MAX_LATER);
        Point {
            address: step.address,
            file: Some(Arc::clone(&line.file)),
            line: Some(line.number),
            body: Arc::clone(&self.bodies[line.body]),
            later: later.map(|later| self.flow.steps[later].address).collect(),
            begins_line: true,
            view: row.map(|row| View { number: row.view, is_at_join }),
            early,
            merged_turns: None,
        }
    }

    /// The straight code of a line from one instruction on.
    fn run(&self, line: &Line, start: Node) -> impl Iterator<Item = Node> {
        std::iter::successors(Some(start), move |&node| {
            let next = node + 1;
            let goes_on = self.flow.steps[node].is_plain
                && self.starts.get(next)?.iter().all(|(other, _)| other == line)
                && !self.flow.is_label(next)
                && !self.turns.contains_key(&next);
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
                (column, self.flow.steps[node].instruction.mnemonic()).hash(&mut hasher);
                is_empty = false;
            }
        }
        (!is_empty).then(|| hasher.finish())
    }
}
