//! One block of a recording, decoded into rows.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use callscope_model::{
    Cause, Consumer, Finish, Function, FunctionId, Item, Nanos, Record, Space, Thread, Value,
};
use callscope_recording::{Error, Reader};
use callscope_report::{
    count_text, escape, milestone_text, span_text, text_result, text_value, unwound_text,
};
use callscope_tree::{
    self as tree, Builder, Event, EventKind, Filter, Happening, Loss, OffCpu, PerCall, Sink,
};
use rustc_hash::{FxHashMap, FxHashSet};

/// Names a call in every block that it is open in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallKey {
    pid: u32,
    pub function: FunctionId,
    pub start: Nanos,
}

impl CallKey {
    /// The key of the call that an event begins or ends.
    pub fn of(event: &Event<'_>) -> CallKey {
        let start = match &event.kind {
            EventKind::End(end) => event.time.since(end.duration),
            _ => event.time,
        };
        CallKey { pid: event.thread.pid, function: event.function_id, start }
    }
}

pub enum Outcome {
    Void,
    Value { text: Box<str>, is_error: bool },
    Unwound(Cause),
}

pub struct End {
    pub duration: Nanos,
    pub outcome: Outcome,
    /// Those read at the return, as in [`Call::values`].
    pub values: Box<str>,
}

impl End {
    pub fn of(event: &Event<'_>, end: &tree::End) -> End {
        let outcome = match &end.outcome {
            tree::Outcome::Returned(Some(value)) => {
                let mut text = Vec::new();
                text_result(&mut text, value, end.errno);
                Outcome::Value { text: String::from_utf8_lossy(&text).into(), is_error: end.failed }
            }
            tree::Outcome::Returned(None) => Outcome::Void,
            tree::Outcome::Unwound(cause) => Outcome::Unwound(*cause),
        };
        End { duration: end.duration, outcome, values: lines_of(event.args) }
    }
}

/// A call, or a hit.
pub struct Call {
    pub key: CallKey,
    pub function: Rc<Function>,
    pub goroutine: Option<u64>,
    /// A `name=value` a line, already escaped.
    pub values: Box<str>,
    pub is_hit: bool,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    /// `None` if it does not end in this block.
    pub end: Option<End>,
}

pub enum Content {
    Call(Call),
    Lost { count: u64 },
    Milestone { text: String },
    OffCpu { text: String, duration: Nanos },
}

pub struct Node {
    pub content: Content,
    pub thread: Thread,
    pub time: Nanos,
    pub depth: u32,
    /// The node of the call that it is inside.
    pub parent: Option<usize>,
    pub has_children: bool,
    /// It began in an earlier block, which has its row. Here it is only a parent.
    pub carried: bool,
}

impl Node {
    pub fn call(&self) -> Option<&Call> {
        match &self.content {
            Content::Call(call) => Some(call),
            _ => None,
        }
    }

    /// The call, if it goes on past this block.
    pub fn open_call(&self) -> Option<&Call> {
        self.call().filter(|call| call.end.is_none() && !call.is_hit)
    }

    /// Gives the text of its row, a part at a time.
    pub fn describe(&self, end: Option<&End>, mut put: impl FnMut(Part, &str)) {
        let call = match &self.content {
            Content::Call(call) => call,
            Content::Milestone { text } => return put(Part::Trouble, text),
            Content::OffCpu { text, .. } => return put(Part::Waiting, text),
            Content::Lost { count } => {
                return put(Part::Trouble, &format!("!! {} lost", count_text(*count, "event")));
            }
        };
        let in_kernel = call.function.space == Space::Kernel;
        put(Part::KernelName, if in_kernel { "[k] " } else { "" });
        put(Part::Plain, if call.is_hit { "@ " } else { "" });
        put(if in_kernel { Part::KernelName } else { Part::Name }, &escape(&call.function.name));
        put(Part::Arguments, &format!("({})", call.values.trim_end().replace('\n', ", ")));
        match end.map(|end| &end.outcome) {
            Some(Outcome::Value { text, is_error }) => {
                put(Part::Plain, " = ");
                put(if *is_error { Part::Trouble } else { Part::Plain }, text);
            }
            Some(Outcome::Unwound(cause)) => put(Part::Trouble, &unwound_text(*cause)),
            Some(Outcome::Void) | None => {}
        }
    }
}

/// What a part of a row's text is, which decides its colour.
pub enum Part {
    Plain,
    Arguments,
    Name,
    KernelName,
    Trouble,
    Waiting,
}

#[derive(Default)]
pub struct Page {
    pub nodes: Vec<Node>,
    pub comms: FxHashMap<Thread, String>,
    /// What to add to a node's time, to compare it with a block's.
    pub origin: Nanos,
}

impl Page {
    pub fn read(reader: &Reader, block: usize) -> Result<Page, Error> {
        let context = RefCell::new(Context::default());
        let mut sink = PageSink::new(&context);
        let mut source =
            Source { builder: Builder::new(&mut sink, Filter::default()), context: &context };
        reader.replay_blocks(block..block + 1, &mut source)?;
        if block + 1 < reader.blocks().len() {
            // Calls that `--min-time` still holds back get their rows here, where they began.
            context.borrow_mut().past_end = true;
            source.accept(Item::Finish(Finish { time: Nanos(u64::MAX), ..Finish::default() }))?;
        }
        source.builder.finish()?;
        let mut page = sink.page;
        page.origin = context.borrow().origin;
        if reader.blocks().iter().take(block).all(|earlier| earlier.records == 0) {
            page.give_rows_to_carried_calls(|_| true);
        }
        Ok(page)
    }

