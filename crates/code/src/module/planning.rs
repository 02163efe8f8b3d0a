//! What a planner of patches is asked, and what it answers.

use std::fmt;

use callscope_model::FileAddress;

/// An instruction that is to run in a thunk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Want {
    /// The instruction.
    pub address: FileAddress,
    /// If it is a function's entry: the jumps back to it, which must not count as calls.
    pub loops: Vec<FileAddress>,
}

/// How an instruction is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Tactic {
    /// A jump replaces it.
    Jump,
    /// A jump replaces it and its neighbours.
    Window,
    /// A short jump leads to a jump nearby.
    Hop,
    /// A short jump shares a byte with the next instruction.
    Pun,
    /// It is a `push`, which runs in place and is undone by the next thunk.
    Rewind,
    /// It stays, and every branch to it is moved.
    Redirect,
    /// As `Redirect`, but there are other ways in, which are not seen.
    DirectCallsOnly,
}

impl fmt::Display for Tactic {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Tactic::Jump => "a jump replaces the instruction",
            Tactic::Window => "a jump replaces it and its neighbours",
            Tactic::Hop => "a short jump leads to a jump nearby",
            Tactic::Pun => "a short jump that shares a byte with the next instruction",
            Tactic::Rewind => "a jump replaces the next instruction, and this push is undone",
            Tactic::Redirect => "every branch to it is redirected",
            Tactic::DirectCallsOnly => "its direct callers are redirected",
        })
    }
}

/// Code that is to run just before an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    /// The instruction.
    pub address: FileAddress,
    /// Jumps back to the entry skip it. Such probes come first at their address.
    pub is_entry: bool,
}

/// Why an instruction cannot be probed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Obstacle {
    /// No instruction starts there.
    NotAnInstruction,
    /// Its function holds unknown instructions, or data that cannot be told from code.
    Undecodable,
    /// It works only where it is: a system call, say, or one that the loader rewrites.
    Immovable,
    /// It is in a restartable sequence, which the kernel knows by its addresses.
    Restartable,
    /// It is between an exclusive load and its store, which any other store would make fail.
    Exclusive,
    /// The program hashes or copies it, so its bytes must stay as they are.
    Sealed,
    /// No jump fits.
    NoRoom,
    /// The kernel refuses a uprobe there, or would run the instruction wrongly.
    NoUprobe,
}
