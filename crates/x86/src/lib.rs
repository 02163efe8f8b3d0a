//! Analyses x86-64 code and plans where jumps can be patched in.
//!
//! Internal to callscope: no stable API.