    /// For the threads that no earlier block has. In a flight recording, they start inside calls.
    pub fn give_rows_to_carried_calls(&mut self, is_new: impl Fn(Thread) -> bool) {
        for node in self.nodes.iter_mut().filter(|node| node.carried && is_new(node.thread)) {
            node.carried = false;
        }
    }
}

/// What the stream says that its events do not.
#[derive(Default)]
pub struct Context {
    origin: Nanos,
    /// When the calls began that were open at the start of the block.
    carried: FxHashSet<Nanos>,
    /// The builder is closing what the block left open.
    past_end: bool,
}

struct Source<'a, S> {
    builder: Builder<S>,
    context: &'a RefCell<Context>,
}

impl<S: Sink> Consumer for Source<'_, S> {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        match item {
            Item::Start(ref start) => self.context.borrow_mut().origin = start.time,
            Item::Open { words, .. } => {
                let Context { origin, carried, .. } = &mut *self.context.borrow_mut();
                let mut latest = *origin;
                carried.extend(Record::all(words).map(|entry| {
                    latest = latest.max(entry.time());
                    latest.since(*origin)
                }));
            }
            _ => {}
        }
        self.builder.accept(item)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct PageSink<'a> {
    context: &'a RefCell<Context>,
    pub page: Page,
    functions: FxHashMap<FunctionId, Rc<Function>>,
    /// The node of each open call.
    open: PerCall<usize>,
}

impl<'a> PageSink<'a> {
    pub fn new(context: &'a RefCell<Context>) -> PageSink<'a> {
        let functions = FxHashMap::default();
        PageSink { context, page: Page::default(), functions, open: PerCall::default() }
    }

    fn add(&mut self, event: &Event<'_>, is_hit: bool, file: Option<Arc<str>>, line: Option<u32>) {
        let Page { nodes, comms, .. } = &mut self.page;
        let Event { thread, time, depth, .. } = *event;
        comms.entry(thread).or_insert_with(|| escape(event.comm).into_owned());
        let parent = event.parent.and_then(|parent| self.open.get_mut(parent)).copied();
        if let Some(parent) = parent {
            nodes[parent].has_children = true;
        }

        let function = self.functions.entry(event.function_id);
        let function = function.or_insert_with(|| event.function.clone().into()).clone();
        // A return condition holds a call back until its end, so the earlier block has no row.
        let carried = !is_hit
            && function.exit.keep_if.is_none()
            && self.context.borrow().carried.contains(&time);
        let call = Call {
            key: CallKey::of(event),
            function,
            goroutine: event.goroutine(),
            values: lines_of(event.args),
            is_hit,
            file,
            line,
            end: None,
        };
        let content = Content::Call(call);
        nodes.push(Node { content, thread, time, depth, parent, has_children: false, carried });
    }
}

impl Sink for PageSink<'_> {
    fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        match &event.kind {
            EventKind::Call(call) => {
                self.open.insert(*call, self.page.nodes.len());
                self.add(event, false, event.function.file.clone(), event.function.line);
            }
            EventKind::Hit { file, line, .. } => self.add(event, true, file.clone(), *line),
            EventKind::End(end) => {
                if let Some(index) = self.open.remove(end.call)
                    && let Content::Call(call) = &mut self.page.nodes[index].content
                    && !self.context.borrow().past_end
                {
                    call.end = Some(End::of(event, end));
                }
            }
        }
        Ok(())
    }

    fn milestone(&mut self, happening: Happening<'_>) -> io::Result<()> {
        let Happening { milestone, thread, comm, time, depth, parent } = happening;
        let Some(text) = milestone_text(milestone) else { return Ok(()) };
        let Page { nodes, comms, .. } = &mut self.page;
        comms.entry(thread).or_insert_with(|| escape(comm).into_owned());
        let parent = parent.and_then(|parent| self.open.get_mut(parent)).copied();
        if let Some(parent) = parent {
            nodes[parent].has_children = true;
        }
        let content = Content::Milestone { text };
        nodes.push(Node {
            content,
            thread,
            time,
            depth,
            parent,
            has_children: false,
            carried: false,
        });
        Ok(())
    }

    fn off_cpu(
        &mut self,
        OffCpu { span, thread, depth, parent, .. }: OffCpu<'_>,
    ) -> io::Result<()> {
        let nodes = &mut self.page.nodes;
        let parent = self.open.get_mut(parent).copied();
        if let Some(parent) = parent {
            nodes[parent].has_children = true;
        }
        let content = Content::OffCpu { text: span_text(span), duration: span.duration() };
        let time = span.start;
        nodes.push(Node {
            content,
            thread,
            time,
            depth,
            parent,
            has_children: false,
            carried: false,
        });
        Ok(())
    }

    fn lost(&mut self, Loss { thread, time, count, .. }: Loss<'_>) -> io::Result<()> {
        self.page.nodes.push(Node {
            content: Content::Lost { count },
            thread,
            time,
            depth: 0,
            parent: None,
            has_children: false,
            carried: false,
        });
        Ok(())
    }
}

fn text_of(value: &Value) -> String {
    let mut text = Vec::new();
    text_value(&mut text, value);
    String::from_utf8(text).unwrap_or_default()
}

fn lines_of(values: &[(&str, Value)]) -> Box<str> {
    values
        .iter()
        .flat_map(|(name, value)| [escape(name), "=".into(), text_of(value).into(), "\n".into()])
        .collect()
}
