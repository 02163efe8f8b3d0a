//! Where records go: to the consumer, or to wait for their place among a thread's user records.

use std::io;

use callscope_contract::Inbox;
use callscope_model::{Consumer, Item, Thread};

use super::Rules;

/// Gathers a thread's consecutive records into one item.
pub(super) struct Output<'a> {
    pub rules: Rules,
    pub inbox: &'a mut Inbox,
    pub consumer: &'a mut dyn Consumer,
    pub thread: Thread,
    pub words: Vec<u64>,
}

impl Output<'_> {
    #[inline(always)]
    pub fn record(&mut self, thread: Thread, position: u64, record: &[u64]) -> io::Result<()> {
        /// Small enough to stay in the processor's cache until it is consumed.
        const BATCH_WORDS: usize = 1 << 13;
        if self.rules.patched {
            self.inbox.push(thread, position, record);
            return Ok(());
        }
        if thread != self.thread || self.words.len() >= BATCH_WORDS {
            self.flush()?;
            self.thread = thread;
        }
        self.words.extend_from_slice(record);
        Ok(())
    }

    pub fn item(&mut self, item: Item<'_>) -> io::Result<()> {
        self.flush()?;
        self.consumer.accept(item)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if !self.words.is_empty() {
            self.consumer.accept(Item::Records { thread: self.thread, words: &self.words })?;
            self.words.clear();
        }
        Ok(())
    }
}
