//! Where two runs part.
//!
//! Threads interleave differently in every run, so each recording is first sorted by lane into a
//! temporary file: see [`Recorder`]. Then `pairing` says which lanes are the same ones, `align`
//! walks each pair side by side, and `compare` says which values differ. What also differs between
//! two good runs is [`Noise`].

mod align;
mod compare;
mod noise;
mod pairing;
mod print;
mod run;
mod siblings;
mod token;

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::io;

pub use self::noise::Noise;
use self::run::Position;
pub use self::run::{Recorder, Run};

/// The most callers that are kept for one difference. They are the innermost.
const MAX_CALLERS: usize = 256;

/// Which of the two runs. It indexes pairs of things, one of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Side {
    Good = 0,
    Bad = 1,
}

/// What differs about a call that both runs made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Part {
    /// The value at this index among those at its start.
    Argument(u32),
    /// The value at this index among those at its end.
    AtReturn(u32),
    Result,
}

/// One thing that differs.
#[derive(Clone, Copy, Debug)]
enum Change {
    /// A call of the good run, and the same call of the bad one.
    Value { calls: [Position; 2], part: Part },
    /// A call, with all that it called, that the other run did not make.
    Only { side: Side, call: Position },
}

/// A change, as the alignment comes to it.
struct Found<'a> {
    change: Change,
    /// The name of the call's function, numbered alike in both runs.
    function: u32,
    /// The calls that it is inside, outermost first.
    callers: &'a [align::Caller],
    /// When it happened in the bad run, in the units of a token.
    time: u32,
}

/// A change that is kept to be printed.
struct Difference {
    change: Change,
    /// In the run that made the call, and in the bad one if both did.
    callers: Vec<Position>,
    /// Its time, and how many were found before it.
    order: (u32, u64),
}

impl Difference {
    fn new(found: &Found<'_>, order: (u32, u64)) -> Difference {
        let side = found.change.side();
        let callers = &found.callers[found.callers.len().saturating_sub(MAX_CALLERS)..];
        let callers = callers.iter().map(|caller| caller.calls[side as usize]).collect();
        Difference { change: found.change, callers, order }
    }
}

impl Change {
    /// The run in which it is shown.
    fn side(self) -> Side {
        match self {
            Change::Value { .. } => Side::Bad,
            Change::Only { side, .. } => side,
        }
    }

    /// Its call in that run.
    fn call(self) -> Position {
        match self {
            Change::Value { calls, .. } => calls[Side::Bad as usize],
            Change::Only { call, .. } => call,
        }
    }
}

impl Ord for Difference {
    fn cmp(&self, other: &Self) -> Ordering {
        self.order.cmp(&other.order)
    }
}

impl PartialOrd for Difference {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Difference {
    fn eq(&self, other: &Self) -> bool {
        self.order == other.order
    }
}

impl Eq for Difference {}

/// The differences between a good run and a bad one.
pub struct Comparison<'a> {
    runs: [&'a Run; 2],
    /// The earliest differences, in order.
    earliest: Vec<Difference>,
    first_in_values: Option<Difference>,
    first_in_flow: Option<Difference>,
    /// How many there are in all.
    pub count: u64,
    /// How many more were left out as noise.
    pub ignored: u64,
}

impl<'a> Comparison<'a> {
    /// Finds every difference that is not `noise`, and keeps the earliest `limit`.
    pub fn new(good: &'a Run, bad: &'a Run, noise: &Noise, limit: usize) -> io::Result<Self> {
        let mut comparison = Comparison {
            runs: [good, bad],
            earliest: Vec::new(),
            first_in_values: None,
            first_in_flow: None,
            count: 0,
            ignored: 0,
        };
        // The latest of those that are kept is on top.
        let mut earliest: BinaryHeap<Difference> = BinaryHeap::new();
        let names = run::Names::of([good, bad]);
        align::align([good, bad], &names, &mut |found| {
            if noise.covers(&found, &names) {
                comparison.ignored += 1;
                return;
            }
            let order = (found.time, comparison.count);
            comparison.count += 1;
            let first = match found.change {
                Change::Value { .. } => &mut comparison.first_in_values,
                Change::Only { .. } => &mut comparison.first_in_flow,
            };
            if first.as_ref().is_none_or(|first| order < first.order) {
                *first = Some(Difference::new(&found, order));
            }
            if earliest.len() < limit {
                earliest.push(Difference::new(&found, order));
            } else if let Some(mut latest) = earliest.peek_mut()
                && order < latest.order
            {
                *latest = Difference::new(&found, order);
            }
        })?;
        comparison.earliest = earliest.into_sorted_vec();
        Ok(comparison)
    }

    /// How many differences are printed.
    pub fn kept(&self) -> usize {
        self.earliest.len()
    }
}
