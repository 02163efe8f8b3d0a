//! Why something cannot be probed.

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $word:literal,)*) => {
        /// A reason's word is part of the output, and never changes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Reason { $($(#[$doc])* $variant,)* }

        impl Reason {
            pub fn word(self) -> &'static str {
                match self { $(Reason::$variant => $word,)* }
            }

            pub fn from_word(word: &str) -> Option<Reason> {
                match word { $($word => Some(Reason::$variant),)* _ => None }
            }
        }
    };
}

reasons! {
    NotFound = "not-found",
    ModuleNotLoaded = "module-not-loaded",
    NoDebugInfo = "no-debug-info",
    NoCodeAtLine = "no-code-at-line",
    NotInstructionBoundary = "not-instruction-boundary",
    Blacklisted = "blacklisted",
    Notrace = "notrace",
    UnsafeToProbe = "unsafe-to-probe",
    NoRoom = "no-room",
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
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Refusal {
    pub function: String,
    pub object: String,
    pub reason: Reason,
    /// What is wrong.
    pub message: String,
    /// What the user can do about it.
    pub remedy: String,
}
