//! Where an exception leaves a frame.
//!
//! No bytecode runs for that. The interpreter goes to its label `exit_unwind`, and there gives back
//! one level of recursion. So the place is known as the code that `RERAISE` can reach, before any
//! other handler, and that adds one to that count. The same instruction shows where the thread's
//! state is.

use std::collections::{BTreeMap, BTreeSet};

use callscope_code::{Code, Control, Instruction, Store};
use callscope_model::{Expr, FileAddress};

use crate::dispatch::{Table, is_variable};
use crate::release::Release;
use crate::sum::Sum;

/// Usual builds have less than a thousand instructions to search.
const MOST_INSTRUCTIONS: usize = 20_000;

/// An instruction before which the thread's current frame is the one that is left.
#[derive(Debug)]
pub(crate) struct Unwinding {
    pub address: FileAddress,
    /// The address of the `PyThreadState`.
    pub thread: Expr,
}

pub(crate) fn find(code: Code<'_>, table: &Table, release: &Release) -> Vec<Unwinding> {
    let blocks = blocks_from(code, table, table.handler(release.opcodes.reraise));
    blocks.iter().filter_map(|block| in_block(code, block, release)).collect()
}

/// The runs of instructions without a branch that can be reached from `start`, short of any handler.
fn blocks_from(code: Code<'_>, table: &Table, start: FileAddress) -> Vec<Vec<Instruction>> {
    let mut reached = BTreeMap::new();
    let mut block_starts = BTreeSet::from([start]);
    let mut waiting = vec![start];
    while let Some(from) = waiting.pop() {
        for instruction in code.instructions_from(from) {
            let address = instruction.address;
            let is_other_handler = address != start && table.is_handler(address);
            if is_other_handler
                || reached.len() == MOST_INSTRUCTIONS
                || reached.insert(address, instruction).is_some()
            {
                break;
            }
            if let Control::Branch(to) | Control::Jump(to) = instruction.control {
                block_starts.insert(to);
                waiting.push(to);
            }
            if !instruction.control.falls_through() {
                break;
            }
        }
    }
    let instructions: Vec<Instruction> = reached.into_values().collect();
    let goes_on = |before: &Instruction, next: &Instruction| {
        before.control == Control::Next
            && before.end() == next.address
            && !block_starts.contains(&next.address)
    };
    let blocks = instructions.chunk_by(goes_on).map(|block| {
        Vec::from_iter(block.iter().copied().filter(|it| it.control == Control::Next))
    });
    blocks.collect()
}

/// The place is as late in the block as it can be, since code that was not searched may jump into
/// that. But it is before any store, as one of them changes the current frame.
fn in_block(code: Code<'_>, block: &[Instruction], release: &Release) -> Option<Unwinding> {
    let mentions = |offset| block.iter().any(|it| it.memory.is_some_and(|it| it.offset == offset));
    let count = release.thread.recursion_remaining;
    if !mentions(count) || release.frame.quirks.as_ref().is_some_and(|it| !mentions(it.is_entry)) {
        return None;
    }
    let first_store = block.iter().position(|instruction| instruction.writes_memory)?;
    (0..=first_store).rev().find_map(|start| {
        let path: Vec<FileAddress> = block[start..].iter().map(|it| it.address).collect();
        let thread = code.stores(&path).iter().find_map(|store| incremented(store, count))?;
        Some(Unwinding { address: path[0], thread })
    })
}

/// The `base` of a store that adds one to the `int` at `base + offset`.
fn incremented(store: &Store, offset: i64) -> Option<Expr> {
    let address = Sum::of(&store.address);
    let value = Sum::of(store.value.as_ref()?);
    let Expr::Load(loaded, 4) = value.base()? else { return None };
    let is_increment = store.size == 4 && value.constant == 1 && Sum::of(loaded) == address;
    address
        .base()
        .filter(|base| is_increment && address.constant == offset && is_variable(base))
        .cloned()
}
