//! How much a function has on the stack at each instruction. A jump is a tail call only at zero.

use crate::body::{Arrival, Body};
use crate::instruction::Kind;

/// For each instruction that flow reaches from the one at `root`, a lower bound in bytes.
pub(crate) fn depths(body: &Body, root: usize) -> Vec<Option<i16>> {
    let instructions = &body.listing.instructions;
    let mut depths: Vec<Option<i16>> = vec![None; instructions.len()];
    let mut at_computed_jumps = None;
    let mut pending = vec![(root, 0)];
    while let Some((first, mut depth)) = pending.pop() {
        for (index, instruction) in instructions.iter().enumerate().skip(first) {
            if !lower(&mut depths[index], depth) {
                break;
            }
            depth = depth.saturating_add(instruction.growth).max(0);
            if instruction.is_direct_jump() {
                pending.extend(body.listing.index_at(instruction.target).map(|to| (to, depth)));
            }
            // Between functions there may be data, and a pointer to it is no reason to decode it.
            let is_local = body.part.is_function || instruction.kind == Kind::Switch;
            let is_computed =
                instruction.is_computed_jump() || body.module.retpoline_jump(instruction).is_some();
            if is_computed && is_local && lower(&mut at_computed_jumps, depth) {
                pending.extend(labels(body).into_iter().map(|label| (label, depth)));
            }
            if !instruction.falls_through() {
                break;
            }
        }
    }
    depths
}

/// Lowers `bound` to `depth`, and says whether that changed it.
fn lower(bound: &mut Option<i16>, depth: i16) -> bool {
    let is_lower = bound.is_none_or(|known| depth < known);
    if is_lower {
        *bound = Some(depth);
    }
    is_lower
}

/// The instructions that a computed jump may go to.
fn labels(body: &Body) -> Vec<usize> {
    let listing = body.listing;
    if body.part.is_function {
        (0..listing.instructions.len()).filter(|at| body.arrival(*at) == Arrival::Pointer).collect()
    } else {
        listing.tables.targets.iter().filter_map(|target| listing.index_at(*target)).collect()
    }
}
