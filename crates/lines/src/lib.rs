//! Finds where source lines are in machine code, and what is known of their variables there.
//!
//! A line table alone says neither. Its rows are joined here with the function's control-flow graph,
//! so that a probe fires once each time its line runs, and so that the locations which compilers are
//! known to get wrong in loops are withheld.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod counters;
mod joins;
mod layout;
mod lines;
mod merged;
mod once_per_run;
mod owners;
mod point;
mod quirks;
mod rows;
mod slots;
mod unrolled;

pub use lines::{Lines, NoCode};
pub use point::{Early, MergedIterations, Point};
