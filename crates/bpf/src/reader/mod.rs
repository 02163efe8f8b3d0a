//! Turns the ring's messages into the items of a trace.

mod output;
#[cfg(test)]
mod tests;
mod thread;

use std::ops::Range;
use std::sync::Arc;
use std::{io, mem};

use callscope_contract::Inbox;
use callscope_model::record::Record;
use callscope_model::{Bias, Cause, Consumer, FileAddress, Item, Nanos, ObjectId, SiteId, Thread};
use rustc_hash::{FxHashMap, FxHashSet};
use zerocopy::{IntoBytes, TryFromBytes};

use self::output::Output;
use self::thread::{Moment, ThreadState};
use crate::abi::{MESSAGE_WORDS, Message, SYSCALL_FRAME};
use crate::calls::OpenCall;
use crate::ring::message_length;

/// What the reader must know about a site.
#[derive(Clone, Default)]
pub enum Meaning {
    Entry {
        exit: SiteId,
    },
    Return,
    #[default]
    Hit,
    /// A uprobe in an object with these file addresses.
    Uprobe(Arc<(ObjectId, Range<FileAddress>)>),
}

/// How the trace is made.
#[derive(Clone, Copy)]
pub struct Rules {
    /// Records go to the inbox, and the patch engine reports the names and ends of threads.
    pub patched: bool,
    pub has_uprobes: bool,
    /// The kernel misses return probes when too many calls are open.
    pub returns_go_missing: bool,
    /// The site whose records end the calls that lost their returns.
    pub landing: SiteId,
}

pub struct Reader {
    rules: Rules,
    meanings: Vec<Meaning>,
    threads: FxHashMap<u32, ThreadState>,
    /// The losses that messages have reported.
    reported_lost: u64,
    /// A buffer that is kept for its capacity.
    batch: Vec<u64>,
}

impl Reader {
    pub fn new(rules: Rules) -> Reader {
        Reader {
            rules,
            meanings: Vec::new(),
            threads: FxHashMap::default(),
            reported_lost: 0,
            batch: Vec::new(),
        }
    }

    /// The engine has turned to a kind of link that can miss a return without a word.
    pub fn expect_missing_returns(&mut self) {
        self.rules.returns_go_missing = true;
    }

    pub fn define(&mut self, site: SiteId, meaning: Meaning) {
        let index = site.0 as usize;
        if self.meanings.len() <= index {
            self.meanings.resize(index + 1, Meaning::default());
        }
        self.meanings[index] = meaning;
    }

    /// The return sites of the kernel calls that are open.
    pub fn awaited_returns(&self) -> FxHashSet<SiteId> {
        let lanes = self.threads.values().flat_map(|state| &state.calls);
        lanes.flat_map(|(_, calls)| calls.exits()).collect()
    }

    pub fn read(
        &mut self,
        mut messages: &[u64],
        inbox: &mut Inbox,
        consumer: &mut dyn Consumer,
    ) -> io::Result<()> {
        let mut out = self.output(inbox, consumer);
        while let unread @ &[first_word, ..] = self.read_usual(messages, &mut out)? {
            let (message, rest) = unread.split_at(message_length(first_word));
            messages = rest;
            self.read_any(message, &mut out)?;
        }
        out.flush()?;
        self.batch = out.words;
        Ok(())
    }

