//! Merges calls that have the same stack, for folded stacks and flame graphs.

use std::io;

use callscope_model::{FunctionId, Nanos, Space, Summary};
use callscope_tree::{Event, EventKind, PerCall, Sink};
use rustc_hash::FxHashMap;

/// A call beyond either limit counts as its caller's own time. Without the first, the folded stacks
/// of a deep recursion would grow with the square of its depth.
const MAX_DEPTH: u32 = 1024;
const MAX_NODES: usize = 1 << 20;
const ROOT: usize = 0;

/// Compiled copies of one function are one frame.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Frame {
    pub name: Box<str>,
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

/// A stack, as a walk of the profile comes to it.
pub struct Stack<'a> {
    /// The innermost.
    pub frame: &'a Frame,
    /// How many frames are outside that one.
    pub depth: usize,
    pub calls: u64,
    pub own: Nanos,
    /// With the stacks that extend it.
    pub total: Nanos,
    /// Where it starts, if each stack is laid out over the start of the one that it extends.
    pub offset: Nanos,
}

pub struct Profile {
    frames: Vec<Frame>,
    nodes: Vec<Node>,
}

impl Profile {
    /// Each stack, followed by those that extend it in the order of their names.
    pub fn walk(&self) -> impl Iterator<Item = Stack<'_>> {
        // A coroutine can outlast the call that started it, so a total may have to grow.
        let mut inner = vec![Nanos(0); self.nodes.len()];
        let total = |id: usize, inner: &[Nanos]| self.nodes[id].total.max(inner[id]);
        for (id, node) in self.nodes.iter().enumerate().skip(1).rev() {
            inner[node.parent] = inner[node.parent] + total(id, &inner);
        }
        let mut by_parent: Vec<usize> = (1..self.nodes.len()).collect();
        by_parent
            .sort_by_key(|id| (self.nodes[*id].parent, &self.frames[self.nodes[*id].frame].name));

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
}

/// Builds a profile, and at the end hands it to `write`.
pub struct Profiler<W> {
    write: W,
    profile: Profile,
    /// The node of each open call, if it is within the limits.
    open: PerCall<Option<usize>>,
    frame_ids: FxHashMap<Frame, usize>,
    frame_of_function: FxHashMap<FunctionId, usize>,
    /// By parent and frame.
    children: FxHashMap<(u32, u32), u32>,
}

impl<W: FnMut(&Profile) -> io::Result<()>> Profiler<W> {
    pub fn new(write: W) -> Self {
        Profiler {
            write,
            profile: Profile { frames: Vec::new(), nodes: vec![Node::default()] },
            open: PerCall::default(),
            frame_ids: FxHashMap::default(),
            frame_of_function: FxHashMap::default(),
            children: FxHashMap::default(),
        }
    }

    fn child(&mut self, parent: usize, event: &Event<'_>) -> Option<usize> {
        let Profile { frames, nodes } = &mut self.profile;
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

impl<W: FnMut(&Profile) -> io::Result<()>> Sink for Profiler<W> {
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
                    let node = &mut self.profile.nodes[id];
                    node.calls += 1;
                    node.total += end.duration;
                }
            }
            EventKind::Hit { .. } => {}
        }
        Ok(())
    }

    fn finish(&mut self, _: &Summary) -> io::Result<()> {
        (self.write)(&self.profile)
    }
}
