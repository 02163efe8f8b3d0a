//! What a session decides and says about Python.

use std::os::unix::ffi::OsStringExt;

use callscope_elf::Elf;
use callscope_report::escape;

use crate::say;

const JIT_VARIABLE: &str = "PYTHON_JIT";

/// Whether the environment of one of these processes, or else the one that a command will get,
/// turns CPython's JIT on.
pub fn is_jit_asked_for(pids: &[u32]) -> bool {
    let turns_on = |value: &[u8]| value.first().is_some_and(|first| *first != b'0');
    if pids.is_empty() {
        return std::env::var_os(JIT_VARIABLE).is_some_and(|value| turns_on(&value.into_vec()));
    }
    let prefix = format!("{JIT_VARIABLE}=");
    pids.iter().any(|pid| {
        // A process that cannot be looked into cannot be attached to either.
        let environment = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        let variables = environment.split(|byte| *byte == 0);
        variables.filter_map(|variable| variable.strip_prefix(prefix.as_bytes())).any(turns_on)
    })
}

/// For a trace of an interpreter that has no `python:` probe.
pub fn mention(interpreter: &Elf) {
    let name = escape(interpreter.name());
    say(format_args!(
        "{name} is a Python interpreter; the probe 'python:*' shows Python functions"
    ));
}
