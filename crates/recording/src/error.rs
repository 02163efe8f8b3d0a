//! Why a recording cannot be read.

use std::io;
use std::path::PathBuf;

use crate::wire::Version;

/// Why a recording cannot be read. What can be read around is [`crate::Damage`] instead.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file cannot be opened.
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The file is something else.
    #[error("{} is not a callscope recording", .0.display())]
    Foreign(PathBuf),
    /// The file has no bytes.
    #[error("{} is empty, not a callscope recording", .0.display())]
    Empty(PathBuf),
    /// The file is in a later version of the format.
    #[error(
        "{} is in recording format version {version}, and this callscope reads only up to version \
         {}: use a newer callscope",
        path.display(),
        Version::NEWEST as u32
    )]
    Newer {
        /// The file.
        path: PathBuf,
        /// Its version.
        version: u32,
    },
    /// The meaning of its records depends on something that a later release added.
    #[error("{} uses features that this callscope lacks: use a newer callscope", .0.display())]
    UnknownFeature(PathBuf),
    /// It expands to more than any real recording of its size does.
    #[error(
        "{} is forged: reading it would take far more memory than a recording of its size needs",
        .0.display()
    )]
    TooLarge(PathBuf),
    /// No copy of its first definitions is whole.
    #[error(
        "{} is truncated or damaged where its definitions should be, so nothing in it can be read",
        .0.display()
    )]
    NoDefinitions(PathBuf),
    /// The consumer of the stream failed.
    #[error("cannot write the output")]
    Consumer(#[from] io::Error),
}
