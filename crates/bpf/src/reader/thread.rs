//! One thread's records: which calls are open, and which records wait for an amendment.

use std::io;
use std::ops::Range;

use callscope_model::record::{self, Record};
use callscope_model::{Bias, Cause, FileAddress, Item, Nanos, ObjectId, Thread};

use super::Meaning;
use super::output::Output;
use crate::abi::{Message, SYSCALL_FRAME};
use crate::calls::{Calls, OpenCall};

/// How many records wait for the amendment of a syscall's entry before it is given up.
const MAX_HELD: usize = 1 << 16;

pub(super) struct ThreadState {
    pub thread: Thread,
    /// By context.
    pub calls: Vec<(u16, Calls)>,
    /// A provisional record and those that followed it, each with its position.
    pub held: Vec<(u64, Vec<u64>)>,
    /// Where the objects that its uprobes hit are loaded, as already reported.
    mapped: Vec<(ObjectId, Bias)>,
    pub exited: Option<Nanos>,
    pub latest: Nanos,
}

/// When, and in which context, something happened to a thread.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    pub position: u64,
    pub time: Nanos,
    pub context: u16,
}

impl ThreadState {
    pub fn new(thread: Thread) -> ThreadState {
        ThreadState {
            thread,
            calls: Vec::new(),
            held: Vec::new(),
            mapped: Vec::new(),
            exited: None,
            latest: Nanos(0),
        }
    }

    pub fn calls(&mut self, context: u16) -> &mut Calls {
        match self.calls.iter().position(|(known, _)| *known == context) {
            Some(index) => &mut self.calls[index].1,
            None => &mut self.calls.push_mut((context, Calls::default())).1,
        }
    }

    /// Passes on a uprobe's record, and before it where the object is loaded, if that is new.
    pub fn user_record(
        &mut self,
        (object, addresses): &(ObjectId, Range<FileAddress>),
        bias: Bias,
        record: Record<'_>,
        out: &mut Output<'_>,
    ) -> io::Result<()> {
        self.latest = record.time();
        if !self.mapped.contains(&(*object, bias)) {
            self.mapped.retain(|(known, _)| known != object);
            self.mapped.push((*object, bias));
            let range = bias.to_process(addresses.start).0..bias.to_process(addresses.end).0;
            out.item(Item::Mapped { pid: self.thread.pid, object: *object, bias: bias.0, range })?;
        }
        // A thread with uprobes has no ring of its own, and so no position.
        self.send(0, record.words(), out)
    }

    /// `position` is that of the thread's own ring at the time.
    pub fn kernel_record(
        &mut self,
        kind: Message,
        meaning: &Meaning,
        position: u64,
        record: Record<'_>,
        out: &mut Output<'_>,
    ) -> io::Result<()> {
        let stack_pointer = record.stack_pointer();
        let context = record.context();
        let now = Moment { position, time: record.time(), context };
        self.latest = now.time;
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
            _ => {
                let missed = self.calls(context).reach(stack_pointer);
                self.land(missed, now, stack_pointer, out)?;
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
    pub fn land(
        &mut self,
        missed: usize,
        now: Moment,
        stack_pointer: u64,
        out: &mut Output<'_>,
    ) -> io::Result<()> {
        if missed == 0 {
            return Ok(());
        }
        out.item(Item::Lost { thread: self.thread, time: now.time, count: missed as u64 })?;
        let header = record::header(out.rules.landing, record::HEADER_WORDS, now.context);
        self.send(now.position, &[header, now.time.0, stack_pointer], out)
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
            let time = provisional[1];
            amendment.words().clone_into(provisional);
            provisional[1] = time;
        }
        self.release(out)
    }

    fn release(&mut self, out: &mut Output<'_>) -> io::Result<()> {
        let thread = self.thread;
        self.held.drain(..).try_for_each(|(position, record)| out.record(thread, position, &record))
    }

    pub fn end(&mut self, time: Nanos, cause: Cause, out: &mut Output<'_>) -> io::Result<()> {
        self.release(out)?;
        if out.rules.patched {
            return Ok(());
        }
        out.item(Item::Ended { thread: self.thread, time: time.max(self.latest), cause })
    }
}
