//! Lays calls out on tracks, for the formats that draw them against time.
//!
//! Viewers need the slices of a track to nest, and its time never to go back. A thread's own track
//! serves while only one of its lanes has calls open. Signal stacks, coroutines, goroutines and
//! interrupts get extra tracks, which are used again when they fall empty.

use std::io;
use std::rc::Rc;

use callscope_model::{Function, FunctionId, Summary, Thread, Value};
use callscope_tree::{Event, EventKind, Sink};
use rustc_hash::FxHashMap;

use crate::values::{RESULT, result};

/// Made-up thread ids start above any that Linux hands out.
const FIRST_EXTRA_TID: u32 = 1 << 23;

pub struct Track {
    /// Counts from zero.
    pub index: usize,
    pub pid: u32,
    /// Made up, on an extra track.
    pub tid: u32,
    /// The thread's name.
    pub comm: String,
    /// Which of its thread's tracks it is. The thread's own is 0.
    pub ordinal: usize,
    pub time_ns: u64,
    owner: Thread,
    open: Vec<Callee>,
}

impl Track {
    pub fn name(&self) -> String {
        match self.ordinal {
            0 => self.comm.clone(),
            ordinal => format!("{} {} stack {}", self.comm, self.owner.tid, ordinal + 1),
        }
    }
}

type Callee = (FunctionId, Rc<Function>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Begin,
    End,
    Instant,
}

/// The start or end of a slice, or a point, at its track's current time.
pub struct Mark<'a> {
    pub phase: Phase,
    pub function_id: FunctionId,
    pub function: &'a Function,
    pub args: &'a [(&'a str, Value)],
    pub result: Option<&'a Value>,
    /// What callscope has to say about it, under names that no parameter can have.
    pub notes: &'a [(&'a str, Value)],
}

impl Mark<'_> {
    /// Everything, as one list.
    pub fn values(&self) -> impl Iterator<Item = (&str, &Value)> {
        let named = self.args.iter().chain(self.notes).map(|(name, value)| (*name, value));
        named.chain(self.result.map(|value| (RESULT, value)))
    }
}

pub trait Format {
    /// `unix_ns` is the wall-clock time at time zero.
    fn start(&mut self, host: &str, unix_ns: u64) -> io::Result<()>;
    /// Comes before a track's first use, and again if its thread's name changes.
    fn name(&mut self, track: &Track) -> io::Result<()>;
    fn mark(&mut self, track: &Track, mark: &Mark<'_>) -> io::Result<()>;
    fn lost(&mut self, track: &Track, count: u64) -> io::Result<()>;
    fn finish(&mut self) -> io::Result<()>;
}

#[derive(Default)]
struct ThreadTracks {
    own: usize,
    made: usize,
    spare: Vec<usize>,
}

pub struct Timeline<F> {
    format: F,
    tracks: Vec<Track>,
    threads: FxHashMap<Thread, ThreadTracks>,
    /// The track of each lane that has calls open.
    lanes: FxHashMap<u64, usize>,
    /// Calls that have been split off a lane, and go on a track if their lane is heard of again.
    moved: FxHashMap<u64, Vec<Callee>>,
    functions: FxHashMap<FunctionId, Rc<Function>>,
}

impl<F: Format> Timeline<F> {
    pub fn new(format: F) -> Self {
        Timeline {
            format,
            tracks: Vec::new(),
            threads: FxHashMap::default(),
            lanes: FxHashMap::default(),
            moved: FxHashMap::default(),
            functions: FxHashMap::default(),
        }
    }

    fn add_track(&mut self, owner: Thread, comm: &str) -> io::Result<usize> {
        let (index, tracks) = (self.tracks.len(), self.threads.entry(owner).or_default());
        let ordinal = tracks.made;
        tracks.made += 1;
        let mut tid = FIRST_EXTRA_TID + index as u32;
        if ordinal == 0 {
            (tracks.own, tid) = (index, owner.tid);
        }
        let (pid, comm, open) = (owner.pid, comm.to_owned(), Vec::new());
        self.tracks.push(Track { index, pid, tid, comm, ordinal, time_ns: 0, owner, open });
        self.format.name(&self.tracks[index])?;
        Ok(index)
    }

    fn own_track(&mut self, thread: Thread, comm: &str) -> io::Result<usize> {
        match self.threads.get(&thread) {
            Some(tracks) => Ok(tracks.own),
            None => self.add_track(thread, comm),
        }
    }

    fn empty_track(&mut self, thread: Thread, comm: &str) -> io::Result<usize> {
        let own = self.own_track(thread, comm)?;
        if self.tracks[own].open.is_empty() {
            return Ok(own);
        }
        let spare = self.threads.get_mut(&thread).and_then(|tracks| tracks.spare.pop());
        spare.map_or_else(|| self.add_track(thread, comm), Ok)
    }

