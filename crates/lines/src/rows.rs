//! What the rows of a line table stand for.

use std::sync::Arc;

use callscope_dwarf::{Compiler, Subprogram};

/// A line of one copy of a source function.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Line {
    pub number: u32,
    /// Which of the real function's bodies it is in: see `Dwarf::bodies`.
    pub body: usize,
    pub file: Arc<str>,
}

/// When it optimises, GCC writes a statement row just where each statement begins, and copies the
/// row with the statement. Other line tables only say which line each instruction is for. So does
/// GCC's at link time, which marks a statement again each time that the code comes back to its line.
pub(crate) fn marks_statements(function: &Subprogram) -> bool {
    function.compiler == Compiler::Gcc && function.optimised && !function.is_from_gcc_lto
}
