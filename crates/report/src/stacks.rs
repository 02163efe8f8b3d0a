//! Merges calls that have the same stack, for a merged tree, folded stacks and flame graphs.

use std::cmp::Reverse;
use std::io::{self, Write};

use callscope_model::{FunctionId, Nanos, Space, Summary};
use callscope_tree::{Event, EventKind, PerCall, Sink};
use rustc_hash::FxHashMap;

use crate::escape::push_name;
use crate::json::json_string;
use crate::print::push_indent;
use crate::style::{Colour, Style};
use crate::units::{Append, duration_text, grouped};

/// A call beyond either limit counts as its caller's own time. Without the first, the folded stacks
/// of a deep recursion would grow with the square of its depth.
const MAX_DEPTH: u32 = 1024;
const MAX_NODES: usize = 1 << 20;
const ROOT: usize = 0;

/// Compiled copies of one function are one frame.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Frame {
    /// The function's name.
    pub name: Box<str>,
    /// Where it runs.
    pub space: Space,
}

/// One distinct stack. It comes after its parent.
#[derive(Default)]
struct Node {
    parent: usize,
    frame: usize,
    depth: u32,
    calls: u64,
    total: Nanos,
}

/// A stack, as a walk comes to it.
pub struct Stack<'a> {
    /// The innermost.
    pub frame: &'a Frame,
    /// How many frames are outside that one.
    pub depth: usize,
    /// How many calls had exactly this stack.
    pub calls: u64,
    /// Their time, less that of the stacks that extend it.
    pub own: Nanos,
    /// With the stacks that extend it.
    pub total: Nanos,
    /// Where it starts, if each stack is laid out over the start of the one that it extends.
    pub offset: Nanos,
}

/// The order of the stacks that extend one stack.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// By the name of the function.
    Name,
    /// The longest first.
    Time,
}

/// Every distinct stack of a trace.
pub struct Stacks {
    frames: Vec<Frame>,
    nodes: Vec<Node>,
}

impl Stacks {
    /// Each stack, followed by those that extend it.
    pub fn walk(&self, order: Order) -> impl Iterator<Item = Stack<'_>> {
        // A coroutine can outlast the call that started it, so a total may have to grow.
        let mut inner = vec![Nanos(0); self.nodes.len()];
        let total = |id: usize, inner: &[Nanos]| self.nodes[id].total.max(inner[id]);
        for (id, node) in self.nodes.iter().enumerate().skip(1).rev() {
            inner[node.parent] = inner[node.parent] + total(id, &inner);
        }
        let mut by_parent: Vec<usize> = (1..self.nodes.len()).collect();
        by_parent.sort_by_key(|id| {
            let time = if order == Order::Time { total(*id, &inner) } else { Nanos(0) };
            (self.nodes[*id].parent, Reverse(time), &self.frames[self.nodes[*id].frame].name)
        });

