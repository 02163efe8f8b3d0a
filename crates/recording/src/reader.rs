//! Opens a recording, and gives access to its blocks.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use callscope_model::Consumer;

use crate::block::{Header, Kind, PREAMBLE_SIZE, SIGNATURE, VERSION};
use crate::definitions::{self, Definition};
use crate::index::{Entry, Source};
use crate::replay::Replay;
use crate::{Damage, decoded};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{} is not a callscope recording", .0.display())]
    Foreign(PathBuf),
    #[error("{} is empty, not a callscope recording", .0.display())]
    Empty(PathBuf),
    #[error(
        "{} is in recording format version {version}, and this callscope reads only up to version \
         {VERSION}: use a newer callscope",
        path.display()
    )]
    Newer { path: PathBuf, version: u32 },
    #[error(
        "{} is truncated or damaged where its definitions should be, so nothing in it can be read",
        .0.display()
    )]
    NoDefinitions(PathBuf),
    #[error("cannot write the output")]
    Consumer(#[from] io::Error),
}

/// What the index says about one events block. Times are `CLOCK_MONOTONIC` nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub first_ns: u64,
    pub last_ns: u64,
    pub records: u32,
    /// Its place in the file.
    pub offset: u64,
    pub bytes: u64,
}

/// The definitions blocks, up to the first of which no copy can be read.
struct Definitions {
    blocks: Vec<Vec<Definition>>,
    repaired: bool,
}

pub struct Reader {
    path: PathBuf,
    source: Source,
    /// The copies of each definitions block, by its number.
    copies: BTreeMap<u32, Vec<Entry>>,
    definitions: OnceLock<Definitions>,
    events: Vec<Entry>,
    blocks: Vec<Block>,
    /// The index's header, which a complete file has.
    totals: Option<Header>,
    repaired: bool,
}

impl Reader {
    /// Reads only the index, or without one only the headers of the blocks.
    pub fn open(path: &Path) -> Result<Reader, Error> {
        let unreadable = |cause| Error::Unreadable { path: path.to_owned(), cause };
        let source = open_seekable(path).and_then(Source::new).map_err(unreadable)?;
        let preamble = source.read(0, PREAMBLE_SIZE).map_err(unreadable)?;
        let version = preamble.strip_prefix(&SIGNATURE).and_then(|rest| rest.try_into().ok());
        let version = version.map(u32::from_le_bytes);
        if let Some(version) = version.filter(|version| *version > VERSION) {
            return Err(Error::Newer { path: path.to_owned(), version });
        }
        if preamble.is_empty() {
            return Err(Error::Empty(path.to_owned()));
        }
        let listed = source.listed();
        // Blocks in their right places show a recording whose signature is damaged.
        let has_signature = preamble.iter().zip(SIGNATURE).all(|(have, want)| *have == want);
        if !has_signature && listed.is_none() && source.entry_at(PREAMBLE_SIZE).is_none() {
            return Err(Error::Foreign(path.to_owned()));
        }
        let entries = listed.unwrap_or_else(|| source.search());

        let mut reader = Reader {
            path: path.to_owned(),
            source,
            copies: BTreeMap::new(),
            definitions: OnceLock::new(),
            events: Vec::new(),
            blocks: Vec::new(),
            totals: None,
            repaired: version != Some(VERSION),
        };
        entries.into_iter().for_each(|entry| reader.add(entry));
        Ok(reader)
    }

    fn add(&mut self, entry: Entry) {
        let Entry { offset, header } = entry;
        let is_whole = offset + header.size() <= self.source.size;
        let is_next = self.events.last().is_none_or(|last| last.header.number < header.number);
        match header.kind() {
            Some(Kind::Definitions) => {
                self.copies.entry(header.definitions).or_default().push(entry)
            }
            Some(Kind::Events | Kind::Prelude) if is_whole && is_next => {
                let Header { first_ns, last_ns, records, .. } = header;
                self.blocks.push(Block {
                    first_ns,
                    last_ns,
                    records,
                    offset,
                    bytes: header.size(),
                });
                self.events.push(entry);
            }
            Some(Kind::Index) if is_whole => self.totals = Some(header),
            _ => {}
        }
    }

    /// The events blocks, in order.
    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// Gives the whole stream to `consumer`, but for what is damaged.
    pub fn replay(&self, consumer: &mut dyn Consumer) -> Result<Damage, Error> {
        self.replay_with_progress(consumer, &mut |_| {})
    }

    /// As [`Reader::replay`], telling `progress` how many of [`Reader::blocks`] are done.
    pub fn replay_with_progress(
        &self,
        consumer: &mut dyn Consumer,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Damage, Error> {
        self.replay_range(0..self.events.len(), consumer, progress)
    }

    /// Gives `consumer` a stream of its own made of these of [`Reader::blocks`]: the definitions,
    /// and then the events, with each thread's open frames before its first.
    pub fn replay_blocks(
        &self,
        blocks: Range<usize>,
        consumer: &mut dyn Consumer,
    ) -> Result<Damage, Error> {
        self.replay_range(blocks, consumer, &mut |_| {})
    }

    fn replay_range(
        &self,
        range: Range<usize>,
        consumer: &mut dyn Consumer,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Damage, Error> {
        let definitions = self.definitions.get_or_init(|| self.read_definitions());
        if definitions.blocks.is_empty() {
            return Err(Error::NoDefinitions(self.path.clone()));
        }
        let entries = self.events.get(range.start..range.end.min(self.events.len()));
        let entries = entries.unwrap_or_default();
        let first = self.events.get(range.start).map(|entry| entry.header);
        let start = first.filter(|first| range.start > 0 || first.kind() == Some(Kind::Prelude));
        let mut replay = Replay::new(&definitions.blocks, start, consumer);
        decoded::for_each(&self.source, entries, |index, events| {
            replay.block(&entries[index].header, events)?;
            progress(range.start + index + 1);
            Ok(())
        })?;
        let at_end = range.end >= self.events.len();
        let damage = replay.finish(self.totals.as_ref().filter(|_| at_end))?;
        let truncated = at_end && self.totals.is_none();
        Ok(Damage { truncated, repaired: self.repaired || definitions.repaired, ..damage })
    }

    fn read_definitions(&self) -> Definitions {
        let mut definitions = Definitions { blocks: Vec::new(), repaired: false };
        for copies in (0..).map_while(|number| self.copies.get(&number)) {
            let sound: Vec<_> =
                copies.iter().filter_map(|copy| self.source.payload(copy)).collect();
            let Some(Ok(block)) = sound.first().map(|payload| definitions::parse(payload)) else {
                break;
            };
            definitions.blocks.push(block);
            definitions.repaired |= sound.len() < 2 && self.totals.is_some();
        }
        definitions
    }
}

/// Copies a pipe to a temporary file, since the reader looks ahead for the index and for copies.
fn open_seekable(path: &Path) -> io::Result<File> {
    let mut file = File::open(path)?;
    if file.metadata()?.is_file() {
        return Ok(file);
    }
    let mut copy = tempfile::tempfile()?;
    let mut start = Vec::new();
    (&file).take(SIGNATURE.len() as u64).read_to_end(&mut start)?;
    io::copy(&mut start.as_slice(), &mut copy)?;
    // Something else may never end.
    if start == SIGNATURE {
        io::copy(&mut file, &mut copy)?;
    }
    Ok(copy)
}
