//! The control flow between the instructions of one function.

use callscope_elf::Elf;
use callscope_model::FileAddress;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind};

use crate::Subprogram;

/// An instruction's index in its [`Flow`].
pub(crate) type Node = usize;

/// How control can reach an instruction other than along the graph's edges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arrival {
    /// A call, or a jump that cannot be seen in the code.
    Entry,
    Exception,
    /// Never: it is padding.
    Dead,
}

pub(crate) struct Step {
    pub address: FileAddress,
    pub instruction: Instruction,
    /// It only puts a value in a register.
    pub is_setup: bool,
    /// It always goes on to the next instruction, and calls nothing.
    pub is_plain: bool,
    /// Control can leave the function here.
    pub exits: bool,
    pub arrival: Option<Arrival>,
    pub successors: Vec<Node>,
    pub predecessors: Vec<Node>,
}

pub(crate) struct Flow {
    /// Sorted by address.
    pub steps: Vec<Step>,
    /// Each instruction's position in reverse postorder, in which causes come before effects.
    pub order: Vec<usize>,
}

impl Flow {
    /// `None` if the file does not have the code, as a debug file does not.
    pub fn read(elf: &Elf, function: &Subprogram) -> Option<Flow> {
        let mut ranges = function.ranges.clone();
        ranges.sort_by_key(|range| range.start);
        let mut instructions: Vec<Instruction> = Vec::new();
        for range in ranges {
            let code = elf.bytes_at(range.start, range.end - range.start)?;
            if instructions.last().is_none_or(|last| last.next_ip() <= range.start.0) {
                instructions.extend(Decoder::with_ip(
                    64,
                    code,
                    range.start.0,
                    DecoderOptions::NONE,
                ));
            }
        }
        let mut flow = Flow { steps: instructions.iter().map(step).collect(), order: Vec::new() };
        let entry = flow.node(function.entry)?;
        flow.steps[entry].arrival = Some(Arrival::Entry);
        flow.link_direct(&instructions);
        flow.link_orphans(&instructions, elf, function.optimised);
        flow.order = flow.reverse_postorder(entry);
        Some(flow)
    }

    pub fn node(&self, address: FileAddress) -> Option<Node> {
        self.steps.binary_search_by_key(&address, |step| step.address).ok()
    }

    /// Whether control can come to an instruction from anywhere but the one before it.
    pub fn is_label(&self, node: Node) -> bool {
        let step = &self.steps[node];
        step.arrival.is_some() || !matches!(step.predecessors[..], [only] if only + 1 == node)
    }

    /// Whether an instruction runs just when the one before it does.
    pub fn runs_on(&self, node: Node) -> bool {
        !self.is_label(node) && self.steps[node - 1].successors == [node]
    }

    /// The instructions from this one up to the next branch or label.
    pub fn straight(&self, start: Node) -> impl Iterator<Item = Node> {
        (start..self.steps.len()).take_while(move |node| *node == start || self.runs_on(*node))
    }

    /// Whether an instruction is in a loop of no more than this many straight stretches.
    pub fn is_in_loop(&self, node: Node, stretches: usize) -> bool {
        let first = (0..=node).rfind(|node| !self.runs_on(*node)).unwrap_or(0);
        let mut reached = vec![first];
        (0..stretches).any(|_| {
            let ends = reached.iter().filter_map(|start| self.straight(*start).last());
            reached = ends.flat_map(|end| self.steps[end].successors.clone()).collect();
            reached.contains(&first)
        })
    }

    fn link(&mut self, from: Node, to: Node) {
        self.steps[from].successors.push(to);
        self.steps[to].predecessors.push(from);
    }

    fn link_direct(&mut self, instructions: &[Instruction]) {
        for (node, instruction) in instructions.iter().enumerate() {
            let (next, target) = (instruction.next_ip(), instruction.near_branch_target());
            let destinations: &[u64] = match instruction.flow_control() {
                FlowControl::UnconditionalBranch => &[target],
                FlowControl::ConditionalBranch => &[target, next],
                FlowControl::Return | FlowControl::IndirectBranch | FlowControl::Exception => &[],
                _ => &[next],
            };
            self.steps[node].exits = destinations.is_empty();
            for destination in destinations {
                match self.node(FileAddress(*destination)) {
                    Some(to) => self.link(node, to),
                    None => self.steps[node].exits = true,
                }
            }
        }
    }

    /// Accounts for the instructions that nothing is seen to lead to.
    fn link_orphans(&mut self, instructions: &[Instruction], elf: &Elf, optimised: bool) {
        let is_indirect =
            |node: &Node| instructions[*node].flow_control() == FlowControl::IndirectBranch;
        let indirect_jumps: Vec<Node> = (0..instructions.len()).filter(is_indirect).collect();
        for (node, instruction) in instructions.iter().enumerate() {
            let step = &self.steps[node];
            if step.arrival.is_some() || !step.predecessors.is_empty() {
                continue;
            }
            // Unoptimised code uses a one-byte `nop` for an empty statement.
            let is_padding = match instruction.mnemonic() {
                Mnemonic::Nop => optimised || instruction.len() > 1,
                other => other == Mnemonic::Int3,
            };
            // A jump table's cases usually follow its jump.
            let before = indirect_jumps.partition_point(|jump| *jump < node).saturating_sub(1);
            if is_padding {
                self.steps[node].arrival = Some(Arrival::Dead);
                for next in std::mem::take(&mut self.steps[node].successors) {
                    self.steps[next].predecessors.retain(|previous| *previous != node);
                }
            } else if elf.landing_pads().binary_search(&step.address).is_ok() {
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

fn step(instruction: &Instruction) -> Step {
    use Mnemonic::{Lea, Mov, Movaps, Movsxd, Movzx, Xor};
    Step {
        address: FileAddress(instruction.ip()),
        instruction: *instruction,
        is_setup: matches!(instruction.mnemonic(), Mov | Movzx | Movsxd | Movaps | Lea | Xor)
            && instruction.op0_kind() == OpKind::Register,
        is_plain: instruction.flow_control() == FlowControl::Next,
        exits: false,
        arrival: None,
        successors: Vec::new(),
        predecessors: Vec::new(),
    }
}
