//! Finds long runs of the same call, so that the tree can leave out their middles.
//!
//! Calls are the same if they follow one another in one caller, and have the same function, the
//! same tree of callees and the same kind of ending. Values may differ. The first [`SHOWN`] calls
//! of a run are printed, then a line that counts the rest, then the last. A pattern of several calls
//! that repeats is a run too, whose *rounds* are left out whole.
//!
//! Whether a call belongs to a run is known only at its end, so its text is held in the output
//! buffer, and cut out again when the next one proves to be the same. Every decision rests on the
//! events alone, so a live trace and its replay fold alike.

use std::ops::Range;

use callscope_model::Nanos;

/// A run that is no longer than this, plus one, is never folded.
const SHOWN: u64 = 32;
/// The most calls in one round. It must have been seen twice among the calls that are shown.
const LONGEST_ROUND: usize = SHOWN as usize / 2;
/// Patterns are looked for after every so many calls.
const SEARCH_EVERY: u64 = 8;
/// A run starts afresh after this long, so that a live trace of a slow loop keeps moving.
const MAX_SPAN: Nanos = Nanos(1_000_000_000);
/// No more text than this is held back.
const MAX_HELD: usize = 1 << 15;

/// A call that has ended, or a hit.
#[derive(Clone, Copy)]
pub(super) struct Finished {
    /// Stands for its function and the kind of its ending.
    pub identity: u64,
    pub time: Nanos,
    pub duration: Option<Nanos>,
}

impl Finished {
    /// Stands for this and the next together.
    fn followed_by(self, next: Finished) -> Finished {
        let durations = self.duration.into_iter().chain(next.duration);
        Finished { duration: durations.reduce(|a, b| a + b), ..self }
    }
}

/// The rounds that were left out of a run.
#[derive(Clone, Copy, Default)]
pub(super) struct Folded {
    /// Where in the output they were.
    pub position: usize,
    pub depth: u32,
    /// How many calls and hits make one round.
    pub round_length: usize,
    pub count: u64,
    pub time: Nanos,
    /// The total and the longest duration. Hits have none.
    pub durations: Option<(Nanos, Nanos)>,
}

impl Folded {
    fn add(&mut self, call: &Finished) {
        if self.count == 0 {
            self.time = call.time;
        }
        self.count += 1;
        let (total, longest) = self.durations.unwrap_or_default();
        self.durations = call.duration.map(|duration| (total + duration, longest.max(duration)));
    }
}

/// What has to change in the text that is held.
pub(super) enum Edit {
    Remove(Range<usize>),
    Insert(Folded),
}

/// The calls made so far by one open call.
#[derive(Default)]
struct Level {
    /// Where the text of the open call itself starts, unless some of it may have been written.
    start: Option<usize>,
    /// A hash of the shapes of its callees.
    callees: u64,
    /// Where the shapes of its latest callees start, in [`Folder::shapes`].
    first_shape: usize,
    /// How many callees it has had since the last long run.
    unfolded: u64,
    /// How many of the latest were the same, and when the first of those began.
    run_length: u64,
    run_start: Nanos,
}

/// A long run, whose text is held back.
struct Run {
    /// The number of levels outside the one that it is in.
    level: usize,
    /// The latest whole round. Its text starts at `folded.position`.
    last: Option<Finished>,
    /// The round that is under way: its calls so far, how many they are, and where their text starts.
    current: Option<(Finished, usize, usize)>,
    folded: Folded,
}

impl Run {
    /// Adds the call that was due, whose text begins at `start`.
    fn add(&mut self, call: Finished, start: usize) -> Option<Edit> {
        let (round, length, start) = match self.current.take() {
            Some((so_far, length, start)) => (so_far.followed_by(call), length + 1, start),
            None => (call, 1, start),
        };
        if length < self.folded.round_length {
            self.current = Some((round, length, start));
            return None;
        }
        let previous = self.last.replace(round)?;
        self.folded.add(&previous);
        Some(Edit::Remove(self.folded.position..start))
    }
}

