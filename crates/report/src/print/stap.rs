//! The `stap` format: the layout of SystemTap's `para-callgraph.stp`.

use std::io;

use callscope_model::{Nanos, Space, Summary, Thread, Value};
use callscope_tree::{End, Event, EventKind, Loss, Outcome, Sink};
use rustc_hash::FxHashMap;

use super::{Output, PerThread, push_indent};
use crate::escape::push_name;
use crate::style::{Colour, Style};
use crate::text::text_value;
use crate::units::{Append, count_text};

pub(super) struct StapPrinter {
    output: Output,
    style: Style,
    thread: PerThread,
    /// When each thread's outermost call began. Its lines are timed from then.
    origins: FxHashMap<Thread, Nanos>,
}

impl StapPrinter {
    pub fn new(output: Output, style: Style) -> Self {
        StapPrinter { output, style, thread: PerThread::default(), origins: FxHashMap::default() }
    }

    /// Starts a line, and says where.
    fn begin(&mut self, thread: Thread, comm: &str, time: Nanos) -> usize {
        let out = &mut self.output.bytes;
        let start = out.len();
        let origin = self.origins.get(&thread).unwrap_or(&time);
        let mut digits = itoa::Buffer::new();
        let microseconds = digits.format(time.since(*origin).0 / 1000);
        out.resize(start + 6usize.saturating_sub(microseconds.len()), b' ');
        out.text(microseconds);
        out.extend_from_slice(self.thread.get((thread, comm, None), |out| {
            out.push(b' ');
            push_name(out, comm);
            out.display(format_args!("({}): ", thread.tid));
        }));
        start
    }

    fn end(&mut self, start: usize) -> io::Result<()> {
        self.style.end_line(&mut self.output.bytes, start);
        self.output.write_if_full()
    }
}

impl Sink for StapPrinter {
    fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        let is_outermost = event.depth == 0 && event.interrupt().is_none();
        if is_outermost && matches!(event.kind, EventKind::Call(_)) {
            self.origins.insert(event.thread, event.time);
        }
        let start = self.begin(event.thread, event.comm, event.time);
        let out = &mut self.output.bytes;
        push_indent(out, event.depth, 1);
        out.text(match event.kind {
            EventKind::Call(_) => "->",
            EventKind::End(_) => "<-",
            EventKind::Hit { .. } => "--",
        });
        let colour =
            if event.function.space == Space::Kernel { Colour::Kernel } else { Colour::Bold };
        self.style.paint(out, colour, |out| push_name(out, &event.function.name));
        match &event.kind {
            EventKind::End(End { outcome: Outcome::Returned(Some(value)), .. }) => {
                push_value(out, "return", value)
            }
            EventKind::End(End { outcome: Outcome::Unwound(_), .. }) => out.text(" <unwound>"),
            EventKind::Hit { line: Some(line), .. } => out.display(format_args!(":{line}")),
            _ => {}
        }
        event.args.iter().for_each(|(name, value)| push_value(out, name, value));
        if event.depth == 0 && matches!(event.kind, EventKind::End(_)) {
            self.origins.remove(&event.thread);
        }
        self.end(start)
    }

    fn lost(&mut self, Loss { thread, comm, time, count }: Loss<'_>) -> io::Result<()> {
        let start = self.begin(thread, comm, time);
        self.output.bytes.display(format_args!("!! {} lost", count_text(count, "event")));
        self.end(start)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.write_all()
    }

    fn finish(&mut self, _summary: &Summary) -> io::Result<()> {
        self.output.write_all()
    }
}

/// Integers are in hexadecimal, and negative ones in 64-bit two's complement, as in SystemTap.
fn push_value(out: &mut Vec<u8>, name: &str, value: &Value) {
    if let Value::Described { data, .. } = value {
        return push_value(out, name, data);
    }
    out.push(b' ');
    push_name(out, name);
    out.push(b'=');
    match *value {
        Value::Signed(number) => match i64::try_from(number) {
            Ok(narrow) => out.hex(narrow as u64),
            Err(_) => out.display(format_args!("{number:#x}")),
        },
        Value::Unsigned(number) => out.display(format_args!("{number:#x}")),
        Value::Octal(number) => out.hex(number),
        Value::Char(code) => out.hex(code as u64),
        Value::Null => out.hex(0),
        _ => text_value(out, value),
    }
}
