//! The stream files of a CTF trace. Within each, time never goes back.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::timeline::Track;
use callscope_model::Nanos;
use callscope_recording::Destination;

const PREFIX: &str = "stream_";
const PACKET_MAGIC: u32 = 0xc1fc_1fc1;
/// The packet's header and context.
const HEAD_SIZE: usize = 40;
const PACKET_SIZE: usize = 64 << 10;
/// Readers open every stream at once, so later tracks share the streams where their times allow.
const UNSHARED_STREAMS: usize = 64;

pub fn is_stream(name: &OsStr) -> bool {
    let number = name.to_str().and_then(|name| name.strip_prefix(PREFIX));
    number.is_some_and(|number| number.parse::<usize>().is_ok())
}

struct Stream {
    path: PathBuf,
    /// Those of the packet that is being filled.
    events: Vec<u8>,
    first: Nanos,
    last: Nanos,
}

impl Stream {
    /// The file is not kept open, as there may be more streams than a process may have files.
    fn flush(&mut self) -> io::Result<()> {
        if self.events.is_empty() {
            return Ok(());
        }
        let bits = (HEAD_SIZE + self.events.len()) as u64 * 8;
        let head = [PACKET_MAGIC.into(), self.first.0, self.last.0, bits, bits];
        let mut file = Destination::open(&self.path)?.append()?;
        file.write_all(head.map(u64::to_le_bytes).as_flattened())?;
        file.write_all(&self.events)?;
        self.events.clear();
        Ok(())
    }
}

pub struct Streams {
    folder: PathBuf,
    streams: Vec<Stream>,
    /// By track, the stream that it last used.
    of_track: Vec<Option<usize>>,
}

impl Streams {
    pub fn new(folder: &Path) -> Streams {
        Streams { folder: folder.to_owned(), streams: Vec::new(), of_track: Vec::new() }
    }

    /// Adds an event at the track's current time.
    pub fn write(&mut self, track: &Track, class: u32, fields: &[u8]) -> io::Result<()> {
        let stream = self.choose(track);
        if stream.events.is_empty() {
            stream.first = track.time;
        }
        stream.last = track.time;
        stream.events.extend(class.to_le_bytes());
        stream.events.extend(track.time.0.to_le_bytes());
        stream.events.extend_from_slice(fields);
        if stream.events.len() >= PACKET_SIZE { stream.flush() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.streams.iter_mut().try_for_each(Stream::flush)
    }

    fn choose(&mut self, track: &Track) -> &mut Stream {
        if self.of_track.len() <= track.index {
            self.of_track.resize(track.index + 1, None);
        }
        let count = self.streams.len();
        let fits = |index: &usize| self.streams[*index].last <= track.time;
        let closest = || (0..count).filter(fits).max_by_key(|index| self.streams[*index].last);
        let shared = || if count < UNSHARED_STREAMS { None } else { closest() };
        let index = self.of_track[track.index].filter(fits).or_else(shared).unwrap_or(count);
        if index == count {
            let path = self.folder.join(format!("{PREFIX}{index}"));
            self.streams.push(Stream { path, events: Vec::new(), first: Nanos(0), last: Nanos(0) });
        }
        self.of_track[track.index] = Some(index);
        &mut self.streams[index]
    }
}
