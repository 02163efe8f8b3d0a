//! Browses a recording in the terminal.
//!
//! Internal to callscope: no stable API.
