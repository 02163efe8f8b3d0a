//! The questions that placing probes asks about the code of one file.
//!
//! Each architecture's crate answers them with a type of its own, which does no I/O.

mod description;
mod index;
mod outline;
mod parts;
mod planning;

use callscope_model::FileAddress;

pub use description::{Bounds, Description, Memory, within};
pub use outline::{Destination, Exit, Loop, Outline};
pub use parts::{Part, Parts};
pub use planning::{Obstacle, Probe, Tactic, Want};

/// The code of one executable or library.
pub trait Module: Send + Sync {
    /// Does now the pass over all the code that the first question about any of it would need.
    fn prepare(&self);

    /// Decodes the function at this address now, and not when it is first asked about.
    fn prepare_function(&self, address: FileAddress);

    /// `address`, or the next instruction if a landing pad for indirect branches is there. Those
    /// stay in place.
    fn past_landing_pad(&self, address: FileAddress) -> FileAddress;

    /// Outlines the code that is entered at `entry`. `others` are addresses in further parts of it.
    fn outline(&self, entry: FileAddress, others: &[FileAddress]) -> Result<Outline, Obstacle>;

    /// Whether the code here only stands in for an indirect jump or a return, as a retpoline does.
    fn replaces_a_branch(&self, entry: FileAddress) -> bool;

    /// Whether a probe at a function's entry or exit would have to save the flags, and otherwise
    /// would not.
    fn passes_flags(&self, entry: FileAddress) -> bool;

    /// The functions and PLT stubs whose address the module's code or data holds.
    fn address_taken_functions(&self) -> Vec<FileAddress>;

    /// What may name one of `slots`, which is sorted. Sorted by slot.
    fn mentions_of(&self, slots: &[FileAddress]) -> Vec<Mention>;

    /// What is done with a slot, if the mention is a real one.
    fn confirm(&self, mention: &Mention) -> Option<Use>;

    /// In order. A doubtful one is left out unless it has a number.
    fn system_calls(&self) -> Vec<SystemCall>;

    /// The instructions from which control is known to come to the system call at `address`. Empty
    /// if one of them could not lead to a thunk instead.
    fn ways_to_system_call(&self, address: FileAddress) -> Vec<FileAddress>;

    /// Where a uprobe sees what one at `address` would.
    fn uprobe_address(&self, address: FileAddress) -> Result<FileAddress, Obstacle>;
}

/// Bytes that refer to an address, if they are what they seem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mention {
    /// What is referred to.
    pub to: FileAddress,
    /// One of the bytes.
    pub from: FileAddress,
}

/// What an instruction does with an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It calls the address, or what is stored there.
    Call {
        /// The return address.
        next: FileAddress,
    },
    /// It jumps to the address, or to what is stored there.
    Jump,
    /// It takes the address, or loads or stores there.
    Other,
    /// It holds a number, which in position-dependent code may be an address.
    Constant,
}

impl Access {
    /// Whether control goes there.
    pub fn is_transfer(self) -> bool {
        matches!(self, Access::Call { .. } | Access::Jump)
    }
}

/// An instruction that names an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Use {
    /// The instruction.
    pub address: FileAddress,
    /// The address that it names.
    pub target: FileAddress,
    /// What it does with that.
    pub access: Access,
}

/// One instruction that makes a system call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SystemCall {
    /// Where it is.
    pub address: FileAddress,
    /// The instruction after it.
    pub next: FileAddress,
    /// The call that it makes, if that is always the same.
    pub number: Option<u32>,
    /// Control can arrive at `next` in other ways too.
    pub shares_next: bool,
    /// The bytes around it are not all instructions, so it must not be probed.
    pub is_doubtful: bool,
}
