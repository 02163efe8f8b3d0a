//! Writes and reads recording files.
//!
//! Internal to callscope: no stable API.
