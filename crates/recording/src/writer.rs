//! Takes a stream, cuts it into blocks, and stores them: as they come, or the newest on demand.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use callscope_model::{Consumer, Finish, Item, Nanos, Record, Thread};

use crate::block::{Header, Kind, Sealed};
use crate::definitions::{self, Definition};
use crate::destination::Destination;
use crate::events::{Events, Mapping, Step};
use crate::flight::Flight;
use crate::output::Output;
use crate::state::State;
use crate::wire::Encoder;

/// A block's size before it is coded. Blocks start small and grow with the recording, so that one
/// damaged block is always a small part of the whole.
const MIN_BLOCK_WORDS: usize = 1 << 10;
const MAX_BLOCK_WORDS: usize = 1 << 18;
const MAX_FLIGHT_BLOCK_WORDS: usize = 1 << 22;
const BLOCKS_TO_A_RECORDING: usize = 32;
/// A block that restates more words than this is continued, until it has twice as many of its own.
/// So a file grows with its calls, and not with the depth of their stacks.
const CHEAP_TO_RESTATE: usize = 1 << 10;
const DEFINITIONS_BLOCK_BYTES: usize = 64 << 10;
/// How long `flush` may leave events in memory, in the hope of a fuller block.
const PATIENCE: Duration = Duration::from_millis(100);

enum Store {
    /// The run has not started, so the file may not be touched yet.
    Waiting(Vec<Sealed>),
    Streaming(Output<File>),
    Flight(Flight),
}

/// Stores a stream in a file. Its errors name the file.
pub struct Writer {
    path: PathBuf,
    destination: Destination,
    store: Store,
    /// Counts what has been sealed: the header of the next block starts as a copy.
    totals: Header,
    sealed_words: usize,
    max_block_words: usize,
    last_sealed: Instant,
    /// How many more words must be written before it is worth restating open frames again. Until
    /// then, each block continues the one before.
    words_until_restating: usize,
    /// How many functions have been defined.
    functions: u64,
    is_finished: bool,
    definitions: Encoder,
    events: Events,
    state: State,
}

impl Writer {
    /// Opens the file, with mode 0600. What it holds stays until [`Writer::started`].
    pub fn create(path: &Path) -> io::Result<Writer> {
        let destination = Destination::open(path).map_err(|error| with_path(path, &error))?;
        Ok(Writer::new(destination, path))
    }

    /// Makes it a flight recorder, which keeps about the newest `bytes` of coded events and touches
    /// the file only to dump them. It must not have been given any item yet.
    #[must_use]
    pub fn keeping_last(mut self, bytes: u64) -> Writer {
        // A word is seldom coded in more than 4 bytes, so the budget holds 8 blocks or more.
        self.max_block_words = ((bytes / 32) as usize).clamp(MIN_BLOCK_WORDS, MAX_BLOCK_WORDS);
        self.store = Store::Flight(Flight::new(bytes));
        self.destination.remove_placeholder();
        self
    }

    /// `path` is what its errors call the file.
    pub fn new(destination: Destination, path: &Path) -> Writer {
        let mut totals = Header::default();
        totals.recording = RandomState::new().hash_one(path);
        Writer {
            path: path.to_owned(),
            destination,
            store: Store::Waiting(Vec::new()),
            totals,
            sealed_words: 0,
            max_block_words: MAX_BLOCK_WORDS,
            last_sealed: Instant::now(),
            words_until_restating: 0,
            functions: 0,
            is_finished: false,
            definitions: Encoder::default(),
            events: Events::new(),
            state: State::default(),
        }
    }

    /// Sends every record the general way. What is stored must be the same, which tests check.
    #[must_use]
    pub fn without_fast_paths(mut self) -> Writer {
        self.events.turn_off_fast_paths();
        self.state.without_fast_paths = true;
        self
    }

    /// The run is under way, so an earlier recording at this path may now be overwritten.
    pub fn started(&mut self) -> io::Result<()> {
        self.naming_errors(|writer| {
            let Store::Waiting(blocks) = &writer.store else { return Ok(()) };
            let mut output = Output::new(writer.destination.claim()?)?;
            blocks.iter().try_for_each(|block| output.push(block))?;
            writer.store = Store::Streaming(output);
            writer.seal()
        })
    }

