//! Prints call trees and per-function statistics.
//!
//! Text from the traced program never reaches the output raw: see [`escape`].
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod errno;
mod escape;
mod json;
mod print;
#[allow(missing_docs)]
pub mod profile;
mod style;
mod summary;
mod text;
mod units;

pub use escape::escape;
pub use json::{json_object, json_string, json_value, whole_characters};
pub use print::{Format, printer};
pub use style::Style;
pub use summary::summary_text;
pub use text::text_value;
pub use units::{count_text, duration_text};
