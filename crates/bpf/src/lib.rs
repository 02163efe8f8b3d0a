//! The BPF engine: kernel probes, syscalls, tracepoints and uprobes.
//!
//! Internal to callscope: no stable API.
