//! Finds long runs of the same call, so that the tree can leave out their middles.
//!
//! Calls are the same if they follow one another in one caller, and have the same function, the
//! same tree of callees and the same kind of ending. Values may differ. The first [`SHOWN`] calls
//! of a run are printed, then a line that counts the rest, then the last.
//!
//! Whether a call belongs to a run is known only at its end, so its text is held in the output
//! buffer, and cut out again when the next one proves to be the same. Every decision rests on the
//! events alone, so a live trace and its replay fold alike.

use std::ops::Range;

use callscope_model::Nanos;

/// A run that is no longer than this, plus one, is never folded.
const SHOWN: u64 = 32;
/// A run starts afresh after this long, so that a live trace of a slow loop keeps moving.
const MAX_SPAN: Nanos = Nanos(1_000_000_000);
/// No more text than this is held back.
const MAX_HELD: usize = 1 << 15;

/// A call that has ended, or a hit.
pub(super) struct Finished {
    /// Stands for its function and the kind of its ending.
    pub identity: u64,
    pub time: Nanos,
    pub duration: Option<Nanos>,
}

/// The calls that were left out of a run.
#[derive(Clone, Copy, Default)]
pub(super) struct Folded {
    /// Where in the output they were.
    pub position: usize,
    pub depth: u32,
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
    run_shape: u64,
    run_length: u64,
    run_start: Nanos,
    /// The latest call of a long run. Its text starts at `folded.position`.
    last: Option<Finished>,
    folded: Folded,
}

/// Follows one lane at a time. Positions are offsets into the whole output.
#[derive(Default)]
pub(super) struct Folder {
    outer: Vec<Level>,
    level: Level,
    /// The index of the outermost level that holds text back, and where that text starts.
    held: Option<(usize, usize)>,
}

impl Folder {
    /// The text from here on may still change.
    pub fn held_from(&self) -> Option<usize> {
        self.held.map(|(_, position)| position)
    }

    #[inline]
    pub fn holds_too_much(&self, position: usize) -> bool {
        self.held_from().is_some_and(|start| position - start > MAX_HELD)
    }

    /// A call with callees begins, and its text starts at `position`.
    #[inline]
    pub fn open(&mut self, position: usize) {
        let inner = Level { start: Some(position), ..Level::default() };
        self.outer.push(std::mem::replace(&mut self.level, inner));
    }

    /// The open call makes no more calls. Gives what [`Folder::add`] needs to know about it.
    #[inline]
    pub fn close(&mut self) -> (Option<usize>, u64, Option<Edit>) {
        let edit = self.end_run();
        let inner = std::mem::replace(&mut self.level, self.outer.pop().unwrap_or_default());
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
        let continues = shape == level.run_shape && call.time.since(level.run_start) < MAX_SPAN;
        let (Some(start), true) = (start, continues) else {
            level.run_shape = shape;
            level.run_length = 1;
            level.run_start = call.time;
            return self.end_run();
        };
        level.run_length += 1;
        if level.run_length == SHOWN {
            level.folded = Folded { position: end, depth, ..Folded::default() };
            self.held.get_or_insert((self.outer.len(), end));
        } else if level.run_length > SHOWN
            && let Some(previous) = level.last.replace(call)
        {
            level.folded.add(&previous);
            return Some(Edit::Remove(level.folded.position..start));
        }
        None
    }

    /// Ends every run and forgets the open calls. The edits must be made in the order given.
    pub fn reset(&mut self) -> Vec<Edit> {
        let mut edits = Vec::from_iter(self.close().2);
        while !self.outer.is_empty() || self.held.is_some() {
            edits.extend(self.close().2);
        }
        self.level = Level::default();
        edits
    }

    #[inline]
    fn end_run(&mut self) -> Option<Edit> {
        let (outermost, _) = self.held?;
        if outermost == self.outer.len() {
            self.held = None;
        }
        self.level.last = None;
        let folded = std::mem::take(&mut self.level.folded);
        (folded.count != 0).then_some(Edit::Insert(folded))
    }
}

#[inline]
fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(26) ^ word).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
