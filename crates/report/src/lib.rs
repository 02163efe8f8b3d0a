//! Prints call trees, statistics, the origins of failures and the differences between two runs.
//!
//! Text from the traced program never reaches the output raw: see [`escape`].
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod brief;
pub mod diff;
mod escape;
mod json;
mod life;
mod print;
pub mod profile;
mod scheduling;
pub mod stacks;
mod style;
mod summary;
mod text;
mod units;
mod why;

pub use escape::escape;
pub use json::{json_object, json_string, json_value, whole_characters};
pub use life::{milestone_text, unwound_text};
pub use print::{Format, json_place, printer};
pub use scheduling::span_text;
pub use style::Style;
pub use summary::summary_text;
pub use text::{text_result, text_value};
pub use units::{count_text, duration_text};
pub use why::{FunctionTest, Why};
