//! The control flow between the instructions of one function.

use std::ops::Range;

use callscope_model::FileAddress;

use crate::instruction::{Class, Control, Instruction};
use crate::processor::Code;

/// How many instructions before a jump are searched for the address of its table.
const TABLE_DISTANCE: usize = 12;

/// An instruction's index in its [`Graph`].
pub type Node = usize;

/// How control can reach an instruction other than along the graph's edges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// A call, or a jump that cannot be seen in the code.
    Entry,
    /// An exception lands there.
    Exception,
    /// Never: it is padding.
    Dead,
}

/// An instruction and its edges.
pub struct Step {
    /// The instruction.
    pub instruction: Instruction,
    /// Control can leave the function here.
    pub exits: bool,
    /// Set if it is reached in a way that no edge shows.
    pub arrival: Option<Arrival>,
    /// What can run next.
    pub successors: Vec<Node>,
    /// What can have run last.
    pub predecessors: Vec<Node>,
}

/// The control-flow graph of one function, with a node for each instruction.
pub struct Graph {
    /// Sorted by address.
    pub steps: Vec<Step>,
    /// Each instruction's position in reverse postorder, in which causes come before effects.
    pub order: Vec<usize>,
}

impl Graph {
    /// Reads the function that has these `ranges`. `None` if the file does not have the code, as a
    /// debug file does not.
    pub fn read(
        code: Code<'_>,
        entry: FileAddress,
        ranges: &[Range<FileAddress>],
        optimised: bool,
    ) -> Option<Graph> {
        let mut ranges = ranges.to_vec();
        ranges.sort_by_key(|range| range.start);
        let mut steps: Vec<Step> = Vec::new();
        for range in &ranges {
            let bytes = code.elf.bytes_at(range.start, range.end - range.start)?;
            if steps.last().is_none_or(|last| last.instruction.end() <= range.start) {
                steps.extend(code.processor.decode(bytes, range.start).map(unlinked));
            }
        }
        let mut graph = Graph { steps, order: Vec::new() };
        let entry = graph.node(entry)?;
        graph.steps[entry].arrival = Some(Arrival::Entry);
        graph.link_direct();
        graph.link_jump_tables(code);
        graph.link_orphans(code, optimised);
        graph.order = graph.reverse_postorder(entry);
        Some(graph)
    }

    /// The instruction that starts at an address.
    pub fn node(&self, address: FileAddress) -> Option<Node> {
        self.steps.binary_search_by_key(&address, |step| step.instruction.address).ok()
    }

    /// Where an instruction starts.
    pub fn address(&self, node: Node) -> FileAddress {
        self.steps[node].instruction.address
    }

    /// Whether control can come to an instruction from anywhere but the one before it.
    pub fn is_label(&self, node: Node) -> bool {
        let step = &self.steps[node];
        step.arrival.is_some() || !matches!(step.predecessors[..], [only] if only + 1 == node)
    }

    /// Whether an instruction is the first of a basic block. Any other runs just when the one
    /// before it does.
    pub fn starts_block(&self, node: Node) -> bool {
        self.is_label(node) || self.steps[node - 1].successors != [node]
    }

    /// The instructions from this one to the end of its basic block.
    pub fn rest_of_block(&self, start: Node) -> impl Iterator<Item = Node> {
        let later = (start + 1..self.steps.len()).take_while(|node| !self.starts_block(*node));
        std::iter::once(start).chain(later)
    }

    /// Whether an instruction is in a loop that is one basic block.
    pub fn is_in_simple_loop(&self, node: Node) -> bool {
        let first = (0..=node).rfind(|node| self.starts_block(*node)).unwrap_or(0);
        let last = self.rest_of_block(node).last().unwrap_or(node);
        self.steps[last].successors.contains(&first)
    }

    fn link(&mut self, from: Node, to: Node) {
        self.steps[from].successors.push(to);
        self.steps[to].predecessors.push(from);
    }

    fn link_direct(&mut self) {
        for node in 0..self.steps.len() {
            let instruction = self.steps[node].instruction;
            let mut destinations = Vec::new();
            if let Control::Jump(target) | Control::Branch(target) = instruction.control {
                destinations.push(target);
            }
            if instruction.control.falls_through() {
                destinations.push(instruction.end());
            }
            self.steps[node].exits = destinations.is_empty();
            for destination in destinations {
                match self.node(destination) {
                    Some(to) => self.link(node, to),
                    None => self.steps[node].exits = true,
                }
            }
        }
    }

