//! Walks: small programs that copy out what an interpreter knows of one of its frames.
//!
//! A plan's other reads are fixed by the types of one function. An interpreter's site serves every
//! function, so what it copies depends on what it finds.
//!
//! Only the patch engine runs a walk. A plan that has one loads only memory that the interpreter
//! keeps valid, so its [`Expr::Load`]s are not checked first.

use serde::{Deserialize, Serialize};

use crate::record;
use crate::{Expr, Read};

/// A [`Read::Walk`]. It is laid out as [`Read::Bytes`] is: the address is the frame's, and the bytes
/// are what the steps wrote. If an expression faults, the walk ends there.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Walk {
    /// For whoever made the walk, to know its records by.
    pub label: u32,
    /// The address of the interpreter's frame. For a trigger's gate, it takes the place of the stack
    /// pointer, which many such frames share.
    pub frame: Expr,
    /// What it does, in order.
    pub steps: Vec<Step>,
}

/// One part of a [`Walk`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Step {
    /// Sets an [`Expr::Local`].
    Let(u8, Expr),
    /// Writes one word.
    Word(Expr),
    /// Writes a [`Read::Bytes`] or a [`Read::Text`].
    Copy(Read),
    /// Takes the first steps if the test is not zero, and else the second.
    If(Expr, Vec<Step>, Vec<Step>),
    /// Takes some steps `count` times, but no more than `limit`.
    Repeat {
        /// The local that counts from 0.
        counter: u8,
        /// It is evaluated before each round.
        count: Expr,
        /// The most rounds.
        limit: u32,
        /// One round.
        steps: Vec<Step>,
    },
    /// Takes some steps unless the thread remembers having taken them for this key. It forgets every
    /// key at a [`crate::Guard::Unmap`], and may forget one at any time.
    Once {
        /// An address in the process.
        key: Expr,
        /// What is done for a new key.
        steps: Vec<Step>,
    },
}

impl Walk {
    /// How many locals there are.
    pub const LOCALS: u8 = 16;
    /// Set in a frame's address where that stands for a stack pointer, so that it is on no stack.
    pub const GATE_MARK: u64 = 1 << 63;

    /// The most words that its steps write.
    pub fn max_words(&self) -> usize {
        max_words(&self.steps)
    }
}

fn max_words(steps: &[Step]) -> usize {
    let of_step = |step: &Step| match step {
        Step::Let(..) => 0,
        Step::Word(_) => 1,
        Step::Copy(read) => {
            let (fixed, more) = record::words_of(read);
            fixed + more
        }
        Step::If(_, then, otherwise) => max_words(then).max(max_words(otherwise)),
        Step::Repeat { limit, steps, .. } => max_words(steps).saturating_mul(*limit as usize),
        Step::Once { steps, .. } => max_words(steps),
    };
    steps.iter().map(of_step).fold(0, usize::saturating_add)
}
