//! Why a file cannot be read.

use std::io;
use std::path::PathBuf;

/// A file that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct Error {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it.
    pub problem: Problem,
}

/// What can be wrong with a file.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    /// It does not exist.
    #[error("no such file")]
    Missing,
    /// It may not be read.
    #[error("no permission to read it")]
    Permission,
    /// Reading it failed in another way.
    #[error("cannot be read: {0}")]
    Io(io::Error),
    /// It is a folder, a device or a pipe.
    #[error("not a regular file")]
    NotAFile,
    /// It is of another format, such as a script.
    #[error("not an ELF file")]
    NotElf,
    /// Its addresses have 32 bits.
    #[error("a 32-bit ELF file; only x86-64 and arm64 are supported")]
    ThirtyTwoBit,
    /// Its code is for a processor that is not supported.
    #[error("an ELF file for another processor; only x86-64 and arm64 are supported")]
    OtherMachine,
    /// Its headers or a compressed section make no sense, in this way.
    #[error("truncated or damaged ELF file: {0}")]
    Damaged(String),
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Problem {
        match error.kind() {
            io::ErrorKind::NotFound => Problem::Missing,
            io::ErrorKind::PermissionDenied => Problem::Permission,
            _ => Problem::Io(error),
        }
    }
}

impl From<object::Error> for Problem {
    fn from(error: object::Error) -> Problem {
        Problem::Damaged(error.to_string())
    }
}