    fn indirect_jumps(&self) -> Vec<Node> {
        let is_indirect =
            |node: &Node| self.steps[*node].instruction.control == Control::IndirectJump;
        (0..self.steps.len()).filter(is_indirect).collect()
    }

    /// Links each indirect jump to the cases of the table whose address is taken just before it.
    fn link_jump_tables(&mut self, code: Code<'_>) {
        for jump in self.indirect_jumps() {
            let before = (jump.saturating_sub(TABLE_DISTANCE)..jump).rev();
            let before =
                before.take_while(|node| self.steps[*node].instruction.control.falls_through());
            let mut tables = std::iter::once(jump)
                .chain(before)
                .filter_map(|node| self.steps[node].instruction.mentions);
            let cases = tables.find_map(|table| self.cases(code, table, jump));
            for case in cases.unwrap_or_default() {
                self.link(jump, case);
            }
        }
    }

    /// The instructions that a table leads to. `None` if it is no jump table of this function.
    fn cases(&self, code: Code<'_>, table: FileAddress, jump: Node) -> Option<Vec<Node>> {
        // A table ends where the next thing that the function mentions begins, if not before.
        let mentioned = self.steps.iter().filter_map(|step| step.instruction.mentions);
        let next = mentioned.filter(|address| *address > table).min().unwrap_or(FileAddress::MAX);
        let bytes = code.bytes_from(table);
        let bytes = bytes.get(..(next - table) as usize).unwrap_or(bytes);
        let start = self.address(jump.saturating_sub(TABLE_DISTANCE));
        let before = code.elf.bytes_at(start, self.address(jump) - start).unwrap_or_default();
        let targets =
            code.processor.jump_table(bytes, table, before, &self.steps[jump].instruction);
        let mut cases: Vec<Node> = targets.map_while(|target| self.node(target)).collect();
        cases.sort_unstable();
        cases.dedup();
        (cases.len() > 1).then_some(cases)
    }

    /// Accounts for the instructions that nothing is seen to lead to.
    fn link_orphans(&mut self, code: Code<'_>, optimised: bool) {
        let indirect_jumps = self.indirect_jumps();
        for node in 0..self.steps.len() {
            let step = &self.steps[node];
            if step.arrival.is_some() || !step.predecessors.is_empty() {
                continue;
            }
            let Instruction { address, class, .. } = step.instruction;
            // A computed `goto`, or a jump whose table was not found. Its targets usually follow it.
            let before = indirect_jumps.partition_point(|jump| *jump < node).saturating_sub(1);
            if class == Class::Padding || class == Class::Nop && optimised {
                self.steps[node].arrival = Some(Arrival::Dead);
                for next in std::mem::take(&mut self.steps[node].successors) {
                    self.steps[next].predecessors.retain(|previous| *previous != node);
                }
            } else if code.elf.landing_pads().binary_search(&address).is_ok() {
                self.steps[node].arrival = Some(Arrival::Exception);
            } else if let Some(jump) = indirect_jumps.get(before) {
                self.link(*jump, node);
            } else {
                self.steps[node].arrival = Some(Arrival::Entry);
            }
        }
    }

    fn reverse_postorder(&self, entry: Node) -> Vec<usize> {
        let mut order = vec![0; self.steps.len()];
        let mut seen = vec![false; self.steps.len()];
        let mut numbered = 0;
        for root in std::iter::once(entry).chain(0..self.steps.len()) {
            if std::mem::replace(&mut seen[root], true) {
                continue;
            }
            let mut finished = Vec::new();
            let mut path = vec![(root, self.steps[root].successors.iter())];
            while let Some((node, successors)) = path.last_mut() {
                match successors.find(|next| !seen[**next]) {
                    Some(&next) => {
                        seen[next] = true;
                        path.push((next, self.steps[next].successors.iter()));
                    }
                    None => {
                        finished.push(*node);
                        path.pop();
                    }
                }
            }
            for node in finished.into_iter().rev() {
                order[node] = numbered;
                numbered += 1;
            }
        }
        order
    }
}

fn unlinked(instruction: Instruction) -> Step {
    Step {
        instruction,
        exits: false,
        arrival: None,
        successors: Vec::new(),
        predecessors: Vec::new(),
    }
}
