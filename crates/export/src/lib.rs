//! Writes call trees in the formats of other tools.
//!
//! Each format is a [`Sink`]. None keeps a call once it has ended, so memory does not grow with the
//! number of calls.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod chrome;
mod ctf;
mod flame;
mod folded;
mod perfetto;
mod table;
mod timeline;
mod values;

use std::io::{self, Write};
use std::path::Path;

use callscope_report::stacks::{Merger, Root};
use callscope_tree::Sink;

use crate::timeline::Timeline;

/// Where a format that is one file goes. It should be buffered.
pub type Output = Box<dyn Write + Send>;

/// Perfetto's protobuf format.
pub fn perfetto(out: Output) -> impl Sink {
    Timeline::new(perfetto::Perfetto::new(out))
}

/// Chrome's JSON trace event format.
pub fn chrome(out: Output) -> impl Sink {
    Timeline::new(chrome::Chrome::new(out))
}

/// A CTF 1.8 trace in `folder`, which must be new, be empty or hold an earlier export.
pub fn ctf(folder: &Path) -> io::Result<impl Sink + use<>> {
    ctf::Ctf::create(folder).map(Timeline::new)
}

/// A line for each distinct stack, with the nanoseconds spent in its innermost function.
pub fn folded(mut out: Output, root: Root) -> impl Sink {
    Merger::new(root, move |stacks| folded::write(stacks, &mut out))
}

/// A flame graph in SVG.
pub fn svg(mut out: Output, root: Root, title: String) -> impl Sink {
    Merger::new(root, move |stacks| flame::write(stacks, &title, &mut out))
}

/// A Parquet table with a row for each call.
pub fn parquet(out: Output) -> io::Result<impl Sink> {
    table::Table::new(out)
}
