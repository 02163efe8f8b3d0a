//! Decodes events blocks, on a second thread while the first uses the block before.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use crate::allowance::Allowance;
use crate::events::Step;
use crate::index::{Entry, Source};
use crate::records::{self, Columns};
use crate::section;
use crate::wire::{Decoder, Flaw, Malformed, Result};

/// How many blocks are held at once: one in use, one being decoded, and one to even out the pace.
const BLOCKS_HELD: usize = 3;

/// The contents of one events block.
#[derive(Default)]
pub struct Decoded {
    /// Each with the place of its records in `words`.
    steps: Vec<(Step, Range<usize>)>,
    words: Vec<u64>,
    /// How many steps were of kinds that a later release added.
    pub unknown: u64,
}

impl Decoded {
    /// The steps, each with the words of the records that it counts off.
    pub fn take(&mut self) -> impl Iterator<Item = (Step, &[u64])> {
        self.steps.drain(..).map(|(step, records)| (step, &self.words[records]))
    }

    fn fill(&mut self, source: &Source, entry: &Entry) -> Result<()> {
        self.steps.clear();
        self.unknown = 0;
        let payload = source.payload(entry).ok_or(Malformed)?;
        let version = entry.header.version().ok_or(Flaw::Unknown)?;
        let mut allowance = Allowance::default();
        allowance.grant_for(&payload);
        let [steps, columns @ ..] =
            section::split::<{ 1 + records::SECTIONS }>(&payload, &mut allowance)?;
        let columns = Columns::new(columns, &mut allowance)?;
        let mut records = columns.reader();
        let mut steps = Decoder::new(&steps, version, allowance);
        let mut end = 0;
        while !steps.is_empty() {
            let Some(step) = steps.get_item::<Step>()? else {
                self.unknown += 1;
                continue;
            };
            let start = end;
            let limit = start + steps.allowance.left() / size_of::<u64>();
            end = records.read(step.records(), &mut self.words, start..limit)?;
            steps.allowance.spend((end - start) * size_of::<u64>())?;
            // The consumer is quicker over one long run than over many short ones.
            if let Step::Records { thread, count } = step
                && let Some((Step::Records { thread: same, count: total }, words)) =
                    self.steps.last_mut()
                && *same == thread
            {
                *total += count;
                words.end = end;
            } else {
                self.steps.push((step, start..end));
            }
        }
        Ok(())
    }
}

/// The channels to the second thread, which ends when they are dropped.
struct Helper {
    filled: Receiver<(Result<()>, Decoded)>,
    spent: Sender<Decoded>,
}

/// Decodes a list of blocks, which must be asked for in order.
pub struct ReadAhead {
    source: Arc<Source>,
    /// `None` if there is only one block, or no thread could be started.
    helper: Option<Helper>,
    current: Decoded,
}

impl ReadAhead {
    pub fn start(source: &Arc<Source>, entries: &[Entry]) -> ReadAhead {
        let mut helper = None;
        if entries.len() > 1 {
            helper = Helper::start(source.clone(), entries.to_vec());
        }
        ReadAhead { source: source.clone(), helper, current: Decoded::default() }
    }

    pub fn next(&mut self, entry: &Entry) -> Result<&mut Decoded> {
        if let Some(helper) = &self.helper {
            // After the last block, the other thread wants no more.
            let _ = helper.spent.send(std::mem::take(&mut self.current));
            let (outcome, block) = helper.filled.recv().expect("the decoding thread has panicked");
            self.current = block;
            outcome?;
        } else {
            self.current.fill(&self.source, entry)?;
        }
        Ok(&mut self.current)
    }
}

impl Helper {
    fn start(source: Arc<Source>, entries: Vec<Entry>) -> Option<Helper> {
        let (spent, to_fill) = mpsc::channel();
        let (hand_over, filled) = mpsc::channel();
        let decode_all = move || {
            let fresh = std::iter::repeat_with(Decoded::default).take(BLOCKS_HELD - 1);
            for (entry, mut block) in entries.iter().zip(fresh.chain(to_fill)) {
                let outcome = block.fill(&source, entry);
                if hand_over.send((outcome, block)).is_err() {
                    return;
                }
            }
        };
        if let Err(error) = thread::Builder::new().spawn(decode_all) {
            log::info!("decoding on one thread, as a second cannot be started: {error}");
            return None;
        }
        Some(Helper { filled, spent })
    }
}
