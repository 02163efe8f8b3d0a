//! Lays calls out on tracks, for the formats that draw them against time.
//!
//! Viewers need the slices of a track to nest, and its time never to go back. A thread's own track
//! serves while only one of its lanes has calls open. Signal stacks, coroutines, goroutines and
//! interrupts get extra tracks, which are used again when they fall empty. So do calls that are
//! deeper than one track can be.

use std::io;
use std::rc::Rc;

use callscope_model::{Function, FunctionId, Nanos, Span, Start, Summary, Thread, Value};
use callscope_tree::{CallId, Event, EventKind, Loss, OffCpu, Outcome, Sink};
use rustc_hash::FxHashMap;

use crate::values::RESULT;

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
    pub time: Nanos,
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
    /// Known for the kernel's events.
    pub cpu: Option<u16>,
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
    /// How many slices may be open on one track. Perfetto, which also reads Chrome's format, drops
    /// what is more than 512 deep.
    const MAX_DEPTH: usize = 500;

    fn start(&mut self, start: &Start) -> io::Result<()>;
    /// Comes before a track's first use, and again if its thread's name changes.
    fn name(&mut self, track: &Track) -> io::Result<()>;
    fn mark(&mut self, track: &Track, mark: &Mark<'_>) -> io::Result<()>;
    fn lost(&mut self, track: &Track, count: u64) -> io::Result<()>;
    /// The beginning or the end of a span off the CPU, as a slice of its own.
    fn off_cpu(&mut self, _track: &Track, _phase: Phase, _span: &Span) -> io::Result<()> {
        Ok(())
    }
    /// The same span as a state of the thread whose own track this is.
    fn thread_state(&mut self, _track: &Track, _span: &Span) -> io::Result<()> {
        Ok(())
    }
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
    /// The tracks of each lane that has calls open. All but the last are full.
    lanes: FxHashMap<u64, Vec<usize>>,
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
        let index = self.tracks.len();
        let tracks = self.threads.entry(owner).or_default();
        let ordinal = tracks.made;
        tracks.made += 1;
        if ordinal == 0 {
            tracks.own = index;
        }
        self.tracks.push(Track {
            index,
            pid: owner.pid,
            tid: if ordinal == 0 { owner.tid } else { FIRST_EXTRA_TID + index as u32 },
            comm: comm.to_owned(),
            ordinal,
            time: Nanos(0),
            owner,
            open: Vec::new(),
        });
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
    fn advance(&mut self, index: usize, thread: Thread, comm: &str, time: Nanos) -> io::Result<()> {
        let track = &mut self.tracks[index];
        track.time = track.time.max(time);
        if track.owner == thread && track.comm != comm {
            comm.clone_into(&mut track.comm);
            self.format.name(track)?;
        }
        Ok(())
    }

    /// The track that has the lane's innermost open call.
    fn innermost_track(&self, lane: u64) -> Option<usize> {
        self.lanes.get(&lane)?.last().copied()
    }

    /// Begins a slice inside the innermost of the event's lane.
    fn begin_slice(&mut self, event: &Event<'_>, mark: &Mark<'_>) -> io::Result<()> {
        let index = match self.innermost_track(event.lane) {
            Some(index) if self.tracks[index].open.len() < F::MAX_DEPTH => index,
            _ => {
                let index = self.empty_track(event.thread, event.comm)?;
                self.lanes.entry(event.lane).or_default().push(index);
                index
            }
        };
        self.advance(index, event.thread, event.comm, event.time)?;
        let function = self.functions.entry(mark.function_id);
        let function = function.or_insert_with(|| mark.function.clone().into()).clone();
        self.tracks[index].open.push((mark.function_id, function));
        self.format.mark(&self.tracks[index], mark)
    }

    /// Takes the innermost call of a lane off its track, which is free if that leaves it empty.
    fn pop(&mut self, lane: u64) -> Option<(usize, Callee)> {
        let tracks = self.lanes.get_mut(&lane)?;
        let track = &mut self.tracks[*tracks.last()?];
        let callee = track.open.pop()?;
        if track.open.is_empty() {
            tracks.pop();
            if tracks.is_empty() {
                self.lanes.remove(&lane);
            }
            if track.ordinal > 0 {
                self.threads.entry(track.owner).or_default().spare.push(track.index);
            }
        }
        Some((track.index, callee))
    }
}

