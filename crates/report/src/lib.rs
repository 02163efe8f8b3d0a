//! Prints call trees and per-function statistics.
//!
//! Internal to callscope: no stable API.

mod escape;

pub use escape::escape;
