//! Opens a recording, and gives access to its blocks.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use callscope_model::{Consumer, Item, Nanos};

use crate::block::{Header, Kind, PREAMBLE_SIZE, SIGNATURE};
use crate::definitions::{Definition, Parser};
use crate::index::{Entry, Source};
use crate::wire::{Flaw, Version};
use crate::{Damage, Error, Playback};

/// A part of the events that can be read alone: an events block, with any continuations.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    /// The earliest time in it.
    pub first: Nanos,
    /// The latest time in it.
    pub last: Nanos,
    /// How many records it holds.
    pub records: u64,
    /// Where in the file it starts.
    pub offset: u64,
    /// How many bytes it takes there.
    pub bytes: u64,
    /// Its place among the reader's `events`.
    pub(crate) entries: Range<usize>,
}

/// The definitions blocks, up to the first of which no copy can be read.
#[derive(Default)]
pub(crate) struct Definitions {
    pub blocks: Vec<Vec<Definition>>,
    /// Some block has only one sound copy.
    pub repaired: bool,
    /// How many were of kinds that a later release added.
    pub unknown: u64,
}

/// An open recording. Any number of threads may read it at once.
pub struct Reader {
    path: PathBuf,
    pub(crate) source: Arc<Source>,
    /// The copies of each definitions block, by its number.
    copies: BTreeMap<u32, Vec<Entry>>,
    definitions: OnceLock<Result<Definitions, Flaw>>,
    pub(crate) events: Vec<Entry>,
    blocks: Vec<Block>,
    /// The index's header, which a complete file has.
    pub(crate) totals: Option<Header>,
    /// The file's first bytes are damaged.
    pub(crate) repaired: bool,
}

impl Reader {
    /// Reads only the index, or without one only the headers of the blocks.
    pub fn open(path: &Path) -> Result<Reader, Error> {
        let unreadable = |cause| Error::Unreadable { path: path.to_owned(), cause };
        let source = open_seekable(path).and_then(Source::new).map_err(unreadable)?;
        let preamble = source.read(0, PREAMBLE_SIZE).map_err(unreadable)?;
        let version = preamble.strip_prefix(&SIGNATURE).and_then(|rest| rest.try_into().ok());
        let version = version.map(u32::from_le_bytes);
        if let Some(version) = version
            && version > Version::NEWEST as u32
        {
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
        let version_of_blocks = entries.first().and_then(|first| first.header.version());

        let mut reader = Reader {
            path: path.to_owned(),
            source: Arc::new(source),
            copies: BTreeMap::new(),
            definitions: OnceLock::new(),
            events: Vec::new(),
            blocks: Vec::new(),
            totals: None,
            repaired: version != version_of_blocks.map(|version| version as u32),
        };
        for entry in entries {
            reader.add(entry);
        }
        Ok(reader)
    }

    fn add(&mut self, entry: Entry) {
        let Entry { offset, header } = entry;
        let is_whole = offset + header.size() <= self.source.size;
        let is_next = self.events.last().is_none_or(|last| last.header.number < header.number);
        match header.kind() {
            Some(Kind::Definitions) => {
                self.copies.entry(header.definitions).or_default().push(entry);
            }
            Some(Kind::Events | Kind::Prelude | Kind::Continuation) if is_whole && is_next => {
                self.add_events(entry);
            }
            Some(Kind::Index) if is_whole => self.totals = Some(header),
            _ => {}
        }
    }

    fn add_events(&mut self, entry: Entry) {
        let Entry { offset, header } = entry;
        let index = self.events.len();
        self.events.push(entry);
        let block = Block {
            first: Nanos(header.first_ns),
            last: Nanos(header.last_ns),
            records: header.records.into(),
            offset,
            bytes: header.size(),
            entries: index..index + 1,
        };
        match self.blocks.last_mut() {
            Some(continued) if header.kind() == Some(Kind::Continuation) => {
                continued.first = continued.first.min(block.first);
                continued.last = continued.last.max(block.last);
                continued.records += block.records;
                continued.bytes += block.bytes;
                continued.entries.end = block.entries.end;
            }
            _ => self.blocks.push(block),
        }
    }

    /// The events, in order.
    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// Every definition that can be read, without the events.
    pub fn definitions(&self) -> Result<impl Iterator<Item = Item<'static>>, Error> {
        Ok(self.parsed_definitions()?.blocks.iter().flatten().map(Definition::item))
    }

    /// The whole stream, to be pulled a block at a time.
    pub fn play(&self) -> Result<Playback<'_>, Error> {
        Playback::new(self, 0..self.blocks.len())
    }

    /// Gives the whole stream to `consumer`, but for what is damaged.
    pub fn replay(&self, consumer: &mut dyn Consumer) -> Result<Damage, Error> {
        self.replay_blocks(0..self.blocks.len(), consumer)
    }

    /// Gives `consumer` a stream of its own made of these of [`Reader::blocks`]: the definitions,
    /// and then the events, with each thread's open frames before its first.
    pub fn replay_blocks(
        &self,
        blocks: Range<usize>,
        consumer: &mut dyn Consumer,
    ) -> Result<Damage, Error> {
        let mut playback = Playback::new(self, blocks)?;
        while playback.advance(consumer)? {}
        playback.finish(consumer)
    }

    pub(crate) fn parsed_definitions(&self) -> Result<&Definitions, Error> {
        match self.definitions.get_or_init(|| self.read_definitions()) {
            Ok(definitions) if !definitions.blocks.is_empty() => Ok(definitions),
            Ok(_) => Err(Error::NoDefinitions(self.path.clone())),
            Err(flaw) => Err(self.refusal(*flaw)),
        }
    }

    /// The error for a flaw that cannot be read around.
    pub(crate) fn refusal(&self, flaw: Flaw) -> Error {
        let path = self.path.clone();
        match flaw {
            Flaw::Malformed => Error::NoDefinitions(path),
            Flaw::Unknown => Error::UnknownFeature(path),
            Flaw::TooLarge => Error::TooLarge(path),
        }
    }

    fn read_definitions(&self) -> Result<Definitions, Flaw> {
        let mut definitions = Definitions::default();
        let mut parser = Parser::default();
        for copies in (0..).map_while(|number| self.copies.get(&number)) {
            let mut sound =
                copies.iter().filter_map(|copy| Some((copy.header, self.source.payload(copy)?)));
            let Some((header, payload)) = sound.next() else { break };
            match parser.parse(&payload, header.version().ok_or(Flaw::Unknown)?) {
                Ok(block) => definitions.blocks.push(block),
                Err(Flaw::Malformed) => break,
                Err(flaw) => return Err(flaw),
            }
            definitions.repaired |= sound.next().is_none() && self.totals.is_some();
        }
        definitions.unknown = parser.unknown;
        Ok(definitions)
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
