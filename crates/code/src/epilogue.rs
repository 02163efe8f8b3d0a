//! The instructions that run after a function has begun to give up its frame.

use callscope_model::{FileAddress, Reg};

use crate::graph::{Graph, Node};
use crate::instruction::{Carrier, Class, Control};

/// The instructions that follow the first raising of the stack pointer in each epilogue, sorted.
pub fn after_release(graph: &Graph, stack_pointer: Reg, optimised: bool) -> Vec<FileAddress> {
    let exits = (0..graph.steps.len()).filter(|node| graph.steps[*node].exits);
    let tails = exits
        .filter_map(|exit| Some(release_before(graph, exit, stack_pointer, optimised)? + 1..=exit));
    tails.flatten().map(|node| graph.address(node)).collect()
}

/// An epilogue moves the stack pointer over the variables, and then pops registers. Either part may
/// be absent, and an optimiser mixes other work in.
fn release_before(graph: &Graph, exit: Node, stack_pointer: Reg, optimised: bool) -> Option<Node> {
    if matches!(graph.steps[exit].instruction.control, Control::Call(_) | Control::IndirectCall) {
        return None;
    }
    let mut first_pop = None;
    for node in (0..exit).rev() {
        let instruction = graph.steps[node].instruction;
        let moves_stack = instruction.writes.contains(Carrier::General(stack_pointer));
        match instruction.class {
            _ if instruction.control != Control::Next => break,
            _ if !moves_stack && optimised => {}
            _ if !moves_stack || instruction.writes_memory => break,
            Class::Count { decrement: Some(_) } => break,
            Class::Count { decrement: None } | Class::Setup => return Some(node),
            _ => first_pop = Some(node),
        }
    }
    first_pop
}
