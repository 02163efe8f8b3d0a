//! An instruction at which a line can be probed.

use std::sync::Arc;

use callscope_code::Effects;
use callscope_dwarf::{Body, Position, View};
use callscope_model::FileAddress;

/// An instruction, seen as part of one copy of a source function.
#[derive(Clone, Debug)]
pub struct Point {
    /// The instruction to probe.
    pub address: FileAddress,
    /// The source file of its line.
    pub file: Option<Arc<str>>,
    /// Its line.
    pub line: Option<u32>,
    /// The copy of the function.
    pub body: Arc<Body>,
    /// Following instructions of the same line that run just as often, for when `address` cannot
    /// take a probe.
    pub later: Vec<FileAddress>,
    /// None of the line's code can have run yet.
    pub(crate) begins_line: bool,
    /// Statements that need no code share the next instruction's address.
    pub(crate) view: Option<View>,
    /// Set if the probe stands one instruction before its statement.
    pub early: Option<Early>,
    /// Set if a hit may stand for several iterations of a loop.
    pub merged_iterations: Option<MergedIterations>,
}

/// Why a point in a loop may be passed once for several of the source's iterations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MergedIterations {
    /// The loop works on vectors.
    Vectorised,
    /// The loop is unrolled, and the line has no place of its own in some of the iterations.
    Unrolled,
}

/// A statement that has no code, just before other paths join its own, is probed on the instruction
/// that comes before it.
#[derive(Clone, Debug)]
pub struct Early {
    /// The statement's own address.
    pub address: FileAddress,
    /// What the instruction may change before the statement is reached.
    pub effects: Effects,
}

impl Point {
    /// The address for which the debug info describes this point's variables.
    pub fn described_at(&self) -> FileAddress {
        self.early.as_ref().map_or(self.address, |early| early.address)
    }

    /// Where a body starts. For an inlined call, the file and the line are those of the call.
    pub fn entry(body: &Arc<Body>) -> Point {
        let (file, line) = if body.inlined {
            (body.call_file.clone(), body.call_line)
        } else {
            (body.file.clone(), body.line)
        };
        Point {
            address: body.entry,
            file,
            line,
            body: Arc::clone(body),
            later: Vec::new(),
            begins_line: true,
            view: body.entry_view.map(|number| View { number, is_at_join: false }),
            early: None,
            merged_iterations: None,
        }
    }

    /// The point as the debug info knows it.
    pub fn position(&self) -> Position<'_> {
        Position {
            body: &self.body,
            address: self.address,
            described_at: self.described_at(),
            view: self.view,
            file: self.file.as_deref(),
            line: self.line,
            begins_line: self.begins_line,
        }
    }
}
