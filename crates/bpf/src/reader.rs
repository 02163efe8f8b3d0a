//! Turns the ring's messages into the items of a trace.

use std::ops::Range;
use std::sync::Arc;
use std::{io, mem};

use callscope_model::record::{self, Record};
use callscope_model::{Consumer, Inbox, Item, ObjectId, SiteId, Thread};
use rustc_hash::{FxHashMap, FxHashSet};
use zerocopy::{IntoBytes, TryFromBytes};

use crate::abi::{MESSAGE_WORDS, Message, SYSCALL_FRAME};
use crate::calls::{Calls, OpenCall};
use crate::ring::message_length;

/// How many records wait for the amendment of a syscall's entry before it is given up.
const MAX_HELD: usize = 1 << 16;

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
    Uprobe(Arc<(ObjectId, Range<u64>)>),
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

struct ThreadState {
    thread: Thread,
    /// By context.
    calls: Vec<(u16, Calls)>,
    /// A provisional record and those that followed it, each with its position.
    held: Vec<(u64, Vec<u64>)>,
    /// Where the objects that its uprobes hit are loaded, as already reported.
    mapped: Vec<(ObjectId, u64)>,
    exit_ns: Option<u64>,
    latest_ns: u64,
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
        let (meanings, threads, batch) = Default::default();
        Reader { rules, meanings, threads, reported_lost: 0, batch }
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
            let kind = Message::try_read_from_bytes(&first_word.as_bytes()[..2]);
            let kind = kind.expect("the programs send only the messages of abi.rs");
            let tid = (first_word >> 32) as u32;
            self.handle(kind, tid, message[1], &message[MESSAGE_WORDS..], &mut out)?;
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
        let (thread, mut latest_ns) = (state.thread, state.latest_ns);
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
            (messages, latest_ns) = (rest, record.time_ns());
        }
        state.latest_ns = latest_ns;
        Ok(messages)
    }

    /// Ends every thread. `lost` is the total of all losses but those of missed returns.
    pub fn finish(
        &mut self,
        time_ns: u64,
        lost: u64,
        inbox: &mut Inbox,
        consumer: &mut dyn Consumer,
    ) -> io::Result<()> {
        let mut out = self.output(inbox, consumer);
        let mut threads: Vec<ThreadState> = mem::take(&mut self.threads).into_values().collect();
        threads.sort_unstable_by_key(|state| state.thread);
        for mut state in threads {
            state.end(state.exit_ns.unwrap_or(time_ns), &mut out)?;
        }
        match lost.saturating_sub(self.reported_lost) {
            0 => out.flush(),
            count => out.item(Item::Lost { thread: Thread::UNKNOWN, time_ns, count }),
        }
    }

    fn output<'a>(&mut self, inbox: &'a mut Inbox, consumer: &'a mut dyn Consumer) -> Output<'a> {
        let (thread, words) = (Thread::UNKNOWN, mem::take(&mut self.batch));
        Output { rules: self.rules, inbox, consumer, thread, words }
    }

    fn handle(
        &mut self,
        kind: Message,
        tid: u32,
        detail: u64,
        body: &[u64],
        out: &mut Output<'_>,
    ) -> io::Result<()> {
        if kind == Message::Named {
            return self.name(Thread { pid: detail as u32, tid }, body.as_bytes(), out);
        }
        let Some(state) = self.threads.get_mut(&tid) else { return Ok(()) };
        match kind {
            Message::Record | Message::Provisional | Message::Amendment => {
                let (record, _) = Record::split(body).expect("the programs write whole records");
                let meaning = self.meanings.get(record.site().0 as usize).unwrap_or(&Meaning::Hit);
                state.record(kind, meaning, detail, record, out)?;
            }
            Message::Lost => {
                self.reported_lost += body[0];
                out.item(Item::Lost { thread: state.thread, time_ns: detail, count: body[0] })?;
            }
            Message::LeftKernel => {
                let missed = state.calls(0).reach(SYSCALL_FRAME);
                let now = Moment { position: detail, time_ns: body[0], context: 0 };
                state.land(missed, now, SYSCALL_FRAME, out)?;
            }
            // Calls in the kernel outlive an exec, but cannot outlive the user calls around them.
            Message::Execed => {
                if self.rules.patched || self.rules.has_uprobes || body[0] != u64::from(tid) {
                    state.end(detail, out)?;
                    self.threads.remove(&tid);
                }
            }
            Message::Exiting => state.exit_ns = Some(detail),
            Message::Gone | Message::Named => {
                // If it is not exiting, this is another thread, which took over the id by exec.
                if let Some(time_ns) = state.exit_ns {
                    state.end(time_ns, out)?;
                    self.threads.remove(&tid);
                }
            }
        }
        Ok(())
    }

    fn name(&mut self, thread: Thread, name: &[u8], out: &mut Output<'_>) -> io::Result<()> {
        let state = self.threads.entry(thread.tid).or_insert_with(|| ThreadState::new(thread));
        if state.exit_ns.is_some() || state.thread != thread {
            let mut previous = mem::replace(state, ThreadState::new(thread));
            previous.end(previous.exit_ns.unwrap_or(0), out)?;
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

/// When, and in which context, something happened to a thread.
#[derive(Clone, Copy)]
struct Moment {
    position: u64,
    time_ns: u64,
    context: u16,
}

impl ThreadState {
    fn new(thread: Thread) -> ThreadState {
        let (calls, held, mapped) = Default::default();
        ThreadState { thread, calls, held, mapped, exit_ns: None, latest_ns: 0 }
    }

    fn calls(&mut self, context: u16) -> &mut Calls {
        match self.calls.iter().position(|(known, _)| *known == context) {
            Some(index) => &mut self.calls[index].1,
            None => &mut self.calls.push_mut((context, Calls::default())).1,
        }
    }

    fn record(
        &mut self,
        kind: Message,
        meaning: &Meaning,
        position: u64,
        record: Record<'_>,
        out: &mut Output<'_>,
    ) -> io::Result<()> {
        let (stack_pointer, context) = (record.stack_pointer(), record.context());
        let now = Moment { position, time_ns: record.time_ns(), context };
        self.latest_ns = now.time_ns;
        match *meaning {
            Meaning::Entry { exit } => {
                let call = OpenCall { stack_pointer, exit };
                let repeats = self.calls(context).is_innermost(call);
                if kind == Message::Amendment && (repeats || !self.held.is_empty()) {
                    return self.amend(record, out);
                }
                // The same function at the same depth is a new call, not a tail call of itself.
                let is_new_call = repeats && out.rules.returns_go_missing;
                let live = stack_pointer.saturating_add(is_new_call.into());
                let missed = self.calls(context).reach(live);
                self.land(missed, now, live, out)?;
                self.calls(context).enter(call);
            }
            Meaning::Return => {
                let call = OpenCall { stack_pointer, exit: record.site() };
                let Some(missed) = self.calls(context).leave(call) else { return Ok(()) };
                self.land(missed, now, stack_pointer, out)?;
                if stack_pointer == SYSCALL_FRAME {
                    self.release(out)?;
                }
            }
            Meaning::Hit => {
                let missed = self.calls(context).reach(stack_pointer);
                self.land(missed, now, stack_pointer, out)?;
            }
            Meaning::Uprobe(ref object) => {
                let (object, addresses) = &**object;
                let bias = position;
                if !self.mapped.contains(&(*object, bias)) {
                    self.mapped.retain(|(known, _)| known != object);
                    self.mapped.push((*object, bias));
                    let range =
                        addresses.start.wrapping_add(bias)..addresses.end.wrapping_add(bias);
                    out.item(Item::Mapped { pid: self.thread.pid, object: *object, bias, range })?;
                }
            }
        }
        if kind == Message::Provisional {
            self.release(out)?;
            self.held.push((position, record.words().to_vec()));
            return Ok(());
        }
        self.send(position, record.words(), out)
    }

    /// Reports `missed` returns, and ends their calls, which were below `stack_pointer`.
    fn land(
        &mut self,
        missed: usize,
        now: Moment,
        stack_pointer: u64,
        out: &mut Output<'_>,
    ) -> io::Result<()> {
        if missed == 0 {
            return Ok(());
        }
        out.item(Item::Lost { thread: self.thread, time_ns: now.time_ns, count: missed as u64 })?;
        let header = record::header(out.rules.landing, record::HEADER_WORDS, now.context);
        self.send(now.position, &[header, now.time_ns, stack_pointer], out)
    }

    fn send(&mut self, position: u64, record: &[u64], out: &mut Output<'_>) -> io::Result<()> {
        if self.held.len() >= MAX_HELD {
            self.release(out)?;
        }
        if self.held.is_empty() {
            return out.record(self.thread, position, record);
        }
        self.held.push((position, record.to_vec()));
        Ok(())
    }

    /// Gives the provisional record the values of `amendment`, and lets it keep its time.
    fn amend(&mut self, amendment: Record<'_>, out: &mut Output<'_>) -> io::Result<()> {
        if let Some((_, provisional)) = self.held.first_mut() {
            let time_ns = provisional[1];
            amendment.words().clone_into(provisional);
            provisional[1] = time_ns;
        }
        self.release(out)
    }

    fn release(&mut self, out: &mut Output<'_>) -> io::Result<()> {
        let thread = self.thread;
        self.held.drain(..).try_for_each(|(position, record)| out.record(thread, position, &record))
    }

    fn end(&mut self, time_ns: u64, out: &mut Output<'_>) -> io::Result<()> {
        self.release(out)?;
        if out.rules.patched {
            return Ok(());
        }
        out.item(Item::Ended { thread: self.thread, time_ns: time_ns.max(self.latest_ns) })
    }
}

/// Gathers a thread's consecutive records into one item.
struct Output<'a> {
    rules: Rules,
    inbox: &'a mut Inbox,
    consumer: &'a mut dyn Consumer,
    thread: Thread,
    words: Vec<u64>,
}

impl Output<'_> {
    #[inline(always)]
    fn record(&mut self, thread: Thread, position: u64, record: &[u64]) -> io::Result<()> {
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

    fn item(&mut self, item: Item<'_>) -> io::Result<()> {
        self.flush()?;
        self.consumer.accept(item)
    }

    fn flush(&mut self) -> io::Result<()> {
        if !self.words.is_empty() {
            self.consumer.accept(Item::Records { thread: self.thread, words: &self.words })?;
            self.words.clear();
        }
        Ok(())
    }
}
