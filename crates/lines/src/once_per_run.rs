//! Chooses, among the places where a line's code starts, those that fire once each time it runs.
//!
//! A line table has many rows for one line. Some go on with a run that has begun: the second half
//! of a statement, or the code after a call. Others begin a run of their own: the copies that
//! unrolling and jump threading make, and the head of a loop. The control flow tells them apart.

use callscope_code::{Arrival, Graph, Node};
use rustc_hash::{FxHashMap, FxHashSet};

/// A place where some of a line's code starts.
#[derive(Clone, Copy)]
pub(crate) struct Start {
    pub node: Node,
    /// It certainly begins a run.
    pub is_fresh: bool,
    /// Equal for two starts that look like copies of the same code.
    pub likeness: Option<u64>,
}

impl Start {
    fn is_like(&self, other: &Start) -> bool {
        self.likeness.is_some() && self.likeness == other.likeness
    }
}

pub(crate) struct Chooser<'a> {
    pub graph: &'a Graph,
    /// Whether the run of the line is certainly over by the time this instruction has run.
    pub ends_run: &'a dyn Fn(Node) -> bool,
}

type Chosen = FxHashMap<Node, Start>;

impl Chooser<'_> {
    /// In order of address.
    pub fn choose(&self, mut starts: Vec<Start>) -> Vec<Node> {
        starts.sort_by_key(|start| self.graph.order[start.node]);
        let mut chosen = Chosen::default();
        for start in &starts {
            if chosen.is_empty() || start.is_fresh || self.can_begin_run(start, &chosen) {
                chosen.insert(start.node, *start);
            }
        }
        for start in &starts {
            if chosen.len() > 1 && chosen.contains_key(&start.node) && self.leads_on(start, &chosen)
            {
                chosen.remove(&start.node);
            }
        }
        let mut nodes: Vec<Node> = chosen.into_keys().collect();
        nodes.sort_unstable();
        nodes
    }

    /// Whether some path comes to `start` with no run of the line under way.
    fn can_begin_run(&self, start: &Start, chosen: &Chosen) -> bool {
        let mut seen = FxHashSet::default();
        let mut pending = vec![start.node];
        while let Some(node) = pending.pop() {
            if self.graph.steps[node].arrival == Some(Arrival::Entry) {
                return true;
            }
            for &previous in &self.graph.steps[node].predecessors {
                if previous == start.node || (self.ends_run)(previous) {
                    return true;
                }
                match chosen.get(&previous) {
                    Some(other) if other.is_like(start) => return true,
                    None if seen.insert(previous) => pending.push(previous),
                    _ => {}
                }
            }
        }
        false
    }

    /// Whether every path from `start` meets another chosen place within the same run, as the first
    /// clause of a `for` meets its condition.
    fn leads_on(&self, start: &Start, chosen: &Chosen) -> bool {
        let mut seen = FxHashSet::default();
        let mut pending = vec![start.node];
        while let Some(node) = pending.pop() {
            if self.graph.steps[node].exits || (self.ends_run)(node) {
                return false;
            }
            for &next in &self.graph.steps[node].successors {
                match chosen.get(&next) {
                    Some(_) if next == start.node => return false,
                    Some(other) if other.is_fresh || other.is_like(start) => return false,
                    None if seen.insert(next) => pending.push(next),
                    _ => {}
                }
            }
        }
        true
    }
}