    /// Brings a track up to date with something that happens on it.
    fn advance(
        &mut self,
        index: usize,
        thread: Thread,
        comm: &str,
        time_ns: u64,
    ) -> io::Result<()> {
        let track = &mut self.tracks[index];
        track.time_ns = track.time_ns.max(time_ns);
        if track.owner == thread && track.comm != comm {
            comm.clone_into(&mut track.comm);
            self.format.name(track)?;
        }
        Ok(())
    }

    fn track_of(&mut self, event: &Event<'_>) -> io::Result<usize> {
        if let Some(index) = self.lanes.get(&event.lane) {
            return Ok(*index);
        }
        let moved = self.moved.remove(&event.lane).unwrap_or_default();
        if moved.is_empty() && event.kind != EventKind::Call {
            return self.own_track(event.thread, event.comm);
        }
        let index = self.empty_track(event.thread, event.comm)?;
        self.lanes.insert(event.lane, index);
        self.advance(index, event.thread, event.comm, event.time_ns)?;
        for callee in &moved {
            self.mark_cut(index, Phase::Begin, callee)?;
        }
        self.tracks[index].open = moved;
        Ok(index)
    }

    /// Marks where a call's slice breaks off or goes on, although the call does not end or begin.
    fn mark_cut(&mut self, index: usize, phase: Phase, (id, function): &Callee) -> io::Result<()> {
        let note = if phase == Phase::Begin { "$continued" } else { "$interrupted" };
        let notes = &[(note, Value::Bool(true))];
        let mark = Mark { phase, function_id: *id, function, args: &[], result: None, notes };
        self.format.mark(&self.tracks[index], &mark)
    }

    fn release_if_empty(&mut self, lane: u64, index: usize) {
        let track = &self.tracks[index];
        if track.open.is_empty() && self.lanes.remove(&lane).is_some() && track.ordinal > 0 {
            self.threads.entry(track.owner).or_default().spare.push(index);
        }
    }
}

impl<F: Format> Sink for Timeline<F> {
    fn start(&mut self, host: &str, unix_ns: u64) -> io::Result<()> {
        self.format.start(host, unix_ns)
    }

    fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        let index = self.track_of(event)?;
        self.advance(index, event.thread, event.comm, event.time_ns)?;
        let Event { function_id, function, args, .. } = *event;
        let mut notes = Vec::new();
        let phase = match &event.kind {
            EventKind::Call => Phase::Begin,
            EventKind::Return { .. } => Phase::End,
            EventKind::Unwind { .. } => {
                notes.push(("$unwound", Value::Bool(true)));
                Phase::End
            }
            EventKind::Hit { file, line, .. } => {
                notes.extend(file.iter().map(|file| ("$file", Value::Name(file.to_string()))));
                notes.extend(line.map(|line| ("$line", Value::Unsigned(line.into()))));
                Phase::Instant
            }
        };
        let mark =
            Mark { phase, function_id, function, args, result: result(&event.kind), notes: &notes };
        self.format.mark(&self.tracks[index], &mark)?;
        if phase == Phase::Begin {
            let kept = self.functions.entry(function_id).or_insert_with(|| function.clone().into());
            self.tracks[index].open.push((function_id, kept.clone()));
        } else if phase == Phase::End {
            self.tracks[index].open.pop();
            self.release_if_empty(event.lane, index);
        }
        Ok(())
    }

    fn lost(&mut self, thread: Thread, comm: &str, time_ns: u64, count: u64) -> io::Result<()> {
        let index = self.own_track(thread, comm)?;
        self.advance(index, thread, comm, time_ns)?;
        self.format.lost(&self.tracks[index], count)
    }

    fn split(&mut self, lane: u64, calls: usize, new_lane: u64) -> io::Result<()> {
        let innermost = |open: &mut Vec<Callee>| open.split_off(open.len().saturating_sub(calls));
        let moved = match self.lanes.get(&lane).copied() {
            Some(index) => {
                let moved = innermost(&mut self.tracks[index].open);
                moved
                    .iter()
                    .rev()
                    .try_for_each(|callee| self.mark_cut(index, Phase::End, callee))?;
                self.release_if_empty(lane, index);
                moved
            }
            None => self.moved.get_mut(&lane).map(innermost).unwrap_or_default(),
        };
        if !moved.is_empty() {
            self.moved.insert(new_lane, moved);
        }
        Ok(())
    }

    fn finish(&mut self, _: &Summary) -> io::Result<()> {
        self.format.finish()
    }
}
