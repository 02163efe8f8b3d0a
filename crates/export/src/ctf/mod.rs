//! CTF 1.8, dressed as LTTng's function tracing so that its users' tools show a call stack.
//!
//! Those tools go by an event's name and a few of its fields. So every combination of values gets
//! an event class of its own, with typed fields, under one of LTTng's two names.

mod metadata;
mod streams;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use callscope_model::{FunctionId, Start, Value};
use callscope_recording::Destination;
use callscope_report::escape;

use self::metadata::{Classes, PROCNAME_SIZE, Type};
use self::streams::Streams;
use crate::timeline::{Format, Mark, Phase, Track};
use crate::values::Scalar;

const METADATA: &str = "metadata";
/// Readers take any other file beside the metadata for a stream.
const SYMBOLS_FOLDER: &str = "symbols";

pub struct Ctf {
    folder: PathBuf,
    metadata: BufWriter<File>,
    classes: Classes,
    streams: Streams,
    /// The fields of the event that is being made.
    fields: Vec<u8>,
    names: BTreeMap<FunctionId, Box<str>>,
}

impl Ctf {
    pub fn create(folder: &Path) -> io::Result<Ctf> {
        Destination::create_folder(folder)?;
        clear(folder)?;
        Ok(Ctf {
            folder: folder.to_owned(),
            metadata: BufWriter::new(Destination::open(&folder.join(METADATA))?.claim()?),
            classes: Classes::default(),
            streams: Streams::new(folder),
            fields: Vec::new(),
            names: BTreeMap::new(),
        })
    }

    fn begin(&mut self, name: &str, track: &Track) {
        self.classes.begin(name);
        self.fields.clear();
        self.fields.extend(track.pid.to_le_bytes());
        self.fields.extend(track.tid.to_le_bytes());
        let comm = &track.comm[..track.comm.floor_char_boundary(PROCNAME_SIZE - 1)];
        self.fields.extend(comm.bytes().chain(std::iter::repeat(0)).take(PROCNAME_SIZE));
    }

    fn field(&mut self, name: &str, value: Scalar<'_>) {
        let mut word = |word: u64, kind| {
            self.fields.extend(word.to_le_bytes());
            kind
        };
        let kind = match value {
            Scalar::Signed(number) => word(number.cast_unsigned(), Type::Signed),
            Scalar::Unsigned(number) => word(number, Type::Unsigned),
            Scalar::Bool(truth) => word(truth.into(), Type::Unsigned),
            Scalar::Pointer(address) => word(address, Type::Address),
            Scalar::Float(number) => word(number.to_bits(), Type::Double),
            Scalar::Text(text) => {
                // A NUL would end the string early, and every later field would be misread.
                let text =
                    if text.contains('\0') { text.replace('\0', "␀").into() } else { text };
                self.fields.extend(text.bytes().chain([0]));
                if text.is_empty() { Type::EmptyString } else { Type::String }
            }
        };
        self.classes.add(name, kind);
    }

    fn values(&mut self, values: &[(&str, Value)]) {
        values.iter().for_each(|(name, value)| self.field(name, Scalar::of(value)));
    }

    fn end(&mut self, track: &Track) -> io::Result<()> {
        let class = self.classes.end(&mut self.metadata)?;
        self.streams.write(track, class, &self.fields)
    }
}

/// Stands for a function's address, which differs between processes and is not recorded.
fn address(function: FunctionId) -> u64 {
    (u64::from(function.0) + 1) << 4
}

/// Removes the streams of an earlier export. Nothing else is callscope's to remove.
fn clear(folder: &Path) -> io::Result<()> {
    let entries: Vec<_> = fs::read_dir(folder)?.collect::<io::Result<_>>()?;
    let is_ours = fs::read(folder.join(METADATA)).is_ok_and(|text| metadata::is_ours(&text));
    if !entries.is_empty() && !is_ours {
        let why = "the folder holds other files: name a new or empty one";
        return Err(io::Error::new(io::ErrorKind::DirectoryNotEmpty, why));
    }
    let mut streams = entries.iter().filter(|entry| streams::is_stream(&entry.file_name()));
    streams.try_for_each(|entry| fs::remove_file(entry.path()))
}

impl Format for Ctf {
    const MAX_DEPTH: usize = usize::MAX;

    fn start(&mut self, start: &Start) -> io::Result<()> {
        metadata::write_preamble(&mut self.metadata, &start.host, start.unix_time)
    }

    /// Every event carries its thread's name.
    fn name(&mut self, _: &Track) -> io::Result<()> {
        Ok(())
    }

    fn mark(&mut self, track: &Track, mark: &Mark<'_>) -> io::Result<()> {
        let name = match mark.phase {
            Phase::Begin => "lttng_ust_cyg_profile:func_entry",
            Phase::End => "lttng_ust_cyg_profile:func_exit",
            Phase::Instant => "callscope:hit",
        };
        self.names.entry(mark.function_id).or_insert_with(|| mark.function.name.clone());
        self.begin(name, track);
        self.field("addr", Scalar::Pointer(address(mark.function_id)));
        self.field("call_site", Scalar::Pointer(0));
        self.field("function", Scalar::Text((*mark.function.name).into()));
        self.field("object", Scalar::Text((*mark.function.object).into()));
        if let Some(cpu) = mark.cpu {
            self.field("cpu_id", Scalar::Unsigned(cpu.into()));
        }
        self.values(mark.notes);
        if let Some(result) = mark.result {
            self.field("value", Scalar::of(result));
        }
        self.classes.begin_args();
        self.values(mark.args);
        self.end(track)
    }

    fn lost(&mut self, track: &Track, count: u64) -> io::Result<()> {
        self.begin("callscope:lost", track);
        self.field("count", Scalar::Unsigned(count));
        self.end(track)
    }

    fn finish(&mut self) -> io::Result<()> {
        self.streams.flush()?;
        self.metadata.flush()?;
        let folder = self.folder.join(SYMBOLS_FOLDER);
        Destination::create_folder(&folder)?;
        let line = |(id, name): (_, &str)| format!("{:016x} T {}\n", address(id), escape(name));
        let map: String = self.names.iter().map(|(id, name)| line((*id, name))).collect();
        Destination::open(&folder.join("functions.txt"))?.claim()?.write_all(map.as_bytes())
    }
}
