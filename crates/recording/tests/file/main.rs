//! Recordings of made-up programs, written, harmed and read back.

mod damage;
mod deep;
mod flight;
mod forged;
mod fuzz;
mod program;
mod storing;

use std::io;
use std::path::Path;

use callscope_model::{Consumer, Item, Record, Thread};
use callscope_recording::{Damage, Error, Reader};
use callscope_report::{Format, Style, printer};
use callscope_tree::{Builder, Filter};

/// A stream, in a form that does not depend on how its records were batched.
#[derive(Clone, Debug, PartialEq)]
enum Fact {
    Record(Thread, Vec<u64>),
    Open(Thread, Vec<u64>),
    Lost(u64),
    Other(String),
}

#[derive(Default)]
struct Facts(Vec<Fact>);

impl Facts {
    fn records(&self) -> impl Iterator<Item = &Fact> {
        self.0.iter().filter(|fact| matches!(fact, Fact::Record(..)))
    }

    fn lost(&self) -> u64 {
        self.0.iter().map(|fact| if let Fact::Lost(count) = fact { *count } else { 0 }).sum()
    }
}

impl Consumer for Facts {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        match item {
            Item::Records { thread, words } => {
                self.0
                    .extend(Record::all(words).map(|one| Fact::Record(thread, one.words().into())));
            }
            Item::Open { thread, words } => self.0.push(Fact::Open(thread, words.into())),
            Item::Lost { thread: Thread { pid: 0, .. }, count, .. } => {
                self.0.push(Fact::Lost(count))
            }
            other => self.0.push(Fact::Other(format!("{other:?}"))),
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn replay(path: &Path) -> Result<(Facts, Damage), Error> {
    let mut facts = Facts::default();
    let damage = Reader::open(path)?.replay(&mut facts)?;
    Ok((facts, damage))
}

/// The place and kind of each block of an undamaged file, read as the format's page describes.
fn layout(file: &[u8]) -> Vec<(std::ops::Range<usize>, u32)> {
    let field = |at: usize| u32::from_le_bytes(file[at..at + 4].try_into().unwrap());
    let block = |start| {
        (start < file.len())
            .then(|| (start..start + 64 + field(start + 52) as usize, field(start + 4)))
    };
    std::iter::successors(block(16), |(range, _)| block(range.end)).collect()
}

fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}

/// The lines of the JSON replay.
fn printed(path: &Path) -> Result<Vec<String>, Error> {
    let out = tempfile::NamedTempFile::new()?;
    let printer = printer(Format::Json, Box::new(out.reopen()?), Style::default());
    let mut builder = Builder::new(printer, Filter::default());
    Reader::open(path)?.replay(&mut builder)?;
    builder.finish()?;
    Ok(std::fs::read_to_string(out.path())?.lines().map(String::from).collect())
}
