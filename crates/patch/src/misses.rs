//! Words for the calls that a process may make unseen.

use callscope_keeper::protocol::Miss;
use callscope_model::{Address, Reason, Refusal};
use rustc_hash::FxHashSet;

use crate::space::{Placed, Space};

pub const UPROBE_REMEDY: &str = "use --engine uprobe, which needs root";
/// With more functions than this in one object, only the object is named.
const MOST_NAMED: usize = 50;

/// A refusal for each function whose patches do not catch its calls.
pub fn of_patches(placed: &[Placed], misses: &[(Address, Miss)]) -> Vec<Refusal> {
    let mut all = Vec::new();
    for Placed { object, .. } in placed {
        let range = object.range();
        let mut refusals = Vec::new();
        let mut seen = FxHashSet::default();
        let mut kinds = Vec::new();
        for (address, miss) in misses.iter().filter(|(address, _)| range.contains(&address.0)) {
            if !kinds.contains(miss) {
                kinds.push(*miss);
            }
            if refusals.len() <= MOST_NAMED {
                let (reason, why, remedy) = explain(*miss);
                let refusal = object.refusal(Some(address.0), reason, why, remedy);
                if seen.insert(refusal.clone()) {
                    refusals.push(refusal);
                }
            }
        }
        if refusals.len() <= MOST_NAMED {
            all.extend(refusals);
            continue;
        }
        for (reason, why, remedy) in kinds.into_iter().map(explain) {
            all.push(object.refusal(None, reason, &format!("in many functions, {why}"), remedy));
        }
    }
    all
}

fn explain(miss: Miss) -> (Reason, &'static str, &'static str) {
    match miss {
        Miss::Changed => {
            (Reason::CodeModified, "its code in memory is not its file's", UPROBE_REMEDY)
        }
        Miss::Busy => {
            (Reason::UnsafeToProbe, "a signal handler was to return into it", UPROBE_REMEDY)
        }
        Miss::Vanished => (
            Reason::CallsMayBeMissed,
            "the program dropped or mapped again its code, and the probes went with that",
            UPROBE_REMEDY,
        ),
        Miss::Overwritten => {
            (Reason::CallsMayBeMissed, "the program wrote over its code, and over a probe", "")
        }
        Miss::Duplicated => (
            Reason::CallsMayBeMissed,
            "the program mapped its code a second time, and that copy has no probes",
            UPROBE_REMEDY,
        ),
    }
}

/// For a process whose list of mappings can no longer be read.
pub fn unreadable(space: &Space) -> Refusal {
    let program = space.program_name();
    Refusal {
        function: "*".to_owned(),
        message: format!(
            "{program} has made itself unreadable, so libraries that it loads are not traced"
        ),
        object: program,
        reason: Reason::Permission,
        remedy: "run callscope as root".to_owned(),
    }
}

/// For a process that is left so that it can use ptrace, with all the others if `from_all`.
pub fn stepped_aside(space: &Space, from_all: bool) -> Refusal {
    let program = space.program_name();
    let message = if from_all {
        format!("{program} began to trace a process, so callscope left them all")
    } else {
        format!("{program} needed ptrace for itself, so callscope left it from then on")
    };
    Refusal {
        function: "*".to_owned(),
        object: program,
        reason: Reason::CallsMayBeMissed,
        message,
        remedy: UPROBE_REMEDY.to_owned(),
    }
}
