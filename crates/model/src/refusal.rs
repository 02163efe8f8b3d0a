//! Why something cannot be probed.

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $word:literal,)*) => {
        /// A reason's word is part of the output, and never changes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Reason { $($(#[$doc])* $variant,)* }

        impl Reason {
            /// Its name in the output and in recordings.
            pub fn word(self) -> &'static str {
                match self { $(Reason::$variant => $word,)* }
            }

            /// The reason that has this [`word`](Reason::word).
            pub fn from_word(word: &str) -> Option<Reason> {
                match word { $($word => Some(Reason::$variant),)* _ => None }
            }
        }
    };
}

reasons! {
    /// Nothing has that name.
    NotFound = "not-found",
    /// It is in a module that is not loaded.
    ModuleNotLoaded = "module-not-loaded",
    /// The probe needs debug info, and there is none.
    NoDebugInfo = "no-debug-info",
    /// The line has no instructions.
    NoCodeAtLine = "no-code-at-line",
    /// The offset is inside an instruction.
    NotInstructionBoundary = "not-instruction-boundary",
    /// The kernel forbids probes there.
    Blacklisted = "blacklisted",
    /// The kernel's function was built so that it cannot be traced.
    Notrace = "notrace",
    /// A probe could change what the program does.
    UnsafeToProbe = "unsafe-to-probe",
    /// There is no room for a jump.
    NoRoom = "no-room",
    /// The user lacks a privilege.
    Permission = "permission",
    /// The calls are traced, but one way out of the function is not seen.
    ExitNotObserved = "exit-not-observed",
    /// The function is traced, but some ways into it are not seen.
    CallsMayBeMissed = "calls-may-be-missed",
    /// The code in memory is not the code in the file.
    CodeModified = "code-modified",
    /// A capture or a condition makes no sense at this place.
    BadCapture = "bad-capture",
    /// This kernel or engine lacks what the probe needs.
    Unsupported = "unsupported",
    /// The probe needs real calls, and the function has only inlined ones.
    Inlined = "inlined",
    /// The function is traced, but shares its code with another, whose calls are shown as its own.
    Merged = "merged",
    /// Some calls or hits are not shown, because they ran in an interrupt.
    InInterrupt = "in-interrupt",
    /// Some calls are missing, because the kernel follows only so many nested ones.
    TooDeep = "too-deep",
    /// Its probes cost too much, and have been taken out. Its open calls end here.
    OverBudget = "over-budget",
}

use serde::{Deserialize, Serialize};

/// Something that was asked for and is not probed, or not in full.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Refusal {
    /// The function's name, or the probe's text.
    pub function: String,
    /// The object that it is in, if that is known.
    pub object: String,
    /// The kind of obstacle.
    pub reason: Reason,
    /// What is wrong.
    pub message: String,
    /// What the user can do about it.
    pub remedy: String,
}
