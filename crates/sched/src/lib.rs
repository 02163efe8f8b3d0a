//! Finds when traced threads are off the CPU, and puts those spans among their records.
//!
//! The kernel's context-switch records give the spans, and need no privilege. The `sched_waking`
//! tracepoint, which does, says what ended them.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod events;
mod merge;
mod waking;

pub use events::Events;
pub use merge::Spans;
pub use waking::Waking;
