//! The process that holds the target under ptrace.
//!
//! Internal to callscope: no stable API.
