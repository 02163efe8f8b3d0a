//! Why user code cannot be traced with uprobes.

use std::io;
use std::path::PathBuf;

use callscope_model::Refusal;

/// What stops the whole of a request. A single function that cannot be probed is a refusal instead.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A probe matches nothing in the files that are known.
    #[error("{}", .0.message)]
    Unmatched(Refusal),
    /// A file of the target cannot be opened.
    #[error("cannot open {}", path.display())]
    Open {
        /// The file.
        path: PathBuf,
        /// Why not.
        source: io::Error,
    },
    /// A file of the target is not a program or a library that callscope can read.
    #[error(transparent)]
    Object(#[from] callscope_elf::Error),
    /// None of a running process's files can be read.
    #[error("cannot read the code of process {0}")]
    Unreadable(u32),
    /// The target is every process, and no probe says which file is meant.
    #[error(
        "with -a, a user probe must name a program or a library that exists, as in './prog!main'"
    )]
    NoFile,
    /// The kernel has no multi links for uprobes.
    #[error(
        "these probes need {count} uprobes, and this kernel, which attaches them one at a time, \
         can take {limit}: narrow the probes, add --no-libcalls, or use --engine patch or Linux \
         6.10 or later"
    )]
    TooMany {
        /// How many the request needs.
        count: usize,
        /// How many it may have.
        limit: usize,
    },
    /// The BPF engine failed.
    #[error(transparent)]
    Engine(#[from] callscope_bpf::Error),
    /// The consumer of the definitions failed.
    #[error("cannot write the trace")]
    Output(#[from] io::Error),
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
