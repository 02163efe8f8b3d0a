//! Merges calls that have the same stack, for a merged tree, folded stacks and flame graphs.

use std::cmp::Reverse;
use std::io::{self, Write};

use callscope_model::{FunctionId, Nanos, Space, Summary};
use callscope_tree::{Event, EventKind, PerCall, Sink};
use rustc_hash::{FxHashMap, FxHashSet};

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

/// What the outermost frame of each stack is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Root {
    /// The process if there are several programs, and otherwise the function.
    #[default]
    Auto,
    /// The name of the process. Those that have the same name are merged.
    Process,
    /// The outermost function.
    Function,
}

/// Compiled copies of one function are one frame.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Frame {
    /// The function's name.
    pub name: Box<str>,
    /// Where it runs.
    pub space: Space,
    /// It stands for a program, and its "calls" are the processes that ran that.
    pub is_process: bool,
}

/// One distinct stack. It comes after its parent.
#[derive(Default)]
struct Node {
    parent: usize,
    frame: usize,
    /// How many functions the stack has.
    depth: u32,
    calls: u64,
    total: Nanos,
    /// The function that it last called, and that call's node. It is often called again.
    last_callee: Option<(FunctionId, u32)>,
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
    shows_processes: bool,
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
        let shown = std::iter::from_fn(visit).skip(1);
        let shown = shown.filter(|(id, ..)| self.shows_processes || self.nodes[*id].depth > 0);
        shown.map(|(id, offset, total, inner)| {
            let Node { frame, depth, calls, .. } = self.nodes[id];
            Stack {
                frame: &self.frames[frame],
                depth: depth as usize + usize::from(self.shows_processes) - 1,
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
            let mut line = Vec::new();
            line.text(if frame.is_process { "{\"process\":" } else { "{\"function\":" });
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

struct Program {
    node: usize,
    /// The name of its main thread, once that has made a call.
    main_name: Option<Box<str>>,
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
    root: Root,
    /// What each process last ran, by its id.
    programs: FxHashMap<u32, Program>,
    /// The processes that have been counted in the node of a program.
    counted: FxHashSet<(u32, usize)>,
}

impl<W: FnMut(&Stacks) -> io::Result<()>> Merger<W> {
    /// `write` is called once.
    pub fn new(root: Root, write: W) -> Self {
        Merger {
            write,
            stacks: Stacks {
                frames: Vec::new(),
                nodes: vec![Node::default()],
                shows_processes: false,
            },
            open: PerCall::default(),
            frame_ids: FxHashMap::default(),
            frame_of_function: FxHashMap::default(),
            children: FxHashMap::default(),
            root,
            programs: FxHashMap::default(),
            counted: FxHashSet::default(),
        }
    }

    /// The node that an outermost call rests on.
    fn base_of(&mut self, event: &Event<'_>) -> Option<usize> {
        if self.root == Root::Function {
            return Some(ROOT);
        }
        let pid = event.thread.pid;
        // Other threads have names of their own. Only a new name for the main one means an exec.
        let is_main = event.thread.tid == pid;
        if let Some(Program { node, main_name }) = self.programs.get_mut(&pid)
            && (!is_main || **main_name.get_or_insert_with(|| event.comm.into()) == *event.comm)
        {
            return Some(*node);
        }
        let frame =
            self.frame(Frame { name: event.comm.into(), space: Space::User, is_process: true });
        let node = self.child(ROOT, frame)?;
        self.programs.insert(pid, Program { node, main_name: is_main.then(|| event.comm.into()) });
        if self.counted.insert((pid, node)) {
            self.stacks.nodes[node].calls += 1;
        }
        Some(node)
    }

    #[inline]
    fn callee(&mut self, parent: usize, event: &Event<'_>) -> Option<usize> {
        if let Some((function, node)) = self.stacks.nodes[parent].last_callee
            && function == event.function_id
        {
            return Some(node as usize);
        }
        let node = self.find_callee(parent, event)?;
        self.stacks.nodes[parent].last_callee = Some((event.function_id, node as u32));
        Some(node)
    }

    #[inline(never)]
    fn find_callee(&mut self, parent: usize, event: &Event<'_>) -> Option<usize> {
        let known = self.frame_of_function.get(&event.function_id).copied();
        let frame = known.unwrap_or_else(|| {
            let name = event.function.name.clone();
            let frame = self.frame(Frame { name, space: event.function.space, is_process: false });
            self.frame_of_function.insert(event.function_id, frame);
            frame
        });
        self.child(parent, frame)
    }

    fn frame(&mut self, frame: Frame) -> usize {
        *self.frame_ids.entry(frame).or_insert_with_key(|frame| {
            self.stacks.frames.push(frame.clone());
            self.stacks.frames.len() - 1
        })
    }

    fn child(&mut self, parent: usize, frame: usize) -> Option<usize> {
        let Stacks { frames, nodes, .. } = &mut self.stacks;
        let key = (parent as u32, frame as u32);
        if let Some(known) = self.children.get(&key) {
            return Some(*known as usize);
        }
        let depth = nodes[parent].depth + u32::from(!frames[frame].is_process);
        (depth <= MAX_DEPTH && nodes.len() < MAX_NODES).then(|| {
            self.children.insert(key, nodes.len() as u32);
            nodes.push(Node { parent, frame, depth, ..Node::default() });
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
                    None => self.base_of(event),
                };
                let node = parent.and_then(|parent| self.callee(parent, event));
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
        let programs = self.stacks.frames.iter().filter(|frame| frame.is_process).count();
        self.stacks.shows_processes = self.root == Root::Process || programs > 1;
        (self.write)(&self.stacks)
    }
}
