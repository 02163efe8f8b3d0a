//! The keeper: the process that holds the target under ptrace.
//!
//! It owns the undo log and sees every signal, thread, fork and exec. It has one thread, reads no
//! debug info and never touches a terminal, so nothing that befalls the front end can freeze or
//! strand the target. When its socket closes, it restores the target's code and leaves.
//!
//! It may itself be killed at any moment. So it sets no traps, never single-steps, and orders its
//! changes so that the target can run on from each of them.
//!
//! A *task* is a thread of any process, and a *space* is an address space with the tasks that run
//! in it. The modules are in layers, and each uses only those before it.
//!
//! | Layer | Modules |
//! |---|---|
//! | Plumbing | `error`, `protocol`, `link`, `stops`, `changes`, `pages`, `arch` |
//! | What is known | `arena`, `templates`, `pool`, `pools`, `task`, `job`, `space`, `tools`, `spaces` |
//! | Acting on one task | `inject`, `blocks`, `step`, `markers`, `crash`, `deliver` |
//! | Acting on one space | `patching`, `audit`, `attach`, `stopping`, `freeze` |
//! | Acting on them all | `jobs`, `births`, `exec`, `serve` |
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod arch;
mod arena;
mod attach;
mod audit;
mod births;
mod blocks;
mod changes;
mod client;
mod crash;
mod deliver;
mod error;
mod exec;
mod freeze;
mod inject;
mod job;
mod jobs;
mod link;
mod markers;
mod pages;
mod patching;
mod pool;
mod pools;
pub mod protocol;
mod semaphores;
mod serve;
mod space;
mod spaces;
mod step;
mod stopping;
mod stops;
mod task;
mod templates;
mod tools;

pub use arch::{BLOCK_POINTER, prepare};
pub use client::{Client, KEEPER_ARGUMENT};
pub use freeze::{Frozen, while_frozen};
pub use pool::Pool;
pub use serve::serve;
