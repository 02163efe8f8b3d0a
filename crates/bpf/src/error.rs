//! Why the engine as a whole cannot go on. A single probe that fails is a refusal instead.

use std::io;

use crate::Missing;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Missing(#[from] Missing),
    #[error(
        "the kernel rejected callscope's BPF programs, which need Linux 6.1 or later ({0}); \
         set CALLSCOPE_BPF_LOG=1 to see its reasons"
    )]
    Rejected(libbpf_rs::Error),
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
    #[error("a trace can hold {limit} {what}, and these probes need more: narrow them")]
    TooMany { what: &'static str, limit: usize },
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
