//! Decodes events blocks, on a second thread while the first uses the block before.

use std::io;
use std::ops::Range;
use std::sync::mpsc;
use std::thread;

use crate::events::{MAX_STEP_RECORDS, Step};
use crate::index::{Entry, Source};
use crate::records::{self, Columns};
use crate::section;
use crate::wire::{Decoder, Malformed, Result};

/// How many blocks are held at once: one in use, one being decoded, and one to even out the pace.
const BLOCKS_HELD: usize = 3;
/// Far more than a writer puts in a block, but a bound on what a forged one can expand to.
const MAX_STEPS: usize = 1 << 22;
const MAX_WORDS: usize = 1 << 27;

/// The contents of one events block.
#[derive(Default)]
pub struct Decoded {
    /// Each with the place of its records in `words`.
    steps: Vec<(Step, Range<usize>)>,
    words: Vec<u64>,
}

impl Decoded {
    /// The steps, each with the words of the records that it counts off.
    pub fn take(&mut self) -> impl Iterator<Item = (Step, &[u64])> {
        self.steps.drain(..).map(|(step, records)| (step, &self.words[records]))
    }

    /// Returns whether the block is sound.
    fn fill(&mut self, source: &Source, entry: &Entry) -> bool {
        source.payload(entry).is_some_and(|payload| self.decode(&payload).is_ok())
    }

    fn decode(&mut self, payload: &[u8]) -> Result<()> {
        self.steps.clear();
        let [steps, columns @ ..] = section::split::<{ 1 + records::SECTIONS }>(payload)?;
        let columns = Columns::new(columns)?;
        let (mut steps, mut records, mut end) = (Decoder::new(&steps), columns.reader(), 0);
        while !steps.is_empty() {
            let step = steps.get()?;
            let count = match step {
                Step::Records { count, .. } | Step::ThreadState { open_records: count, .. } => {
                    count
                }
                _ => 0,
            };
            if count > MAX_STEP_RECORDS || self.steps.len() > MAX_STEPS || end > MAX_WORDS {
                return Err(Malformed);
            }
            let start = end;
            end = records.read(count, &mut self.words, start)?;
            self.steps.push((step, start..end));
        }
        Ok(())
    }
}

/// Lends each block to `visit`, with its index among `entries`. It is `None` if it is damaged.
pub fn for_each(
    source: &Source,
    entries: &[Entry],
    mut visit: impl FnMut(usize, Option<&mut Decoded>) -> io::Result<()>,
) -> io::Result<()> {
    thread::scope(|scope| {
        let (give_back, spent) = mpsc::channel::<Decoded>();
        let (hand_over, filled) = mpsc::channel();
        let read_ahead = move || {
            let fresh = std::iter::repeat_with(Decoded::default).take(BLOCKS_HELD);
            entries.iter().zip(fresh.chain(spent)).try_for_each(|(entry, mut block)| {
                hand_over.send((block.fill(source, entry), block)).ok()
            })
        };
        if entries.len() > 1 && thread::Builder::new().spawn_scoped(scope, read_ahead).is_ok() {
            return filled.into_iter().enumerate().try_for_each(
                |(index, (is_sound, mut block))| {
                    visit(index, is_sound.then_some(&mut block))?;
                    // After the last block, the other thread wants no more.
                    let _ = give_back.send(block);
                    Ok(())
                },
            );
        }
        let mut block = Decoded::default();
        entries.iter().enumerate().try_for_each(|(index, entry)| {
            visit(index, block.fill(source, entry).then_some(&mut block))
        })
    })
}
