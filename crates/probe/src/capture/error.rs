//! Why a capture or a condition cannot be compiled.

use callscope_model::{Reason, Refusal};

use crate::{did_you_mean, nearest_names};

/// More names than this would bury the message.
const MOST_LISTED: usize = 60;

/// Why a capture or a condition makes no sense at a place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CaptureError {
    /// The stable word for it.
    pub reason: Reason,
    /// What is wrong.
    pub message: String,
    /// What the user can do about it.
    pub remedy: String,
}

impl CaptureError {
    /// The same, as the refusal of a probe of this function.
    pub fn refusal(self, function: &str, object: &str) -> Refusal {
        let CaptureError { reason, message, remedy } = self;
        Refusal {
            function: function.to_owned(),
            object: object.to_owned(),
            reason,
            message,
            remedy,
        }
    }

    pub(super) fn new(message: impl Into<String>, remedy: impl Into<String>) -> CaptureError {
        CaptureError { reason: Reason::BadCapture, message: message.into(), remedy: remedy.into() }
    }

    pub(crate) fn too_many_probes() -> CaptureError {
        CaptureError::new(
            format!("more than {} probes read values at one place", super::MAX_PROBES_OF_A_PLACE),
            "join their conditions with ||, or test a range",
        )
    }

    pub(super) fn no_debug_info(consequence: &str) -> CaptureError {
        CaptureError {
            reason: Reason::NoDebugInfo,
            message: format!("there is no debug info for this code, so {consequence}"),
            remedy: "read a register such as %di or a symbol as @NAME".to_owned(),
        }
    }

    /// `wanted` is not among `names`, which are the `kind`s that there are.
    pub(super) fn missing(message: String, wanted: &str, kind: &str, names: &[Box<str>]) -> Self {
        let listed = match names.split_at_checked(MOST_LISTED) {
            _ if names.is_empty() => format!("there are no {kind}"),
            Some((first, rest @ [_, ..])) => {
                format!("the {kind} are {} and {} more", first.join(", "), rest.len())
            }
            _ => format!("the {kind} are {}", names.join(", ")),
        };
        let remedy = did_you_mean(&nearest_names(wanted, names));
        let remedy = remedy.unwrap_or_else(|| "correct the name, or leave it out".to_owned());
        CaptureError::new(format!("{message}: {listed}"), remedy)
    }
}