    /// Writes what a flight recorder holds, in place of its last dump. Others do nothing.
    ///
    /// Every record before `now` must have been given. Calls that are open are shown as lasting
    /// until then.
    pub fn dump(&mut self, now: Nanos) -> io::Result<()> {
        let finish =
            Finish { time: now, probed: self.functions, is_dump: true, ..Finish::default() };
        self.write_flight(if self.is_finished { None } else { Some(finish) })
    }

    /// `finish` ends this file, while the stream goes on.
    fn write_flight(&mut self, finish: Option<Finish>) -> io::Result<()> {
        if !matches!(self.store, Store::Flight(_)) {
            return Ok(());
        }
        self.naming_errors(|writer| {
            writer.seal()?;
            let Store::Flight(flight) = &writer.store else { return Ok(()) };
            let prelude = flight.cut().map(|oldest| prelude(oldest, &writer.state));
            let mut totals = writer.totals;
            let ending = finish.map(|finish| {
                let mut encoder = Encoder::default();
                encoder.put_sized(&Definition::Finish(finish));
                Sealed::new(Kind::Definitions, totals, definitions::payload(&encoder))
            });
            totals.definitions += u32::from(ending.is_some());
            writer.destination.replace(|file| {
                let mut output = Output::new(file)?;
                for block in
                    flight.definitions().chain(&prelude).chain(flight.events()).chain(&ending)
                {
                    output.push(block)?;
                }
                output.finish(totals)
            })
        })
    }

    /// How many calls it has been given.
    pub fn calls(&self) -> u64 {
        self.state.calls
    }

    /// Writes everything that is left, and the index.
    pub fn close(self) -> io::Result<()> {
        self.close_then(drop)
    }

    /// The same, for a process that is about to exit. It spares the time that freeing all of a
    /// large program's definitions would take.
    pub fn close_for_exit(self) -> io::Result<()> {
        self.close_then(std::mem::forget)
    }

    fn close_then(mut self, dispose: fn(State)) -> io::Result<()> {
        self.started()?;
        self.write_flight(None)?;
        self.naming_errors(Writer::seal)?;
        dispose(self.state);
        let Store::Streaming(output) = self.store else { return Ok(()) };
        output.finish(self.totals).map_err(|error| with_path(&self.path, &error))
    }

