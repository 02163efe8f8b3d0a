//! What a stub is to do, in terms that fit every processor.

use callscope_model::{Address, Bias, Expr, FileAddress, Plan, Reg};
use serde::{Deserialize, Serialize};

use crate::{Block, Demand};

/// What all the stubs of one object in one process depend on.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// The object's.
    pub bias: Bias,
    /// Where the process has the [`crate::Header`] of its first pool.
    pub header: Address,
    /// The size of each thread's ring.
    pub ring_bytes: u64,
    /// Each record is noted as [`crate::chunks`] says.
    pub notes_chunks: bool,
}

/// All that one stub's code depends on. Sites that have the same recipe share a stub.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Recipe<'a> {
    /// When to act, and what to record.
    pub plan: &'a Plan,
    /// What is done in place of writing a record.
    pub hook: Option<Hook>,
    /// What it does about triggers.
    pub gate: Gate,
    /// What it does about hidden exits.
    pub awaiting: Awaiting,
    /// The flags, and all of the stack below the stack pointer, are known to be dead.
    pub at_boundary: bool,
    /// The record and the plan see the stack pointer one word lower, as after a call that pushes
    /// its return address.
    pub as_callee: bool,
    /// It is a landing, whose stack pointer must be seen above those of the calls that it ends.
    pub lands: bool,
    /// Where the site is, if the plan reads the stack and so needs that.
    pub address: Option<FileAddress>,
    /// Set at a system call instruction that can make more than one call.
    pub case: Option<Case>,
}

impl<'a> Recipe<'a> {
    /// A stub that always records, and that assumes nothing about its site.
    pub fn recording(plan: &'a Plan) -> Recipe<'a> {
        Recipe {
            plan,
            hook: None,
            gate: Gate::Ignores,
            awaiting: Awaiting::No,
            at_boundary: false,
            as_callee: false,
            lands: false,
            address: None,
            case: None,
        }
    }

    /// Whether one switch serves the two, which follow one another. A second site for one number
    /// needs a second switch.
    pub fn shares_switch_with(&self, earlier: &Recipe<'_>) -> bool {
        self.case.zip(earlier.case).is_some_and(|(own, earlier)| {
            (own.instruction, own.is_return) == (earlier.instruction, earlier.is_return)
                && own.number > earlier.number
        })
    }

    /// Fails if an expression needs more temporaries than a block has.
    pub fn check_depth(&self) -> Result<(), TooDeep> {
        let fits = self.plan.expressions().all(|it| temporaries_for(it) < Block::TEMPORARIES);
        if fits { Ok(()) } else { Err(TooDeep) }
    }

    /// Whether it does nothing outside a trigger.
    pub fn needs_open_gate(&self) -> bool {
        !matches!(self.gate, Gate::Ignores | Gate::Opens)
    }
}

/// How many values wait at once for a right operand.
fn temporaries_for(expr: &Expr) -> usize {
    match expr {
        Expr::Binary(_, left, right) => temporaries_for(left).max(1 + temporaries_for(right)),
        _ => expr.operands().map(temporaries_for).max().unwrap_or(0),
    }
}

/// An expression needs more than [`Block::TEMPORARIES`].
#[derive(Debug, thiserror::Error)]
#[error("an expression is nested more than {} deep", Block::TEMPORARIES)]
pub struct TooDeep;

/// Says that a site acts for only one of the calls that a system call instruction makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Case {
    /// The instruction.
    pub instruction: FileAddress,
    /// The number of the call.
    pub number: u32,
    /// The site is after the instruction, where the number has to be remembered.
    pub is_return: bool,
}

/// What a site does to its thread's open triggers. The *gate* is open while there are any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gate {
    /// It runs whether or not a trigger is open.
    Ignores,
    /// It runs only inside a trigger.
    Obeys,
    /// It is a trigger's entry.
    Opens,
    /// It is a trigger's exit.
    Closes,
    /// It is another exit, which ends the innermost trigger if that tail-called its function.
    ClosesInnermost,
    /// An exception or a `longjmp` lands here, and ends the triggers that it has left.
    Lands,
}

/// What a site does about hidden exits, which record only for a call that is awaited.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Awaiting {
    /// Nothing.
    No,
    /// From here on, a return is awaited at this stack pointer.
    Begins,
    /// It runs only if a return is awaited at this stack pointer.
    Needed,
    /// It is a return that always records, so no other is awaited at this stack pointer after it.
    /// A stub may ignore this, at the price of hidden exits that record when nothing awaits them.
    Ends,
}

/// What a site does in place of writing a record. All but the first are for sites in the loader or
/// the C library, and keep the trace sound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Hook {
    /// Adds one to the thread's counter that has the site's id as its index. If there is no such
    /// counter, it counts a loss.
    Count,
    /// Makes the demand, and waits until it has been met.
    Ask(Demand),
    /// Asks for [`Demand::Memory`], and then forbids all stubs their system calls.
    Sandbox,
    /// Voids every thread's cache of readable pages.
    Unmap,
    /// The same, for the range whose start and length are the first two arguments.
    UnmapRange,
    /// Clears `CLONE_UNTRACED` in this argument. The flag does nothing in an untraced program, and
    /// in a traced one it would leave the child writing to its parent's ring.
    FollowChild(u8),
    /// Makes the thread's block reachable from the thread pointer that is in this register.
    CarryBlock(Reg),
}
