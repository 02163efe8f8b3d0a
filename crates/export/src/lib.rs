//! Writes call trees in the formats of other tools.
//!
//! Internal to callscope: no stable API.
