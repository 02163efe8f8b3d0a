//! What stands in the way of a probe, whichever function it is for.

use std::io;
use std::path::Path;

use callscope_model::{Reason, Refusal};

/// An obstacle that is not yet tied to a function, as a [`Refusal`] is.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}; {remedy}")]
pub struct Error {
    /// Its kind.
    pub reason: Reason,
    /// What is wrong.
    pub message: String,
    /// What the user can do about it.
    pub remedy: String,
}

impl Error {
    pub(crate) fn new(
        reason: Reason,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Error {
        Error { reason, message: message.into(), remedy: remedy.into() }
    }

    /// A file of the running kernel could not be read. `remedy` is for when it is not there.
    pub(crate) fn reading(path: &Path, error: &io::Error, remedy: &str) -> Error {
        let path = path.display();
        match error.kind() {
            io::ErrorKind::PermissionDenied => Error::new(
                Reason::Permission,
                format!("no permission to read {path}"),
                "run as root; `callscope doctor` shows what this machine allows",
            ),
            io::ErrorKind::NotFound => {
                Error::new(Reason::Unsupported, format!("{path} does not exist"), remedy)
            }
            kind => Error::new(Reason::Unsupported, format!("cannot read {path}: {kind}"), remedy),
        }
    }

    /// The refusal of one function for this cause.
    pub fn about(self, function: &str, object: &str) -> Refusal {
        let Error { reason, message, remedy } = self;
        Refusal {
            function: function.to_owned(),
            object: object.to_owned(),
            reason,
            message,
            remedy,
        }
    }
}
