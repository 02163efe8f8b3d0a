//! Parses probes and resolves them against user programs.
//!
//! Internal to callscope: no stable API.
