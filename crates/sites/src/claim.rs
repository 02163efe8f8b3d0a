//! The points that one target asks for, before it is known which of them can be had.

use std::sync::Arc;

use callscope_code::module::{Obstacle, Want};
use callscope_contract::Case;
use callscope_model::record::{self, MAX_WORDS};
use callscope_model::{Capture, Expr, FileAddress, Function, Layout, Plan, Read, Role, Target};

/// A point that has no id yet.
#[derive(Clone, Debug)]
pub(crate) struct Draft {
    pub want: Want,
    pub role: Role,
    pub trigger: bool,
    pub capture: Arc<Capture>,
    pub layout: Layout,
    pub at_boundary: bool,
    pub as_callee: bool,
    pub semaphore: Option<FileAddress>,
    /// Set for the points of a system call instruction.
    pub side: Option<Side>,
    pub case: Option<Case>,
}

/// Where a point is, from a system call instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Before,
    After,
}

impl Draft {
    pub fn new(address: FileAddress, role: Role, plan: Plan) -> Draft {
        Draft {
            want: Want { address, loops: Vec::new() },
            role,
            trigger: false,
            capture: Arc::new(Capture { plan, ..Capture::default() }),
            layout: Layout::default(),
            at_boundary: false,
            as_callee: false,
            side: None,
            case: None,
            semaphore: None,
        }
    }

    /// Captures what the target asks for.
    pub fn of(target: &Target, address: FileAddress, role: Role) -> Draft {
        let trigger = target.trigger;
        let capture = Arc::new(target.capture.clone());
        Draft {
            trigger,
            capture,
            layout: target.layout,
            ..Draft::new(address, role, Plan::default())
        }
    }

    /// Records `address` too, as the call's return address.
    pub fn with_return_address(mut self, address: Expr) -> Draft {
        let plan = &mut Arc::make_mut(&mut self.capture).plan;
        self.layout.return_address = add_if_it_fits(plan, &Read::Word(address));
        self
    }

    /// Whether the two would write the same records, given the same function.
    pub fn has_site_of(&self, other: &Draft) -> bool {
        (self.case, &self.role, self.trigger, &self.capture, self.layout)
            == (other.case, &other.role, other.trigger, &other.capture, other.layout)
    }

    /// Jumps back to the function's entry do not pass it.
    pub fn is_entry(&self) -> bool {
        matches!(self.role, Role::Entry | Role::LibraryEntry) && self.side.is_none()
    }

    /// The order in which points at one address fire.
    pub fn rank(&self) -> u8 {
        match self.role {
            Role::Entry if self.side.is_some() => 8,
            Role::Return if self.side.is_some() => 2,
            Role::Entry => 0,
            Role::LibraryEntry => 1,
            Role::Hit { .. } => 3,
            Role::Loader | Role::Guard(_) | Role::Landing | Role::OffCpu => 4,
            Role::Loop | Role::Tail => 5,
            // It is what the tail call calls.
            Role::LibraryCall => 6,
            Role::Return => 7,
        }
    }
}

/// Adds a read unless the record would grow too long, and returns its index.
pub(crate) fn add_if_it_fits(plan: &mut Plan, read: &Read) -> Option<usize> {
    let (fixed, more) = record::words_of(read);
    let fits = plan.reads.contains(read) || record::max_words(plan) + fixed + more <= MAX_WORDS;
    fits.then(|| plan.add(read.clone()))
}

/// Why a claim can have no points at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Denial {
    Obstacle(Obstacle, FileAddress),
    /// The code is entered in some other way than by a call.
    NotCalled,
}

/// The points of one target. Points that no target asked for make a claim with no function.
pub(crate) struct Claim<'a> {
    pub function: Option<&'a Function>,
    pub drafts: Result<Vec<Draft>, Denial>,
}

impl Claim<'_> {
    pub fn hidden(drafts: Vec<Draft>) -> Claim<'static> {
        Claim { function: None, drafts: Ok(drafts) }
    }
}
