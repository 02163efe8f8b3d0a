//! The events of one recording, sorted by lane into a temporary file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use callscope_model::{Nanos, Start, Thread, Value};
use callscope_names::errno_name;
use callscope_tree::{CallId, Event, EventKind, Outcome, Sink};
use rustc_hash::{FxHashMap, FxHashSet};

use super::token::{self, Content, Kind, Token};
use crate::life::unwound_text;

/// A lane's tokens are compressed and stored once there are this many bytes of them.
const CHUNK_SIZE: usize = 64 << 10;
/// When all the lanes have this many bytes that are not stored, each stores what it has.
const MAX_BUFFERED: usize = 32 << 20;
/// The name under which a failed library call's error follows its other values.
pub const ERRNO: &str = "errno";

/// Where a token is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Position {
    pub track: u32,
    chunk: u32,
    offset: u32,
}

/// What tokens are told apart by: a function's name, and for a hit its line.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Name {
    pub function: Box<str>,
    pub line: Option<u32>,
    pub is_hit: bool,
}

/// The tokens of one lane.
pub struct Track {
    /// The thread that it started on, and that thread's name.
    pub thread: Thread,
    pub comm: String,
    pub goroutine: Option<u64>,
    /// The function of its first token.
    pub first_function: u32,
    /// Where in the file each chunk is.
    chunks: Vec<Range<u64>>,
    /// The tokens after those.
    tail: Vec<u8>,
    /// The calls that have not ended, outermost first.
    open: Vec<Position>,
}

/// One recording, ready to be compared.
pub struct Run {
    pub(super) start: Start,
    /// The time of its last event.
    pub(super) length: Nanos,
    pub(super) tracks: Vec<Track>,
    /// The ids of its processes and threads.
    pub(super) ids: FxHashSet<u32>,
    /// By [`Token::function`]: its name, and how many calls or hits it has.
    pub(super) functions: Vec<(Name, u64)>,
    file: File,
    /// Where each call ends, if that is not in the chunk in which it begins.
    long_calls: FxHashMap<Position, Position>,
}

/// A sink that makes a [`Run`].
pub struct Recorder {
    run: Run,
    file_size: u64,
    buffered: usize,
    tracks_by_lane: FxHashMap<u64, u32>,
    /// The last event's lane, thread and track.
    last: Option<(u64, Thread, u32)>,
    functions_by_name: FxHashMap<Name, u32>,
    /// For calls, by function id.
    functions_by_id: Vec<Option<u32>>,
    scratch: Vec<u8>,
}

impl Recorder {
    /// Makes its temporary file, which has no name and is private.
    pub fn new() -> io::Result<Recorder> {
        let run = Run {
            start: Start::default(),
            length: Nanos(0),
            tracks: Vec::new(),
            ids: FxHashSet::default(),
            functions: Vec::new(),
            file: tempfile::tempfile().map_err(in_temporary_file)?,
            long_calls: FxHashMap::default(),
        };
        Ok(Recorder {
            run,
            file_size: 0,
            buffered: 0,
            tracks_by_lane: FxHashMap::default(),
            last: None,
            functions_by_name: FxHashMap::default(),
            functions_by_id: Vec::new(),
            scratch: Vec::new(),
        })
    }

    /// Once it has been given the whole tree.
    pub fn into_run(self) -> Run {
        self.run
    }

    fn function_named(&mut self, name: Name) -> u32 {
        let functions = &mut self.run.functions;
        *self.functions_by_name.entry(name).or_insert_with_key(|name| {
            functions.push((name.clone(), 0));
            functions.len() as u32 - 1
        })
    }

    #[inline]
    fn function_of(&mut self, event: &Event<'_>) -> u32 {
        let name = |line, is_hit| Name { function: event.function.name.clone(), line, is_hit };
        if let EventKind::Hit { line, .. } = event.kind {
            return self.function_named(name(line, true));
        }
        let id = event.function_id.0 as usize;
        if let Some(Some(known)) = self.functions_by_id.get(id) {
            return *known;
        }
        let function = self.function_named(name(None, false));
        self.functions_by_id.resize(self.functions_by_id.len().max(id + 1), None);
        self.functions_by_id[id] = Some(function);
        function
    }