        let mut pending = vec![(ROOT, Nanos(0))];
        let visit = move || {
            let (id, offset) = pending.pop()?;
            let first = by_parent.partition_point(|child| self.nodes[*child].parent < id);
            let count = by_parent[first..].partition_point(|child| self.nodes[*child].parent == id);
            let mut end = offset + inner[id];
            for child in by_parent[first..first + count].iter().rev() {
                end = end.since(total(*child, &inner));
                pending.push((*child, end));
            }
            Some((id, offset, total(id, &inner), inner[id]))
        };
        std::iter::from_fn(visit).skip(1).map(|(id, offset, total, inner)| {
            let Node { frame, depth, calls, .. } = self.nodes[id];
            Stack {
                frame: &self.frames[frame],
                depth: depth as usize - 1,
                calls,
                own: total.since(inner),
                total,
                offset,
            }
        })
    }

    /// Writes an indented tree, with the longest callee of each call first.
    pub fn write_text(&self, writer: &mut dyn Write, style: Style) -> io::Result<()> {
        let most_calls = self.nodes.iter().map(|node| node.calls).max().unwrap_or(0);
        let width = grouped(most_calls).len().max("CALLS".len());
        let mut line = Vec::new();
        style.paint(&mut line, Colour::Faint, |out| {
            out.display(format_args!("{:>width$}     TOTAL      SELF  FUNCTION", "CALLS"));
        });
        style.end_line(&mut line, 0);
        writer.write_all(&line)?;
        for Stack { frame, depth, calls, own, total, .. } in self.walk(Order::Time) {
            line.clear();
            let [total, own] = [total.0, own.0].map(duration_text);
            line.display(format_args!("{:>width$}  {total:>8}  {own:>8}  ", grouped(calls)));
            push_indent(&mut line, depth as u32, 2);
            if frame.space == Space::Kernel {
                style.paint(&mut line, Colour::Kernel, |out| out.text("[k] "));
            }
            style.paint(&mut line, Colour::Bold, |out| push_name(out, &frame.name));
            style.end_line(&mut line, 0);
            writer.write_all(&line)?;
        }
        writer.flush()
    }

    /// Writes an object a stack, in the same order.
    pub fn write_json(&self, writer: &mut dyn Write) -> io::Result<()> {
        for Stack { frame, depth, calls, own, total, .. } in self.walk(Order::Time) {
            let mut line = b"{\"function\":".to_vec();
            json_string(&mut line, &frame.name);
            line.display(format_args!(
                ",\"space\":\"{}\",\"depth\":{depth},\"calls\":{calls},\"total_ns\":{},\"self_ns\":{}}}\n",
                frame.space.word(),
                total.0,
                own.0
            ));
            writer.write_all(&line)?;
        }
        writer.flush()
    }
}

/// A sink that merges calls, and at the end hands the stacks to `write`.
pub struct Merger<W> {
    write: W,
    stacks: Stacks,
    /// The node of each open call, if it is within the limits.
    open: PerCall<Option<usize>>,
    frame_ids: FxHashMap<Frame, usize>,
    frame_of_function: FxHashMap<FunctionId, usize>,
    /// By parent and frame.
    children: FxHashMap<(u32, u32), u32>,
}

impl<W: FnMut(&Stacks) -> io::Result<()>> Merger<W> {
    /// `write` is called once.
    pub fn new(write: W) -> Self {
        Merger {
            write,
            stacks: Stacks { frames: Vec::new(), nodes: vec![Node::default()] },
            open: PerCall::default(),
            frame_ids: FxHashMap::default(),
            frame_of_function: FxHashMap::default(),
            children: FxHashMap::default(),
        }
    }

    fn child(&mut self, parent: usize, event: &Event<'_>) -> Option<usize> {
        let Stacks { frames, nodes } = &mut self.stacks;
        let frame = *self.frame_of_function.entry(event.function_id).or_insert_with(|| {
            let frame = Frame { name: event.function.name.clone(), space: event.function.space };
            *self.frame_ids.entry(frame).or_insert_with_key(|frame| {
                frames.push(frame.clone());
                frames.len() - 1
            })
        });
        let key = (parent as u32, frame as u32);
        if let Some(known) = self.children.get(&key) {
            return Some(*known as usize);
        }
        let depth = nodes[parent].depth + 1;
        (depth <= MAX_DEPTH && nodes.len() < MAX_NODES).then(|| {
            self.children.insert(key, nodes.len() as u32);
            nodes.push(Node { parent, frame, depth, calls: 0, total: Nanos(0) });
            nodes.len() - 1
        })
    }
}

impl<W: FnMut(&Stacks) -> io::Result<()>> Sink for Merger<W> {
    fn wants_values(&self) -> bool {
        false
    }

    fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        match &event.kind {
            EventKind::Call(call) => {
                let parent = match event.parent.and_then(|parent| self.open.get_mut(parent)) {
                    Some(node) => *node,
                    None => Some(ROOT),
                };
                let node = parent.and_then(|parent| self.child(parent, event));
                self.open.insert(*call, node);
            }
            EventKind::End(end) => {
                if let Some(id) = self.open.remove(end.call).flatten() {
                    let node = &mut self.stacks.nodes[id];
                    node.calls += 1;
                    node.total += end.duration;
                }
            }
            EventKind::Hit { .. } => {}
        }
        Ok(())
    }

    fn finish(&mut self, _: &Summary) -> io::Result<()> {
        (self.write)(&self.stacks)
    }
}
