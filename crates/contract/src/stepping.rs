//! How the keeper asks for one of a stopped thread's instructions to be run.

use callscope_model::Address;

/// Whose an instruction is, which decides how far it is trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// A stub's or a probe's. If it cannot be run, the thread goes on at `on_fault`.
    Stub {
        /// Given for a load that is expected to fault sometimes.
        on_fault: Option<Address>,
    },
    /// The program's.
    Program {
        /// The thread can be sent back to run it itself. It is then refused if it uses any memory
        /// but the stack, since others may share that, and copies are not atomic.
        is_optional: bool,
    },
}

/// What came of one instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It has been run.
    Done,
    /// It was a stub's wait, which was skipped as if it had been woken.
    Waited,
    /// It cannot be run here, or it faults. Nothing was changed.
    Refused,
}
