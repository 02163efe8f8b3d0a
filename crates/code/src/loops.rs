//! The loops in a function's code.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use callscope_arch::Registers;
use callscope_model::FileAddress;

use crate::effects::Effects;
use crate::graph::{Graph, Node};
use crate::instruction::{Class, Control};

/// A vectorised loop has no branches of its own, but one that is unrolled too may leave midway.
const VECTOR_LOOP_BLOCKS: usize = 2;

/// All the loops of one function.
#[derive(Default)]
pub struct Loops {
    all: Vec<Loop>,
    /// Each instruction's address and its place in [`Graph::order`].
    order: Vec<(FileAddress, usize)>,
}

/// The instructions that can run again after a branch back.
pub struct Loop {
    /// The first instruction of each iteration.
    pub head: FileAddress,
    /// A branch back to the head.
    pub latch: FileAddress,
    code: Vec<Range<FileAddress>>,
    /// How many instructions it has.
    pub instructions: usize,
    /// It is small, counts, and works on several values at once.
    pub is_vectorised: bool,
    /// What it may change.
    pub effects: Effects,
    /// The constants that it subtracts from registers.
    pub decrements: Vec<u64>,
}

impl Loops {
    /// Finds a loop for each instruction that an edge leads back to.
    pub fn of(graph: &Graph, registers: &'static Registers) -> Loops {
        let mut latches = BTreeMap::<Node, Vec<Node>>::new();
        for (node, step) in graph.steps.iter().enumerate() {
            for head in step.successors.iter().filter(|to| graph.order[**to] <= graph.order[node]) {
                latches.entry(*head).or_default().push(node);
            }
        }
        if latches.is_empty() {
            return Loops::default();
        }
        let all = latches.iter().map(|(head, latches)| Loop::of(graph, *head, latches, registers));
        let addresses = graph.steps.iter().map(|step| step.instruction.address);
        Loops { all: all.collect(), order: addresses.zip(graph.order.iter().copied()).collect() }
    }

    /// In the order of their heads' addresses.
    pub fn iter(&self) -> impl Iterator<Item = &Loop> {
        self.all.iter()
    }

    /// The smallest loop that holds an instruction.
    pub fn innermost(&self, address: FileAddress) -> Option<&Loop> {
        self.all.iter().filter(|it| it.contains(address)).min_by_key(|it| it.instructions)
    }

    /// The loops that may have begun by the time that an instruction first runs.
    pub fn begun(&self, address: FileAddress) -> impl Iterator<Item = &Loop> {
        let place = |address| {
            let index = self.order.binary_search_by_key(&address, |(at, _)| *at).ok()?;
            Some(self.order[index].1)
        };
        let here = place(address);
        self.all.iter().filter(move |it| place(it.head) <= here)
    }
}

impl Loop {
    fn of(graph: &Graph, head: Node, latches: &[Node], registers: &'static Registers) -> Loop {
        let mut nodes = BTreeSet::from([head]);
        let mut pending = latches.to_vec();
        while let Some(node) = pending.pop() {
            if graph.order[node] > graph.order[head] && nodes.insert(node) {
                pending.extend(&graph.steps[node].predecessors);
            }
        }

        let mut code: Vec<Range<FileAddress>> = Vec::new();
        let mut effects = Effects::none(registers);
        let mut decrements = Vec::new();
        let mut counts = false;
        let mut works_on_vectors = false;
        for instruction in nodes.iter().map(|node| &graph.steps[*node].instruction) {
            match code.last_mut() {
                Some(last) if last.end == instruction.address => last.end = instruction.end(),
                _ => code.push(instruction.address..instruction.end()),
            }
            if !matches!(instruction.control, Control::Branch(_) | Control::Jump(_)) {
                effects = effects.with(instruction);
            }
            if let Class::Count { decrement } = instruction.class {
                counts = true;
                decrements.extend(decrement);
            }
            works_on_vectors |= instruction.works_on_vectors;
        }
        let blocks = nodes.iter().filter(|node| graph.starts_block(**node)).count();
        Loop {
            head: graph.address(head),
            latch: graph.address(latches[0]),
            code,
            instructions: nodes.len(),
            is_vectorised: blocks <= VECTOR_LOOP_BLOCKS && works_on_vectors && counts,
            effects,
            decrements,
        }
    }

    /// Whether an instruction is part of it.
    pub fn contains(&self, address: FileAddress) -> bool {
        self.code.iter().any(|range| range.contains(&address))
    }
}