    #[inline]
    fn track_of(&mut self, event: &Event<'_>, first_function: u32) -> u32 {
        if let Some((lane, thread, track)) = self.last
            && lane == event.lane
            && thread == event.thread
        {
            return track;
        }
        self.run.ids.extend([event.thread.pid, event.thread.tid]);
        let tracks = &mut self.run.tracks;
        let track = *self.tracks_by_lane.entry(event.lane).or_insert_with(|| {
            tracks.push(Track {
                thread: event.thread,
                comm: event.comm.to_owned(),
                goroutine: event.goroutine(),
                first_function,
                chunks: Vec::new(),
                tail: Vec::new(),
                open: Vec::new(),
            });
            tracks.len() as u32 - 1
        });
        self.last = Some((event.lane, event.thread, track));
        track
    }

    #[inline]
    fn add(&mut self, index: u32, content: Content<'_>) -> io::Result<()> {
        let track = &mut self.run.tracks[index as usize];
        let offset = track.tail.len();
        let here =
            Position { track: index, chunk: track.chunks.len() as u32, offset: offset as u32 };
        if content.kind == Kind::Call {
            track.open.push(here);
        } else if content.kind.ends_call() {
            // A call that was split off another lane has been cut short there.
            let Some(start) = track.open.pop() else { return Ok(()) };
            if start.chunk != here.chunk {
                self.run.long_calls.insert(start, here);
            }
        }
        token::write(&mut track.tail, &mut self.scratch, content);
        self.buffered += track.tail.len() - offset;
        if track.tail.len() >= CHUNK_SIZE {
            self.store_tail(index as usize)?;
        } else if self.buffered > MAX_BUFFERED {
            for index in 0..self.run.tracks.len() {
                self.store_tail(index)?;
                self.run.tracks[index].tail.shrink_to_fit();
            }
        }
        Ok(())
    }

    fn store_tail(&mut self, index: usize) -> io::Result<()> {
        let track = &mut self.run.tracks[index];
        if track.tail.is_empty() {
            return Ok(());
        }
        let stored = lz4_flex::compress_prepend_size(&track.tail);
        self.run.file.write_all_at(&stored, self.file_size).map_err(in_temporary_file)?;
        let end = self.file_size + stored.len() as u64;
        track.chunks.push(self.file_size..end);
        self.file_size = end;
        self.buffered -= track.tail.len();
        track.tail.clear();
        Ok(())
    }
}

fn in_temporary_file(error: io::Error) -> io::Error {
    let folder = std::env::temp_dir();
    let why = format!("cannot keep a temporary file in {} (see TMPDIR): {error}", folder.display());
    io::Error::new(error.kind(), why)
}

impl Sink for Recorder {
    fn start(&mut self, start: &Start) -> io::Result<()> {
        self.run.start = start.clone();
        Ok(())
    }

    #[inline]
    fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        let function = self.function_of(event);
        let track = self.track_of(event, function);
        let mut unwound = String::new();
        let (kind, result) = match &event.kind {
            EventKind::Call(_) => (Kind::Call, None),
            EventKind::Hit { .. } => (Kind::Hit, None),
            EventKind::End(end) => match &end.outcome {
                Outcome::Returned(result) => (Kind::Return, result.as_ref()),
                Outcome::Unwound(cause) => {
                    unwound = unwound_text(*cause);
                    (Kind::Unwind, None)
                }
            },
        };
        self.run.functions[function as usize].1 += u64::from(!kind.ends_call());
        self.run.length = self.run.length.max(event.time);
        let content = Content {
            kind,
            function,
            time: event.time,
            result,
            args: event.args,
            unwound: &unwound,
        };
        // A library call may fail in both runs, and for different reasons.
        if let EventKind::End(end) = &event.kind
            && let Some(name) = end.errno.and_then(errno_name)
            && !matches!(result, Some(Value::Errno(_)))
        {
            let mut args = event.args.to_vec();
            args.push((ERRNO, Value::Name(name.to_owned())));
            return self.add(track, Content { args: &args, ..content });
        }
        self.add(track, content)
    }

    fn split(&mut self, lane: u64, calls: &[CallId], _new_lane: u64) -> io::Result<()> {
        let Some(&track) = self.tracks_by_lane.get(&lane) else { return Ok(()) };
        for _ in calls {
            let time = self.run.length;
            self.add(
                track,
                Content {
                    kind: Kind::Cut,
                    function: 0,
                    time,
                    result: None,
                    args: &[],
                    unwound: "",
                },
            )?;
        }
        Ok(())
    }
}

