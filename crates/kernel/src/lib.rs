//! Resolves probes against the kernel, its modules, syscalls and tracepoints.
//!
//! Internal to callscope: no stable API.
