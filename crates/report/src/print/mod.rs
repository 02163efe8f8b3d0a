//! The sinks that print a call tree as it comes.

mod fold;
mod json;
mod stap;
mod tree;

use std::io::{self, Write};
use std::str::FromStr;

use callscope_model::{Function, Thread};
use callscope_tree::{Event, Sink};

pub use self::json::json_place;
use crate::Style;
use crate::units::Append;

/// Output is written in pieces of about this size.
const CHUNK: usize = 1 << 16;

/// How a call tree is printed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// Indented, with a column for durations.
    #[default]
    Tree,
    /// An object a line.
    Json,
    /// The same, with forks, execs, signals and exits as events too.
    JsonWithMilestones,
    /// As SystemTap's `para-callgraph.stp` does.
    Stap,
}

impl Format {
    /// What the user calls them.
    pub const NAMES: [&str; 3] = ["tree", "json", "stap"];
}

impl FromStr for Format {
    type Err = String;

    fn from_str(name: &str) -> Result<Format, String> {
        match name {
            "tree" => Ok(Format::Tree),
            "json" => Ok(Format::Json),
            "stap" => Ok(Format::Stap),
            _ => Err(format!("expected one of {}", Format::NAMES.join(", "))),
        }
    }
}

/// A sink that prints to `writer`, which need not be buffered. JSON ignores the style.
pub fn printer(format: Format, writer: Box<dyn Write>, style: Style) -> Box<dyn Sink> {
    let output = Output { writer, bytes: Vec::with_capacity(2 * CHUNK), written: 0 };
    match format {
        Format::Tree => Box::new(tree::TreePrinter::new(output, style)),
        Format::Json => Box::new(json::JsonPrinter::new(output, false)),
        Format::JsonWithMilestones => Box::new(json::JsonPrinter::new(output, true)),
        Format::Stap => Box::new(stap::StapPrinter::new(output, style)),
    }
}

/// Whole lines that are not written yet, and can still be edited.
struct Output {
    writer: Box<dyn Write>,
    bytes: Vec<u8>,
    /// How much came before `bytes`.
    written: usize,
}

impl Output {
    /// The offset of the next byte in the whole output.
    #[inline]
    fn position(&self) -> usize {
        self.written + self.bytes.len()
    }

    #[inline]
    fn write_if_full(&mut self) -> io::Result<()> {
        if self.bytes.len() < CHUNK { Ok(()) } else { self.write_all() }
    }

    fn write_all(&mut self) -> io::Result<()> {
        self.write_until(self.position())
    }

    fn write_until(&mut self, position: usize) -> io::Result<()> {
        let lines = self.bytes.drain(..position - self.written);
        self.written = position;
        self.writer.write_all(lines.as_slice())?;
        self.writer.flush()
    }
}

/// Text made once for each function.
#[derive(Default)]
struct PerFunction(Vec<Vec<u8>>);

impl PerFunction {
    #[inline]
    fn get(&mut self, event: &Event<'_>, make: impl FnOnce(&mut Vec<u8>, &Function)) -> &[u8] {
        let index = event.function_id.0 as usize;
        if index >= self.0.len() {
            self.0.resize(index + 1, Vec::new());
        }
        let text = &mut self.0[index];
        if text.is_empty() {
            make(text, event.function);
        }
        text
    }
}

/// A thread, its name, and the goroutine that it runs.
type Who<'a> = (Thread, &'a str, Option<u64>);

/// Text made again only when the thread changes.
#[derive(Default)]
struct PerThread {
    made_for: Option<(Thread, Option<u64>)>,
    comm: String,
    text: Vec<u8>,
}

impl PerThread {
    #[inline]
    fn is_for(&self, (thread, comm, goroutine): Who<'_>) -> bool {
        self.made_for == Some((thread, goroutine)) && self.comm == comm
    }

    #[inline]
    fn get(&mut self, who: Who<'_>, make: impl FnOnce(&mut Vec<u8>)) -> &[u8] {
        if !self.is_for(who) {
            let (thread, comm, goroutine) = who;
            self.made_for = Some((thread, goroutine));
            comm.clone_into(&mut self.comm);
            self.text.clear();
            make(&mut self.text);
        }
        &self.text
    }
}

/// Indents by `step` columns a level. Deep recursion would make the output grow with the square
/// of its depth, so past a limit the depth is given as a number.
#[inline]
pub(crate) fn push_indent(out: &mut Vec<u8>, depth: u32, step: usize) {
    const MAX_LEVELS: u32 = 128;
    out.resize(out.len() + step * depth.min(MAX_LEVELS) as usize, b' ');
    if depth > MAX_LEVELS {
        out.display(format_args!("[{depth}] "));
    }
}