/// Reads the tokens of a track.
#[derive(Clone)]
pub struct Cursor<'a> {
    run: &'a Run,
    position: Position,
    /// The chunk that `position` is in.
    bytes: Rc<Vec<u8>>,
}

impl<'a> Cursor<'a> {
    pub fn at_start(run: &'a Run, track: u32) -> io::Result<Cursor<'a>> {
        Cursor::at(run, Position { track, chunk: 0, offset: 0 })
    }

    pub fn at(run: &'a Run, position: Position) -> io::Result<Cursor<'a>> {
        let track = &run.tracks[position.track as usize];
        let bytes = match track.chunks.get(position.chunk as usize) {
            Some(place) => {
                let mut stored = vec![0; (place.end - place.start) as usize];
                run.file.read_exact_at(&mut stored, place.start).map_err(in_temporary_file)?;
                lz4_flex::decompress_size_prepended(&stored).map_err(io::Error::other)?
            }
            None => track.tail.clone(),
        };
        Ok(Cursor { run, position, bytes: Rc::new(bytes) })
    }

    pub fn position(&self) -> Position {
        self.position
    }

    /// `None` at the end of the track.
    #[inline]
    pub fn token(&self) -> Option<Token<'_>> {
        let rest = &self.bytes[self.position.offset as usize..];
        (!rest.is_empty()).then(|| Token::at(rest))
    }

    /// The next call or hit, unless their caller ends first.
    #[inline]
    pub fn sibling(&self) -> Option<Token<'_>> {
        self.token().filter(|token| !token.kind.ends_call())
    }

    /// Goes past one token.
    #[inline]
    pub fn advance(&mut self) -> io::Result<()> {
        self.position.offset += self.token().map_or(0, Token::size) as u32;
        let Position { track, chunk, offset } = self.position;
        if offset as usize == self.bytes.len()
            && (chunk as usize) < self.run.tracks[track as usize].chunks.len()
        {
            *self = Cursor::at(self.run, Position { track, chunk: chunk + 1, offset: 0 })?;
        }
        Ok(())
    }

    /// Goes from a call to its end. At any other token, it stays.
    pub fn go_to_end(&mut self) -> io::Result<()> {
        if let Some(end) = self.run.long_calls.get(&self.position) {
            *self = Cursor::at(self.run, *end)?;
            return Ok(());
        }
        let mut depth = 0usize;
        while let Some(Token { kind, .. }) = self.token() {
            depth =
                (depth + usize::from(kind == Kind::Call)).saturating_sub(kind.ends_call().into());
            if depth == 0 {
                break;
            }
            self.advance()?;
        }
        Ok(())
    }

    /// Goes past a hit, or past a call with all that is inside it.
    pub fn skip(&mut self) -> io::Result<()> {
        self.go_to_end()?;
        self.advance()
    }
}

/// Numbers for the names of two runs, which are equal if the names are.
pub struct Names<'a> {
    /// For each run, by [`Token::function`]. The good run keeps its own numbers.
    numbers: [Vec<u32>; 2],
    names: Vec<&'a Name>,
}

impl<'a> Names<'a> {
    pub fn of(runs: [&'a Run; 2]) -> Names<'a> {
        let mut names = Vec::new();
        let mut known = FxHashMap::default();
        let numbers = runs.map(|run| {
            let number = |(name, _): &'a (Name, u64)| {
                *known.entry(name).or_insert_with(|| {
                    names.push(name);
                    names.len() as u32 - 1
                })
            };
            run.functions.iter().map(number).collect()
        });
        Names { numbers, names }
    }

    #[inline]
    pub fn number(&self, side: usize, function: u32) -> u32 {
        self.numbers[side][function as usize]
    }

    pub fn name(&self, number: u32) -> &'a Name {
        self.names[number as usize]
    }
}
