//! The loops in a function's code.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use callscope_model::FileAddress;
use iced_x86::{Instruction, Mnemonic, OpKind};

use crate::Effects;
use crate::flow::{Flow, Node};

/// A vectorised loop has no branches of its own, but one that is unrolled too may leave midway.
const VECTOR_LOOP_STRETCHES: usize = 2;

#[derive(Default)]
pub(crate) struct Loops {
    all: Vec<Loop>,
    /// Each instruction's address and its place in [`Flow::order`].
    order: Vec<(FileAddress, usize)>,
}

pub(crate) struct Loop {
    /// The first instruction of each turn.
    pub head: FileAddress,
    /// A branch back to the head.
    pub latch: FileAddress,
    code: Vec<Range<FileAddress>>,
    pub instructions: usize,
    pub is_vectorised: bool,
    /// What it may change, if it is vectorised.
    pub effects: Effects,
    /// The constants that it subtracts from registers.
    pub decrements: Vec<u64>,
}

impl Loops {
    pub fn of(flow: &Flow) -> Loops {
        let mut latches = BTreeMap::<Node, Vec<Node>>::new();
        for (node, step) in flow.steps.iter().enumerate() {
            for head in step.successors.iter().filter(|to| flow.order[**to] <= flow.order[node]) {
                latches.entry(*head).or_default().push(node);
            }
        }
        if latches.is_empty() {
            return Loops::default();
        }
        Loops {
            all: latches.iter().map(|(head, latches)| Loop::of(flow, *head, latches)).collect(),
            order: flow.steps.iter().map(|it| it.address).zip(flow.order.iter().copied()).collect(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Loop> {
        self.all.iter()
    }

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
    fn of(flow: &Flow, head: Node, latches: &[Node]) -> Loop {
        let mut nodes = BTreeSet::from([head]);
        let mut pending = latches.to_vec();
        while let Some(node) = pending.pop() {
            if flow.order[node] > flow.order[head] && nodes.insert(node) {
                pending.extend(&flow.steps[node].predecessors);
            }
        }
        let instructions = || nodes.iter().map(|node| &flow.steps[*node].instruction);
        let mut code: Vec<Range<FileAddress>> = Vec::new();
        for instruction in instructions() {
            match code.last_mut().filter(|last| last.end.0 == instruction.ip()) {
                Some(last) => last.end.0 = instruction.next_ip(),
                None => {
                    code.push(FileAddress(instruction.ip())..FileAddress(instruction.next_ip()))
                }
            }
        }
        let is_branch = |it: &&Instruction| it.is_jcc_short_or_near() || it.is_jmp_short_or_near();
        let effects = instructions().filter(|it| !is_branch(it)).map(Effects::of);
        let stretches = nodes.iter().filter(|node| !flow.runs_on(**node)).count();
        let is_vectorised = stretches <= VECTOR_LOOP_STRETCHES
            && instructions().any(works_on_vectors)
            && instructions().any(counts);
        Loop {
            head: flow.steps[head].address,
            latch: flow.steps[latches[0]].address,
            code,
            instructions: nodes.len(),
            is_vectorised,
            effects: match is_vectorised {
                true => effects.fold(Effects::default(), Effects::and),
                false => Effects::default(),
            },
            decrements: instructions().filter_map(decrement).collect(),
        }
    }

    pub fn contains(&self, address: FileAddress) -> bool {
        self.code.iter().any(|range| range.contains(&address))
    }
}

/// Scalar floating-point code also copies, clears and masks whole registers.
fn works_on_vectors(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let is_shared = match instruction.mnemonic() {
        Andpd | Andps | Andnpd | Andnps | Orpd | Orps | Xorpd | Xorps | Pxor => true,
        Vandpd | Vandps | Vandnpd | Vandnps | Vorpd | Vorps | Vxorpd | Vxorps | Vpxor => true,
        Movaps | Movapd | Movdqa | Vmovaps | Vmovapd | Vmovdqa => {
            instruction.op_kinds().all(|kind| kind == OpKind::Register)
        }
        _ => false,
    };
    instruction.memory_size().is_packed() && !is_shared
}

fn counts(instruction: &Instruction) -> bool {
    use Mnemonic::{Add, Dec, Inc, Sub};
    matches!(instruction.mnemonic(), Add | Sub | Inc | Dec)
        && instruction.op0_kind() == OpKind::Register
}

fn decrement(instruction: &Instruction) -> Option<u64> {
    let constant = instruction.try_immediate(1).ok()? as i32;
    let amount = match instruction.mnemonic() {
        Mnemonic::Sub => i64::from(constant),
        Mnemonic::Add => -i64::from(constant),
        _ => return None,
    };
    u64::try_from(amount).ok().filter(|_| instruction.op0_kind() == OpKind::Register)
}
