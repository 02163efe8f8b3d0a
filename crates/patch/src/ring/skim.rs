//! Passes over a ring's old records, and reads only enough of them to know which calls are open.
//!
//! On one stack, a return makes void every earlier record at or below its stack pointer. So the
//! chunks are searched from the last, and one is read only if it goes higher than every return that
//! has been found. In a busy thread that is a few chunks in a hundred.

use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use callscope_contract::{Ring, chunks};
use callscope_model::{Consumer, Item, Record};

use super::{Pass, RingReader, Unwind};

/// Stack pointers this far apart may be on different stacks, where that rule does not hold.
const FAR: u64 = 4 << 20;

/// The records of one chunk.
struct Chunk {
    positions: Range<u64>,
    highest: u64,
}

/// What is left of some chunks.
#[derive(Default)]
struct Remains {
    /// The highest stack pointer of any return.
    returned: u64,
    /// The records that no return makes void, newest first.
    records: Vec<Vec<u64>>,
}

/// Keeps the records of a stream.
struct Collector(Vec<u64>);

impl Consumer for Collector {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        if let Item::Records { words, .. } = item {
            self.0.extend_from_slice(words);
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl RingReader {
    /// Passes over all but about the last `keep` bytes up to the mark. Returns false, with nothing
    /// passed over, if those records have to be read in full.
    pub fn skim(
        &mut self,
        ring: Ring<'_>,
        notes: &[AtomicU64],
        keep: u64,
        pass: &mut Pass<'_>,
        unwind: Unwind<'_>,
    ) -> io::Result<bool> {
        if self.unread() > ring.bytes() {
            return Ok(false);
        }
        let chunks = self.take_chunks(ring, notes, self.mark.saturating_sub(keep));
        let (Some(last), Some(remains)) =
            (chunks.last(), self.remains(ring, &chunks, pass, unwind)?)
        else {
            return Ok(false);
        };
        self.position = last.positions.end;
        let words: Vec<u64> = remains.records.into_iter().rev().flatten().collect();
        let thread = self.thread;
        pass.out.accept(Item::Skimmed { thread, returned: remains.returned, words: &words })?;
        // A return among the dropped records would leave its call open.
        let time =
            self.next_ticks(ring).map_or(pass.now, |it| pass.clock.to_nanos(it).min(pass.now));
        self.report_losses(ring.block.lost.load(Relaxed), time, pass)?;
        Ok(true)
    }

    /// The unread chunks that lie wholly before `until`. Their notes are cleared for the next lap.
    fn take_chunks(&self, ring: Ring<'_>, notes: &[AtomicU64], until: u64) -> Vec<Chunk> {
        let mut found = Vec::new();
        let mut start = self.position;
        for number in self.position / chunks::BYTES..until / chunks::BYTES {
            let notes = chunks::notes(notes, ring.bytes(), number * chunks::BYTES);
            let highest = notes.highest.swap(0, Relaxed);
            let end = notes.end.load(Relaxed);
            if start < end && end <= self.mark && end.is_multiple_of(8) {
                found.push(Chunk { positions: start..end, highest });
                start = end;
            }
        }
        found
    }

    /// `None` if the thread seems to have been on more than one stack.
    fn remains(
        &self,
        ring: Ring<'_>,
        chunks: &[Chunk],
        pass: &mut Pass<'_>,
        unwind: Unwind<'_>,
    ) -> io::Result<Option<Remains>> {
        let mut remains = Remains::default();
        let top = chunks.iter().map(|chunk| chunk.highest).max().unwrap_or(0);
        for chunk in chunks.iter().rev() {
            if top - chunk.highest >= FAR {
                return Ok(None);
            }
            if chunk.highest <= remains.returned {
                continue;
            }
            let words = self.look_at(ring, chunk, pass, unwind)?;
            for record in Vec::from_iter(Record::all(&words)).into_iter().rev() {
                let sp = record.stack_pointer();
                if top.abs_diff(sp) >= FAR {
                    return Ok(None);
                }
                if sp <= remains.returned {
                    continue;
                }
                if pass.sites.get(record.site().0 as usize).is_some_and(|site| site.is_return) {
                    remains.returned = sp;
                } else {
                    remains.records.push(record.words().to_vec());
                }
            }
        }
        Ok(Some(remains))
    }

    /// A chunk's records, checked and with their times.
    fn look_at(
        &self,
        ring: Ring<'_>,
        chunk: &Chunk,
        pass: &mut Pass<'_>,
        unwind: Unwind<'_>,
    ) -> io::Result<Vec<u64>> {
        let Range { start: position, end: mark } = chunk.positions;
        let mut reader = RingReader { position, mark, only_looks: true, ..*self };
        let mut records = Collector(Vec::new());
        let mut pass =
            Pass { out: &mut records, buffer: &mut *pass.buffer, inbox: &mut *pass.inbox, ..*pass };
        reader.drain(ring, &mut pass, None, unwind)?;
        Ok(records.0)
    }
}
