//! Why debug info cannot be used.

use std::path::PathBuf;

/// Why debug info cannot be used, in whole or in part.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file that holds it cannot be read.
    #[error(transparent)]
    Elf(#[from] callscope_elf::Error),
    /// It does not follow the standard.
    #[error("{}: damaged debug info: {cause}", path.display())]
    Damaged {
        /// The file that holds it.
        path: PathBuf,
        /// What is wrong.
        cause: gimli::Error,
    },
    /// It refers to another file, which was not found.
    #[error(
        "{}: part of its debug info is in {part}, which is missing or of another build; \
         name its folder with --debug-dir",
        path.display()
    )]
    MissingPart {
        /// The file that holds the rest.
        path: PathBuf,
        /// The name of the other file.
        part: String,
    },
}
