//! Reads functions, types, variables and lines from DWARF.
//!
//! Internal to callscope: no stable API.
