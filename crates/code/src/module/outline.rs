//! The ways in which control leaves a function.

use std::ops::Range;

use callscope_model::{Expr, FileAddress};

/// Where an exit leads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    /// Back to the caller.
    Caller,
    /// A tail call, or running off the end into the next function.
    Code(FileAddress),
    /// A tail call through the word at this address.
    Slot(FileAddress),
    /// A jump that is a tail call if this address lies outside the function.
    Computed(Expr),
}

/// An instruction at which control may leave a function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exit {
    /// The instruction.
    pub address: FileAddress,
    /// Where it leads.
    pub destination: Destination,
    /// If set, control leaves this way only if it is not zero.
    pub condition: Option<Expr>,
    /// The instruction is a jump or a return that always leaves.
    pub is_certain: bool,
}

/// A jump from within a function back to its entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loop {
    /// The jump.
    pub address: FileAddress,
    /// If set, it is taken only if this is not zero.
    pub condition: Option<Expr>,
}

/// What matters about a function when following its calls.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outline {
    /// Its code. The first range holds the entry.
    pub ranges: Vec<Range<FileAddress>>,
    /// Every way out of it.
    pub exits: Vec<Exit>,
    /// The jumps back to its entry.
    pub loops: Vec<Loop>,
    /// Jumps that go on with another stack, as at the end of `longjmp`. They are not exits.
    pub resumes: Vec<FileAddress>,
    /// Whether a computed exit may go through a pointer, and not just add an offset to a label.
    pub jumps_through_pointer: bool,
}

impl Outline {
    /// Drops the exits that turn out to lead to another part of the function.
    pub fn drop_inner_exits(&mut self) {
        let ranges = &self.ranges;
        self.exits.retain(|exit| match exit.destination {
            Destination::Code(to) => !ranges.iter().any(|range| range.contains(&to)),
            _ => true,
        });
    }
}
