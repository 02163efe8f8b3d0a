//! What a replay could not give.

use std::fmt;

/// What a replay could not give. It is displayed as a warning.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Damage {
    /// Events blocks that were damaged, or are known to be missing.
    pub blocks: u64,
    /// The records that they held. A call takes two.
    pub records: u64,
    /// Both copies of some definitions were damaged, so no later block could be read.
    pub definitions_lost: bool,
    /// The file stops before the recording's end.
    pub truncated: bool,
    /// Something that the file holds twice was damaged, at no cost.
    pub repaired: bool,
    /// Items that were left out, as they are of kinds that a later release added.
    pub unknown: u64,
}

impl Damage {
    /// Whether the replay gave everything.
    pub fn is_empty(&self) -> bool {
        *self == Damage::default()
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Damage { blocks, records, .. } = self;
        let mut parts = Vec::new();
        if *blocks > 0 {
            let noun = if *blocks == 1 { "block" } else { "blocks" };
            parts.push(format!("is damaged: {records} events in {blocks} {noun} are missing"));
        }
        if self.definitions_lost {
            parts.push("has lost the definitions without which the rest cannot be read".into());
        }
        if self.truncated {
            parts.push(
                "is truncated: everything after its last whole block is missing \
                 (the recorder was killed or is still running, or the disk was full)"
                    .into(),
            );
        }
        if self.unknown > 0 {
            parts.push(format!("has {} items that only a newer callscope can show", self.unknown));
        }
        if parts.is_empty() {
            let state =
                if self.repaired { "is damaged, but no event is missing" } else { "is whole" };
            parts.push(state.into());
        }
        write!(f, "the recording {}", parts.join("; it "))
    }
}
