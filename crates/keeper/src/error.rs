//! The three ways in which the keeper's work goes wrong, which call for different answers.

use std::{fmt, io};

use callscope_sys::ptrace::Tracee;

pub type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Debug)]
pub enum Error {
    /// The task has been killed, and its exit is the next thing to be heard of it.
    Gone,
    /// The kernel or the target would not allow something. The user must be told.
    Failed(String),
    /// The keeper's own tables contradict each other.
    Bug(&'static str),
}

impl Error {
    pub fn failed(why: impl fmt::Display) -> Error {
        Error::Failed(why.to_string())
    }

    /// For an error met while a task was stopped. Anything can fail as a task is being killed, and
    /// only that takes it out of its stop.
    pub fn unless_killed(self, tid: u32) -> Error {
        match self {
            Error::Failed(_) if Tracee(tid).registers().is_err() => Error::Gone,
            other => other,
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Error {
        // ptrace says the first of a dead task, and /proc the second. Its memory has no bytes left.
        let is_missing = matches!(error.raw_os_error(), Some(libc::ESRCH | libc::ENOENT));
        let is_empty =
            matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::WriteZero);
        if is_missing || is_empty { Error::Gone } else { Error::failed(error) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Error::Gone => f.write_str("it has exited"),
            Error::Failed(why) => f.write_str(why),
            Error::Bug(what) => write!(f, "this is a bug in callscope: {what}"),
        }
    }
}

/// Passes on every error but a task's death, which is dealt with when it is reported.
pub fn unless_gone(result: Result) -> Result {
    match result {
        Err(Error::Gone) => Ok(()),
        other => other,
    }
}
