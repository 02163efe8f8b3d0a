//! Turns raw records into a call tree with decoded values.
//!
//! A [`Builder`] passes each record through three stages:
//!
//! 1. `nesting` works out from stack pointers which calls begin and end, and on which stack.
//! 2. `selection` decides which calls are shown, and at what depth.
//! 3. `emitter` decodes the values of those calls and hands events to the sink.
//!
//! Every call that is shown gets exactly one return or unwind, except across a damaged part of a
//! recording. Memory grows with the calls that are open, never with the length of the trace.
//!
//! Internal to callscope: no stable API.

mod builder;
mod definitions;
mod emitter;
mod event;
mod filter;
mod nesting;
mod selection;
mod symbols;

pub use builder::Builder;
pub use event::{Event, EventKind, Sink};
pub use filter::{Condition, Filter, Rule, ThreadRule, Values, is_error};
