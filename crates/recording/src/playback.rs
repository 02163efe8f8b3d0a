//! Reads a recording at its user's pace, so that two can be walked side by side.

use std::ops::Range;

use callscope_model::Consumer;

use crate::block::Kind;
use crate::decoded::ReadAhead;
use crate::index::Entry;
use crate::replay::Replay;
use crate::wire::Flaw;
use crate::{Damage, Error, Reader};

/// A place in a recording. Every call must be given the same consumer.
pub struct Playback<'a> {
    reader: &'a Reader,
    replay: Replay<'a>,
    decoder: ReadAhead,
    /// The reader's events that are still to come.
    entries: Range<usize>,
}

impl<'a> Playback<'a> {
    /// Starts at the first of these of [`Reader::blocks`].
    pub(crate) fn new(reader: &'a Reader, blocks: Range<usize>) -> Result<Playback<'a>, Error> {
        let start_of = |block| {
            let block = reader.blocks().get(block);
            block.map_or(reader.events.len(), |block: &crate::Block| block.entries.start)
        };
        let entries = start_of(blocks.start)..start_of(blocks.end.max(blocks.start));
        let mut start = reader.events.get(entries.start).map(|entry| entry.header);
        // Blocks that are missing before the first one are damage, unless it is a prelude.
        start.take_if(|first| entries.start == 0 && first.kind() != Some(Kind::Prelude));
        Ok(Playback {
            reader,
            replay: Replay::new(&reader.parsed_definitions()?.blocks, start),
            decoder: ReadAhead::start(&reader.source, &reader.events[entries.clone()]),
            entries,
        })
    }

    /// How many of [`Reader::blocks`] have been given in full.
    pub fn blocks_done(&self) -> usize {
        self.reader.blocks().partition_point(|block| block.entries.end <= self.entries.start)
    }

    /// Gives the next few events to `consumer`, after any definitions that they need. Returns
    /// `false` if there were none left.
    pub fn advance(&mut self, consumer: &mut dyn Consumer) -> Result<bool, Error> {
        let Some(index) = self.entries.next() else { return Ok(false) };
        let entry: &Entry = &self.reader.events[index];
        let events = match self.decoder.next(entry) {
            Ok(events) => Some(events),
            Err(Flaw::Malformed) => None,
            Err(flaw) => return Err(self.reader.refusal(flaw)),
        };
        self.replay.block(&entry.header, events, consumer)?;
        Ok(true)
    }

    /// Gives what follows the last events, and says what could not be given.
    pub fn finish(self, consumer: &mut dyn Consumer) -> Result<Damage, Error> {
        let Playback { reader, replay, entries, .. } = self;
        let is_at_end = entries.start == reader.events.len();
        let totals = if is_at_end { reader.totals.as_ref() } else { None };
        let mut damage = replay.finish(totals, consumer)?;
        let definitions = reader.parsed_definitions()?;
        damage.truncated = is_at_end && totals.is_none();
        damage.repaired = reader.repaired || definitions.repaired;
        damage.unknown += definitions.unknown;
        Ok(damage)
    }
}
