//! The patch engine: generated stubs and per-thread rings.
//!
//! Internal to callscope: no stable API.
