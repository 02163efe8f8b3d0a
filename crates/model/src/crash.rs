//! The death of a process by a signal that dumps core.

use std::sync::Arc;

use crate::Thread;

/// A thread took a signal that ends its process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Crash {
    /// The thread.
    pub thread: Thread,
    /// Its name.
    pub comm: String,
    /// The signal's name, such as `SIGSEGV`.
    pub signal: String,
    /// For a fault: the address that the processor could not use.
    pub address: Option<u64>,
    /// The instruction that it was at, and then each return address.
    pub stack: Vec<StackFrame>,
}

/// A place in the code, with what the program's files say of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StackFrame {
    /// Its address in the process.
    pub pc: u64,
    /// The name of the program or library.
    pub object: Option<Arc<str>>,
    /// The function, as in the source.
    pub function: Option<Arc<str>>,
    /// The source file.
    pub file: Option<Arc<str>>,
    /// The line in it.
    pub line: Option<u32>,
}
