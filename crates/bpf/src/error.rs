//! Why the engine as a whole cannot go on. A single probe that fails is a refusal instead.

use std::io;

use crate::{Missing, ProbeKind};

/// Why the engine cannot start, or cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The kernel or the user lacks something.
    #[error(transparent)]
    Missing(#[from] Missing),
    /// The verifier or libbpf would not take the programs.
    #[error(
        "the kernel rejected callscope's BPF programs, which need Linux 6.1 or later ({0}); \
         set CALLSCOPE_BPF_LOG=1 to see its reasons"
    )]
    Rejected(libbpf_rs::Error),
    /// A kind of probe gave a wrong answer when it was tried.
    #[error(
        "{kind} cannot be trusted on this kernel: tried on a known call, {fault}; \
         `callscope doctor` shows which kinds of probe work"
    )]
    FailedTrial {
        /// What was tried.
        kind: ProbeKind,
        /// What was wrong.
        fault: String,
    },
    /// A system call failed.
    #[error("cannot {action}: {cause}")]
    System {
        /// What it was for.
        action: &'static str,
        /// Its error.
        cause: io::Error,
    },
    /// One of the programs' tables is full.
    #[error("a trace can hold {limit} {what}, and these probes need more: narrow them")]
    TooMany {
        /// What the table holds.
        what: &'static str,
        /// How many it can hold.
        limit: usize,
    },
    /// The consumer of the records failed.
    #[error("cannot write the trace")]
    Output(#[from] io::Error),
}

impl Error {
    /// For `map_err`: a failure to do `action`.
    pub(crate) fn system<E: Into<Box<dyn std::error::Error + Send + Sync>>>(
        action: &'static str,
    ) -> impl FnOnce(E) -> Error {
        move |cause| Error::System { action, cause: io::Error::other(cause) }
    }
}