/// What a span's slice says about it.
pub fn notes_on(span: &Span) -> Vec<(&'static str, Value)> {
    let Some(waker) = &span.waker else { return Vec::new() };
    let (thread, comm) = waker.identity();
    vec![("waker", Value::Name(comm.into())), ("waker_tid", Value::Unsigned(thread.tid.into()))]
}

/// Where a call's slice breaks off or goes on, although the call does not end or begin.
fn cut_mark(phase: Phase, (id, function): &Callee) -> Mark<'_> {
    const CONTINUED: &[(&str, Value)] = &[("$continued", Value::Bool(true))];
    const INTERRUPTED: &[(&str, Value)] = &[("$interrupted", Value::Bool(true))];
    let notes = if phase == Phase::Begin { CONTINUED } else { INTERRUPTED };
    Mark { phase, function_id: *id, function, args: &[], result: None, cpu: None, notes }
}

impl<F: Format> Sink for Timeline<F> {
    fn start(&mut self, start: &Start) -> io::Result<()> {
        self.format.start(start)
    }

    fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        if !self.moved.is_empty() {
            for callee in self.moved.remove(&event.lane).unwrap_or_default() {
                self.begin_slice(event, &cut_mark(Phase::Begin, &callee))?;
            }
        }
        let Event { function_id, function, args, cpu, .. } = *event;
        let begin = Mark {
            phase: Phase::Begin,
            function_id,
            function,
            args,
            result: None,
            cpu,
            notes: &[],
        };
        let mut notes = Vec::new();
        let (index, mark) = match &event.kind {
            EventKind::Call(_) => return self.begin_slice(event, &begin),
            EventKind::End(end) => {
                let Some((index, _)) = self.pop(event.lane) else { return Ok(()) };
                if let Outcome::Unwound(_) = end.outcome {
                    notes.push(("$unwound", Value::Bool(true)));
                }
                (index, Mark { phase: Phase::End, result: end.result(), notes: &notes, ..begin })
            }
            EventKind::Hit { file, line, .. } => {
                notes.extend(file.iter().map(|file| ("$file", Value::Name(file.to_string()))));
                notes.extend(line.map(|line| ("$line", Value::Unsigned(line.into()))));
                let index = match self.innermost_track(event.lane) {
                    Some(index) => index,
                    None => self.own_track(event.thread, event.comm)?,
                };
                (index, Mark { phase: Phase::Instant, notes: &notes, ..begin })
            }
        };
        self.advance(index, event.thread, event.comm, event.time)?;
        self.format.mark(&self.tracks[index], &mark)
    }

    fn lost(&mut self, Loss { thread, comm, time, count }: Loss<'_>) -> io::Result<()> {
        let index = self.own_track(thread, comm)?;
        self.advance(index, thread, comm, time)?;
        self.format.lost(&self.tracks[index], count)
    }

    fn off_cpu(&mut self, OffCpu { span, thread, comm, lane, .. }: OffCpu<'_>) -> io::Result<()> {
        let own = self.own_track(thread, comm)?;
        self.format.thread_state(&self.tracks[own], span)?;
        let index = self.innermost_track(lane).unwrap_or(own);
        for (phase, time) in [(Phase::Begin, span.start), (Phase::End, span.end)] {
            self.advance(index, thread, comm, time)?;
            self.format.off_cpu(&self.tracks[index], phase, span)?;
        }
        Ok(())
    }

    fn split(&mut self, lane: u64, calls: &[CallId], new_lane: u64) -> io::Result<()> {
        let mut moved = Vec::new();
        // The slices break off at the lane's last event, which is on its innermost track.
        let time = self.innermost_track(lane).map(|index| self.tracks[index].time);
        for _ in calls {
            if let Some((index, callee)) = self.pop(lane) {
                let track = &mut self.tracks[index];
                track.time = track.time.max(time.unwrap_or_default());
                self.format.mark(track, &cut_mark(Phase::End, &callee))?;
                moved.push(callee);
            } else if let Some(waiting) = self.moved.get_mut(&lane) {
                moved.extend(waiting.pop());
            }
        }
        moved.reverse();
        self.moved.insert(new_lane, moved);
        Ok(())
    }

    fn finish(&mut self, _: &Summary) -> io::Result<()> {
        self.format.finish()
    }
}
