//! Turns resolved targets into instruction-level sites.
//!
//! Internal to callscope: no stable API.
