//! Decides how typed values are captured.
//!
//! Internal to callscope: no stable API.
