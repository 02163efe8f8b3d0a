//! Parses probes and resolves them against user programs.
//!
//! A [`Spec`] is a parsed probe. A [`Resolver`] turns the specs of a [`Request`] into the targets
//! of one object at a time. The kernel's resolver shares the [`capture`] compiler and the rows that
//! `list`, `lines`, `vars` and `explain` print.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

pub mod capture;
mod libraries;
mod name;
mod nearest;
mod pattern;
mod recorded;
mod request;
mod resolve;
mod rows;
pub mod sets;
pub mod source;
mod spec;

pub use libraries::objects_of;
pub use nearest::{did_you_mean, nearest_names};
pub use pattern::Pattern;
pub use recorded::{RecordedCall, RecordedCondition, RecordedPlace, Split};
pub use request::{Request, Resolution};
pub use resolve::{Inspected, Inspection, Resolver};
pub use rows::{LineRow, Row, VarKind, VarRow};
pub use spec::{Position, Provider, Spec, SpecError};
