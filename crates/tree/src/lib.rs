//! Turns raw records into a call tree with decoded values.
//!
//! A [`Builder`] passes each record through three stages:
//!
//! 1. `nesting` works out from stack pointers which calls begin and end, and on which stack.
//! 2. `selection` decides which calls are shown, at what depth and inside which call.
//! 3. `emitter` decodes the values of those calls and hands events to a [`Sink`].
//!
//! Memory grows with the calls that are open, never with the length of the trace.
//!
//! [`OpenFrames`] is the first stage alone. A recording's writer uses it to say which frames are
//! open where a block starts, so the writer and the reader cannot disagree about them.
//!
//! A [`Pruner`] takes calls that a builder would not show out of a stream, before it is stored.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod builder;
mod definitions;
mod emitter;
mod event;
mod failure;
mod filter;
mod nesting;
mod numbers;
mod open_frames;
mod per_call;
mod prune;
mod selection;
mod sink;
mod symbols;

pub use builder::Builder;
pub use callscope_model::Cause;
pub use event::{CallId, End, Event, EventKind, Outcome, RuntimeLane, Spent};
pub use filter::{Condition, Filter, Rule, ThreadRule, Values};
pub use open_frames::{OpenFrames, Run};
pub use per_call::PerCall;
pub use prune::Pruner;
pub use sink::{Happening, Loss, OffCpu, Sink};
