//! The life of a process: its forks, execs, signals and exit, and why calls end without returning.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The signals that have names of their own, from 1.
#[rustfmt::skip]
const SIGNAL_NAMES: [&str; 31] = [
    "SIGHUP", "SIGINT", "SIGQUIT", "SIGILL", "SIGTRAP", "SIGABRT", "SIGBUS", "SIGFPE", "SIGKILL",
    "SIGUSR1", "SIGSEGV", "SIGUSR2", "SIGPIPE", "SIGALRM", "SIGTERM", "SIGSTKFLT", "SIGCHLD",
    "SIGCONT", "SIGSTOP", "SIGTSTP", "SIGTTIN", "SIGTTOU", "SIGURG", "SIGXCPU", "SIGXFSZ",
    "SIGVTALRM", "SIGPROF", "SIGWINCH", "SIGIO", "SIGPWR", "SIGSYS",
];
/// The kernel's first real-time signal. The C library's `SIGRTMIN` is a little higher.
const FIRST_REAL_TIME: u8 = 32;

/// A signal's number. It is displayed as its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal(pub u8);

impl fmt::Display for Signal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            0 => out.write_str("0"),
            number @ FIRST_REAL_TIME.. => write!(out, "SIGRT_{}", number - FIRST_REAL_TIME),
            number => out.write_str(SIGNAL_NAMES[usize::from(number) - 1]),
        }
    }
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// It exited, with this status.
    Code(u8),
    /// A signal killed it.
    Killed(Signal),
}

/// Something that happens to a thread or its process, and is not a call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Milestone {
    /// The thread has started a process.
    Fork {
        /// The id of that process.
        child: u32,
    },
    /// It has started another thread of its own process.
    Spawn {
        /// The id of that thread.
        child: u32,
    },
    /// The process has started another program.
    Exec {
        /// That program's arguments, with its name first.
        argv: Vec<String>,
    },
    /// The thread is given a signal, which it may handle, ignore or die of.
    Signal(Signal),
    /// The process has ended.
    Exit {
        /// How.
        exit: Exit,
        /// It is the command that callscope launched.
        is_command: bool,
    },
}

/// Why a call ended without returning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Cause {
    /// An exception or a panic left it.
    Exception,
    /// `longjmp` or one of its like left it.
    Longjmp,
    /// Its thread went on outside it, by some means that left no record.
    Jump,
    /// Its thread or its process exited.
    Exit,
    /// Its process started another program.
    Exec,
    /// A signal killed its process.
    Signal,
    /// It was still running when its probes were taken out.
    Detach,
    /// It was still running when the flight recorder was written.
    Dump,
    /// Its thread ended, or the stream did, and nothing says why.
    #[default]
    Unknown,
}

impl Cause {
    /// Its name in the output. `None` if all that is known is that the call did not return.
    pub fn word(self) -> Option<&'static str> {
        match self {
            Cause::Exception => Some("exception"),
            Cause::Longjmp => Some("longjmp"),
            Cause::Exit => Some("exit"),
            Cause::Exec => Some("exec"),
            Cause::Signal => Some("signal"),
            Cause::Detach => Some("detach"),
            Cause::Dump => Some("dump"),
            Cause::Jump | Cause::Unknown => None,
        }
    }

    /// Whether the thread went on in an outer frame.
    pub fn is_jump(self) -> bool {
        matches!(self, Cause::Exception | Cause::Longjmp | Cause::Jump)
    }
}
