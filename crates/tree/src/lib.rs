//! Turns raw records into a call tree with decoded values.
//!
//! Internal to callscope: no stable API.
