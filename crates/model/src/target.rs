//! What a resolver hands on: places in one object, and what to capture there.

use std::ops::Range;
use std::sync::Arc;

use crate::{Capture, FileAddress, Function, Layout, Role};

/// A function whose calls are followed from entry to exit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    /// Where the call is recorded: the first byte, or for Go the end of the stack check.
    pub entry: FileAddress,
    /// All of the function's code, `.cold` parts too. Empty if only the symbol table can say.
    pub ranges: Vec<Range<FileAddress>>,
    /// A compiler made it, so the flags and the red zone are dead at its entry and exits.
    pub compiled: bool,
    /// [`Layout`] for [`Function::exit`].
    pub exit_layout: Layout,
}

/// Where a target is. The kernel's addresses are those that it runs at.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// A function, from entry to exit.
    Call(Call),
    /// One instruction: a line, an offset or the start of an inlined call.
    Point {
        /// The instruction.
        address: FileAddress,
        /// Its source file.
        file: Option<Arc<str>>,
        /// Its line.
        line: Option<u32>,
        /// It is where an inlined call starts.
        inlined: bool,
    },
    /// One site of a USDT marker.
    Marker {
        /// The instruction.
        address: FileAddress,
        /// A 16-bit counter that must be raised for the program to reach it.
        semaphore: Option<FileAddress>,
        /// Its source file.
        file: Option<Arc<str>>,
        /// Its line.
        line: Option<u32>,
    },
    /// An instruction of an interpreter, which has this role for whatever function it is running.
    Handler {
        /// The instruction.
        address: FileAddress,
        /// What it means when that is reached.
        role: Role,
    },
    /// Where a panic is recovered: [`crate::RuntimeFrame::key`] gives the frame that goes on.
    Landing {
        /// The instruction.
        address: FileAddress,
    },
    /// The calls that this object makes to an imported symbol.
    Import {
        /// Its name in the symbol table.
        symbol: Box<str>,
    },
    /// Its plans use [`crate::Expr::Argument`], at the return as well, and [`crate::Expr::Result`].
    Syscall {
        /// The kernel's number for it.
        number: u32,
    },
    /// In its plan [`crate::Expr::Context`] points to the event's fields, as tracefs lays them out.
    Tracepoint {
        /// Its folder in tracefs.
        category: Box<str>,
        /// Its name in that folder.
        name: Box<str>,
        /// The kernel's number for it.
        id: u32,
    },
}

/// One resolved probe. Several may share a place only if their conditions exclude each other, or
/// if the place is a point.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// What its events are shown as.
    pub function: Function,
    /// Where it is.
    pub place: Place,
    /// While a call of it is open, its thread is recorded.
    pub trigger: bool,
    /// What is read at the entry or at the point.
    pub capture: Capture,
    /// Which reads of `capture` say what frame a record belongs to.
    pub layout: Layout,
}

impl Target {
    /// Whether any of its values is shown as the name of a function.
    pub fn names_code(&self) -> bool {
        self.capture.names_code() || self.function.exit.names_code()
    }
}
