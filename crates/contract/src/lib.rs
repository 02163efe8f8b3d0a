//! What stubs, the keeper and the readers agree on, on every processor.
//!
//! The target shares *pools* of memory with callscope. A pool is a [`Header`] and then *slots*, and
//! a slot is one thread's [`Block`] followed by its [`Ring`]. The target can write to all of it, so
//! nothing that is read from a pool is trusted.
//!
//! A stub is generated from a [`Recipe`], and is reached through [`Patch`]es. It keeps these rules.
//!
//! - It changes no register, and no flag unless its recipe says that the flags are dead.
//! - It uses at most [`STACK_BYTES`] of the program's stack, below any part that may be live. All
//!   else that it saves goes in the block. If even those bytes are not there, the keeper runs the
//!   stub on a stack of its own.
//! - It writes to a block only after it has seen [`Block::MAGIC`] there.
//! - It saves registers in a block only while it holds [`Block::claimed`]. So the program is
//!   unharmed if two threads come to share a block, or if a signal handler runs inside a stub. Both
//!   can happen once the keeper is dead.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod block;
pub mod chunks;
mod inbox;
mod patch;
mod pool;
mod recipe;
pub mod ring;
mod stepping;

pub use block::{Block, Demand, KeptArguments, ReadablePages};
pub use inbox::Inbox;
pub use patch::{Absolutes, Displaced, Emitted, Patch, PatchBytes, ProbeSlot};
pub use pool::{Geometry, Header};
pub use recipe::{Awaiting, Case, Gate, Hook, Recipe, Setting, TooDeep};
pub use ring::Ring;
pub use stepping::{Owner, Step};

/// The most bytes of the program's stack that a stub uses.
pub const STACK_BYTES: u64 = 144;
