//! Where an exception leaves a frame.
//!
//! No bytecode runs for that. The interpreter goes to its label `exit_unwind`, and there gives back
//! one level of recursion. So the place is known as the code that `RERAISE` can reach, before any
//! other handler, and that adds one to that count. The same instruction shows where the thread's
//! state is.

use std::collections::BTreeSet;

use callscope_code::{Code, Control, Instruction, Store};
use callscope_model::{Expr, FileAddress};

use crate::dispatch::{Table, is_variable};
use crate::release::Release;
use crate::sum::Sum;

/// An instruction before which the thread's current frame is the one that is left.
#[derive(Debug)]
pub(crate) struct Unwinding {
    pub address: FileAddress,
    /// The address of the `PyThreadState`.
    pub thread: Expr,
}

pub(crate) fn find(code: Code<'_>, table: &Table, release: &Release) -> Vec<Unwinding> {
    let blocks = blocks(&table.reached_from(code, release.opcodes.reraise));
    blocks.iter().filter_map(|block| in_block(code, block, release)).collect()
}

/// Cuts instructions, which are in order of address, into runs that have no branch.
fn blocks(instructions: &[Instruction]) -> Vec<Vec<Instruction>> {
    let block_starts: BTreeSet<FileAddress> =
        instructions.iter().filter_map(|instruction| instruction.control.target()).collect();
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