    fn naming_errors(&mut self, work: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<()> {
        work(self).map_err(|error| with_path(&self.path, &error))
    }

    fn add(&mut self, item: Item<'_>) -> io::Result<()> {
        match item {
            Item::Start(start) => {
                self.totals.last_ns = start.time.0;
                self.define(&Definition::Start(start))
            }
            Item::Object(object) => self.define(&Definition::Object(object)),
            Item::Function(id, function) => {
                self.functions += 1;
                self.define(&Definition::Function(id, function))
            }
            Item::Site(site) => self.define(&Definition::Site(site)),
            Item::Skipped(refusal) => self.define(&Definition::Skipped(refusal)),
            Item::Crashed(crash) => self.define(&Definition::Crashed(crash)),
            Item::Finish(finish) => {
                self.is_finished = true;
                self.define(&Definition::Finish(finish))
            }
            Item::Records { thread, words } | Item::Open { thread, words } => {
                self.records(thread, words)
            }
            Item::Mapped { pid, object, bias, range } => {
                self.step(Step::Mapped { pid, mapping: Mapping { object, bias, range } })
            }
            Item::Totals(_) => Ok(()),
            Item::Skimmed { thread, .. } => {
                self.give_up_events_of(thread)?;
                self.state.skim(item)
            }
            Item::Named { thread, comm } => self.step(Step::Named { thread, comm: comm.into() }),
            Item::Repeat { thread, site, stack_pointer } => {
                self.step(Step::Repeat { thread, site, stack_pointer })
            }
            Item::Lost { thread, time, count } => self.step(Step::Lost { thread, time, count }),
            Item::Inherited { thread, stack_pointer } => {
                self.step(Step::Inherited { thread, stack_pointer })
            }
            Item::Ended { thread, time, cause } => self.step(Step::Ended { thread, time, cause }),
            Item::Milestone { thread, time, milestone } => {
                self.step(Step::Milestone { thread, time, milestone })
            }
        }
    }

    fn define(&mut self, definition: &Definition) -> io::Result<()> {
        // Pending definitions are stored before pending events, so they must not be the newer.
        if self.events.has_records() {
            self.seal()?;
        }
        self.definitions.put_sized(definition);
        self.state.define(definition.item())?;
        if self.definitions.size() >= DEFINITIONS_BLOCK_BYTES {
            self.seal_definitions()?;
        }
        Ok(())
    }

    fn step(&mut self, step: Step) -> io::Result<()> {
        self.state.add_step(&step, &mut self.events)?;
        self.seal_if_full()
    }

    fn records(&mut self, thread: Thread, mut words: &[u64]) -> io::Result<()> {
        while Record::split(words).is_some() {
            words = &words[self.state.add_run(thread, words, &mut self.events)?..];
            self.seal_if_full()?;
        }
        Ok(())
    }

    /// Gives up every block that mentions a thread, and so all before those. Its next mention then
    /// restates its open frames, and a reader starts from that.
    fn give_up_events_of(&mut self, thread: Thread) -> io::Result<()> {
        let Some(last) = self.state.last_mention(thread) else { return Ok(()) };
        if last >= self.totals.number {
            self.seal()?;
        }
        match &mut self.store {
            Store::Flight(flight) => flight.give_up_through(last),
            _ => return Err(io::Error::other("only a flight recorder may leave records unread")),
        }
        Ok(())
    }

    fn seal_if_full(&mut self) -> io::Result<()> {
        let usual = self.sealed_words / BLOCKS_TO_A_RECORDING;
        let usual = usual.clamp(MIN_BLOCK_WORDS, self.max_block_words);
        // A flight recorder gives up its oldest blocks, so none may continue another. They grow.
        let is_too_soon = matches!(self.store, Store::Flight(_))
            && self.events.words() < MAX_FLIGHT_BLOCK_WORDS.min(2 * self.events.restated_words());
        if self.events.words() >= usual && !is_too_soon { self.seal() } else { Ok(()) }
    }

    /// Stores everything that is pending.
    fn seal(&mut self) -> io::Result<()> {
        self.last_sealed = Instant::now();
        self.seal_definitions()?;
        if self.events.is_empty() {
            return Ok(());
        }
        let kind = if self.words_until_restating > 0 { Kind::Continuation } else { Kind::Events };
        let restated = self.events.restated_words();
        if restated > CHEAP_TO_RESTATE && !matches!(self.store, Store::Flight(_)) {
            self.words_until_restating += 2 * restated;
        }
        self.words_until_restating = self.words_until_restating.saturating_sub(self.events.words());
        if self.words_until_restating == 0 {
            self.state.next_block();
        }
        self.sealed_words += self.events.words();
        let mut header = self.totals;
        let payload = self.events.take(&mut header);
        self.totals.number += 1;
        self.totals.records_before += u64::from(header.records);
        self.totals.last_ns = header.last_ns;
        self.store(Sealed::new(kind, header, payload))
    }

    fn seal_definitions(&mut self) -> io::Result<()> {
        if self.definitions.size() == 0 {
            return Ok(());
        }
        let payload = definitions::payload(&std::mem::take(&mut self.definitions));
        let block = Sealed::new(Kind::Definitions, self.totals, payload);
        self.totals.definitions += 1;
        self.store(block)
    }

    fn store(&mut self, block: Sealed) -> io::Result<()> {
        match &mut self.store {
            Store::Waiting(blocks) => blocks.push(block),
            Store::Streaming(output) => output.push(&block)?,
            Store::Flight(flight) => flight.push(block),
        }
        Ok(())
    }
}

impl Consumer for Writer {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        self.naming_errors(|writer| writer.add(item))
    }

    fn flush(&mut self) -> io::Result<()> {
        if matches!(self.store, Store::Streaming(_)) && self.last_sealed.elapsed() >= PATIENCE {
            self.naming_errors(Writer::seal)?;
        }
        Ok(())
    }
}

/// The block that goes before `oldest` in a dump. It holds the threads that have been quiet since
/// then, which in a hang are the ones that matter.
fn prelude(oldest: Header, state: &State) -> Sealed {
    let mut events = Events::new();
    state.restate_quiet_since(oldest.number, &mut events);
    let mut header = oldest;
    header.number -= 1;
    header.last_ns = oldest.first_ns;
    let payload = events.take(&mut header);
    Sealed::new(Kind::Prelude, header, payload)
}

fn with_path(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display()))
}
