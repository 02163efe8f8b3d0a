//! Why debug info cannot be used.

use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Elf(#[from] callscope_elf::Error),
    #[error("{}: damaged debug info: {cause}", path.display())]
    Damaged { path: PathBuf, cause: gimli::Error },
    #[error(
        "{}: part of its debug info is in {part}, which is missing or of another build; \
         name its folder with --debug-dir",
        path.display()
    )]
    MissingPart { path: PathBuf, part: String },
}
