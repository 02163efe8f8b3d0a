//! Why a file cannot be read.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct Error {
    pub path: PathBuf,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("no such file")]
    Missing,
    #[error("no permission to read it")]
    Permission,
    #[error("cannot be read: {0}")]
    Io(io::Error),
    #[error("not a regular file")]
    NotAFile,
    #[error("not an ELF file")]
    NotElf,
    #[error("a 32-bit ELF file; only 64-bit x86 is supported")]
    ThirtyTwoBit,
    #[error("an ELF file for another processor; only 64-bit x86 is supported")]
    OtherMachine,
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
