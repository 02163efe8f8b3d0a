//! Typed wrappers over the Linux calls that a tracer needs.
//!
//! Internal to callscope: no stable API.
