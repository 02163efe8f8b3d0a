//! Reads ELF files and finds their debug info.
//!
//! Internal to callscope: no stable API.
