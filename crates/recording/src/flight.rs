//! The blocks that a flight recorder keeps in memory.

use std::collections::VecDeque;

use crate::block::{Header, Kind, Sealed};

/// The newest block may hold no more than the end of a thread, so the one before it stays too.
const MIN_BLOCKS: usize = 2;

/// Every definition, and the newest events.
pub struct Flight {
    budget: u64,
    definitions: Vec<Sealed>,
    events: VecDeque<Sealed>,
    events_size: u64,
}

impl Flight {
    pub fn new(budget: u64) -> Flight {
        Flight { budget, definitions: Vec::new(), events: VecDeque::new(), events_size: 0 }
    }

    pub fn push(&mut self, mut block: Sealed) {
        block.payload.shrink_to_fit();
        if block.header.kind() == Some(Kind::Definitions) {
            return self.definitions.push(block);
        }
        self.events_size += block.header.size();
        self.events.push_back(block);
        while self.events_size > self.budget && self.events.len() > MIN_BLOCKS {
            self.events_size -= self.events.pop_front().map_or(0, |oldest| oldest.header.size());
        }
    }

    /// Drops the events blocks up to the one with this number.
    pub fn give_up_through(&mut self, number: u32) {
        while let Some(oldest) = self.events.pop_front_if(|it| it.header.number <= number) {
            self.events_size -= oldest.header.size();
        }
    }

    pub fn definitions(&self) -> impl Iterator<Item = &Sealed> {
        self.definitions.iter()
    }

    pub fn events(&self) -> impl Iterator<Item = &Sealed> {
        self.events.iter()
    }

    /// The header of the oldest events block, if earlier ones have been given up.
    pub fn cut(&self) -> Option<Header> {
        self.events.front().map(|oldest| oldest.header).filter(|header| header.number > 0)
    }
}