    /// Passes on records for as long as they are one thread's entries and returns in one context,
    /// and nest with nothing missing. Returns the rest.
    fn read_usual<'a>(
        &mut self,
        mut messages: &'a [u64],
        out: &mut Output<'_>,
    ) -> io::Result<&'a [u64]> {
        let record_in = |messages: &'a [u64]| {
            let (&[first_word, position], body) = messages.split_first_chunk::<MESSAGE_WORDS>()?;
            let is_record = first_word as u16 == Message::Record as u16;
            let (record, rest) = Record::split(body).filter(|_| is_record)?;
            Some((((first_word >> 32) as u32, record.context()), position, record, rest))
        };
        let Some((owner @ (tid, context), ..)) = record_in(messages) else { return Ok(messages) };
        let Some(state) = self.threads.get_mut(&tid).filter(|state| state.held.is_empty()) else {
            return Ok(messages);
        };
        let thread = state.thread;
        let mut latest = state.latest;
        let calls = state.calls(context);
        while let Some((whose, position, record, rest)) = record_in(messages)
            && whose == owner
        {
            let call = |exit| OpenCall { stack_pointer: record.stack_pointer(), exit };
            let nests = match self.meanings.get(record.site().0 as usize) {
                Some(Meaning::Entry { exit }) => calls.enter_if_inside(call(*exit)),
                Some(Meaning::Return) => calls.leave_if_innermost(call(record.site())),
                _ => false,
            };
            if !nests {
                break;
            }
            out.record(thread, position, record.words())?;
            messages = rest;
            latest = record.time();
        }
        state.latest = latest;
        Ok(messages)
    }

    /// Ends every thread. `lost` is the total of all losses but those of missed returns.
    pub fn finish(
        &mut self,
        time: Nanos,
        lost: u64,
        inbox: &mut Inbox,
        consumer: &mut dyn Consumer,
    ) -> io::Result<()> {
        let mut out = self.output(inbox, consumer);
        let mut threads: Vec<ThreadState> = mem::take(&mut self.threads).into_values().collect();
        threads.sort_unstable_by_key(|state| state.thread);
        for mut state in threads {
            let cause = if state.exited.is_some() { Cause::Unknown } else { Cause::Detach };
            state.end(state.exited.unwrap_or(time), cause, &mut out)?;
        }
        match lost.saturating_sub(self.reported_lost) {
            0 => out.flush(),
            count => out.item(Item::Lost { thread: Thread::UNKNOWN, time, count }),
        }
    }

    fn output<'a>(&mut self, inbox: &'a mut Inbox, consumer: &'a mut dyn Consumer) -> Output<'a> {
        let words = mem::take(&mut self.batch);
        Output { rules: self.rules, inbox, consumer, thread: Thread::UNKNOWN, words }
    }

    fn read_any(&mut self, message: &[u64], out: &mut Output<'_>) -> io::Result<()> {
        let kind = Message::try_read_from_bytes(&message.as_bytes()[..2]);
        let kind = kind.expect("the programs send only the messages of abi.rs");
        let tid = (message[0] >> 32) as u32;
        let detail = message[1];
        let body = &message[MESSAGE_WORDS..];
        if kind == Message::Named {
            return self.name(Thread { pid: detail as u32, tid }, body.as_bytes(), out);
        }
        if kind == Message::Tally {
            return out.item(Item::Totals(&crate::tallies::from_message(body)?));
        }
        let Some(state) = self.threads.get_mut(&tid) else { return Ok(()) };
        match kind {
            Message::Record | Message::Provisional | Message::Amendment => {
                let (record, _) = Record::split(body).expect("the programs write whole records");
                match self.meanings.get(record.site().0 as usize).unwrap_or(&Meaning::Hit) {
                    Meaning::Uprobe(object) => {
                        state.user_record(object, Bias(detail), record, out)?
                    }
                    meaning => state.kernel_record(kind, meaning, detail, record, out)?,
                }
            }
            Message::Lost => {
                self.reported_lost += body[0];
                out.item(Item::Lost { thread: state.thread, time: Nanos(detail), count: body[0] })?;
            }
            Message::LeftKernel => {
                let missed = state.calls(0).reach(SYSCALL_FRAME);
                let now = Moment { position: detail, time: Nanos(body[0]), context: 0 };
                state.land(missed, now, SYSCALL_FRAME, out)?;
            }
            // Calls in the kernel outlive an exec, but cannot outlive the user calls around them.
            Message::Execed => {
                if self.rules.patched || self.rules.has_uprobes || body[0] != u64::from(tid) {
                    state.end(Nanos(detail), Cause::Exec, out)?;
                    self.threads.remove(&tid);
                }
            }
            Message::Exiting => state.exited = Some(Nanos(detail)),
            Message::Gone | Message::Named | Message::Tally => {
                // If it is not exiting, this is another thread, which took over the id by exec.
                if let Some(time) = state.exited {
                    state.end(time, Cause::Unknown, out)?;
                    self.threads.remove(&tid);
                }
            }
        }
        Ok(())
    }

    fn name(&mut self, thread: Thread, name: &[u8], out: &mut Output<'_>) -> io::Result<()> {
        let state = self.threads.entry(thread.tid).or_insert_with(|| ThreadState::new(thread));
        if state.exited.is_some() || state.thread != thread {
            let mut previous = mem::replace(state, ThreadState::new(thread));
            previous.end(previous.exited.unwrap_or_default(), Cause::Unknown, out)?;
        }
        if self.rules.patched {
            return Ok(());
        }
        // The idle tasks, swapper/0 and so on, share one id.
        let end = |byte: &u8| *byte == 0 || (thread.tid == 0 && *byte == b'/');
        let comm = String::from_utf8_lossy(name.split(end).next().unwrap_or_default());
        out.item(Item::Named { thread, comm: &comm })
    }
}
