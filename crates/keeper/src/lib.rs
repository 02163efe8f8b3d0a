//! The keeper: the process that holds the target under ptrace.
//!
//! It owns the undo log and sees every signal, thread, fork and exec. It has one thread, reads no
//! debug info and never touches a terminal, so nothing that befalls the front end can freeze or
//! strand the target. When its socket closes, it restores the target's code and leaves.
//!
//! It may itself be killed at any moment. So it sets no traps, never single-steps, and orders its
//! changes so that the target can run on from each of them.
//!
//! Internal to callscope: no stable API.

mod arena;
mod attach;
mod client;
mod deliver;
mod inject;
mod jobs;
pub mod layout;
mod lifecycle;
mod padding;
mod pages;
mod parents;
mod patching;
mod pool;
pub mod protocol;
mod retry;
mod serve;
mod sleepers;
mod slots;
mod state;
mod step;

pub use client::{Client, KEEPER_ARGUMENT};
pub use pool::{Block, Pool};
pub use serve::serve;

/// The bytes below the stack pointer that a function may use.
const RED_ZONE: u64 = 128;
