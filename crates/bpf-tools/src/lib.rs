//! What building the BPF engine needs. If any of it is missing, this crate's build says so.
//!
//! Internal to callscope: no stable API.

/// The command that compiles BPF programs.
pub const CLANG: &str = env!("CALLSCOPE_CLANG");
