//! CPython, described as a runtime whose functions can be probed.
//!
//! A Python function has no machine code. So the [`Resolver`] puts its sites on the interpreter's
//! handlers for the bytecodes that begin and end a call. Each runs a [`callscope_model::Walk`],
//! which copies out the frame's values and, the first time that a thread meets a code object, its
//! names.
//!
//! Those *raw* records never reach a recording. The [`Translator`] defines a function and sites for
//! each code object that the probes select, and rewrites the records as theirs. From there on a
//! Python call is like any other, with a [`callscope_model::RuntimeFrame`] that says where it nests.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod dispatch;
mod interpreter;
mod jit;
mod plans;
mod raw;
mod release;
mod resolver;
mod sum;
mod translate;
mod unwinding;
mod wishes;

pub use resolver::{Resolver, row};
pub use translate::Translator;