/// Follows one lane at a time. Positions are offsets into the whole output.
#[derive(Default)]
pub(super) struct Folder {
    outer: Vec<Level>,
    level: Level,
    /// The shapes of each level's latest callees, outermost level first.
    shapes: Vec<u64>,
    /// Outermost first. A level has at most one.
    runs: Vec<Run>,
}

impl Folder {
    /// The text from here on may still change.
    pub fn held_from(&self) -> Option<usize> {
        self.runs.first().map(|run| run.folded.position)
    }

    #[inline]
    pub fn holds_too_much(&self, position: usize) -> bool {
        self.held_from().is_some_and(|start| position - start > MAX_HELD)
    }

    /// A call with callees begins, and its text starts at `position`.
    #[inline]
    pub fn open(&mut self, position: usize) {
        let inner =
            Level { start: Some(position), first_shape: self.shapes.len(), ..Level::default() };
        self.outer.push(std::mem::replace(&mut self.level, inner));
    }

    /// The open call makes no more calls. Gives what [`Folder::add`] needs to know about it.
    #[inline]
    pub fn close(&mut self) -> (Option<usize>, u64, Option<Edit>) {
        let edit = self.end_run();
        let inner = std::mem::replace(&mut self.level, self.outer.pop().unwrap_or_default());
        self.shapes.truncate(inner.first_shape);
        (inner.start, inner.callees, edit)
    }

    /// Adds a call whose text runs from `start` to `end`. With no `start` it is not folded.
    #[inline]
    pub fn add(
        &mut self,
        call: Finished,
        callees: u64,
        (start, end): (Option<usize>, usize),
        depth: u32,
    ) -> Option<Edit> {
        let shape = mix(callees, call.identity);
        let level = &mut self.level;
        level.callees = mix(level.callees, shape);
        if self.shapes.len() - level.first_shape == 2 * SHOWN as usize {
            self.shapes.drain(level.first_shape..level.first_shape + SHOWN as usize);
        }
        self.shapes.push(shape);
        let shapes = &self.shapes[level.first_shape..];
        let repeats_after = |length: usize| shapes.iter().rev().nth(length) == Some(&shape);
        let is_recent = call.time.since(level.run_start) < MAX_SPAN;

        if let Some(run) = self.runs.last_mut().filter(|run| run.level == self.outer.len()) {
            if let Some(start) = start
                && is_recent
                && repeats_after(run.folded.round_length)
            {
                return run.add(call, start);
            }
            level.unfolded = 1;
            level.run_length = 1;
            level.run_start = call.time;
            return self.end_run();
        }

        level.unfolded += 1;
        if start.is_some() && is_recent && repeats_after(1) {
            level.run_length += 1;
        } else {
            level.run_length = 1;
            level.run_start = call.time;
        }
        let round_length = if level.run_length == SHOWN {
            1
        } else if level.unfolded >= SHOWN && level.unfolded.is_multiple_of(SEARCH_EVERY) {
            pattern_in(&shapes[shapes.len() - SHOWN as usize..])?
        } else {
            return None;
        };
        let folded = Folded { position: end, depth, round_length, ..Folded::default() };
        self.runs.push(Run { level: self.outer.len(), last: None, current: None, folded });
        None
    }

    /// Ends every run and forgets the open calls. The edits must be made in the order given.
    pub fn reset(&mut self) -> Vec<Edit> {
        let edits = self.runs.drain(..).rev().filter(|run| run.folded.count != 0);
        let edits = edits.map(|run| Edit::Insert(run.folded)).collect();
        self.outer.clear();
        self.shapes.clear();
        self.level = Level::default();
        edits
    }

    #[inline]
    fn end_run(&mut self) -> Option<Edit> {
        let run = self.runs.pop_if(|run| run.level == self.outer.len())?;
        (run.folded.count != 0).then_some(Edit::Insert(run.folded))
    }
}

/// The length of the shortest pattern of different calls that these shapes are repeats of.
fn pattern_in(shapes: &[u64]) -> Option<usize> {
    let is_repeated = |length: &usize| shapes.iter().zip(&shapes[*length..]).all(|(a, b)| a == b);
    (1..=LONGEST_ROUND).find(is_repeated).filter(|length| *length > 1)
}

#[inline]
fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(26) ^ word).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
