//! Takes calls that will never be shown out of a stream, so that they need not be stored.
//!
//! This only saves space. The stream keeps its selection, and a [`Builder`](crate::Builder) gives the
//! same calls with or without what is taken out. So wherever there is any doubt, a call stays.

mod thread;

use std::io;

use callscope_model::{Consumer, Item, Nanos, Reason, Selection, Thread};
use rustc_hash::FxHashMap;

use self::thread::{HeldRecords, Rules};
use crate::Filter;
use crate::definitions::Definitions;
use crate::emitter::Emitter;

/// Once all the threads hold this many words, each passes on what it has. That call is then stored.
const MAX_HELD_WORDS: usize = 1 << 24;

/// Passes a stream on, less the calls that are too short or too deep, and the triggers that fail
/// their deferred conditions.
pub struct Pruner<C> {
    out: C,
    filter: Filter,
    definitions: Definitions,
    rules: Rules,
    threads: FxHashMap<Thread, HeldRecords>,
    held_words: usize,
}

impl<C: Consumer> Pruner<C> {
    /// Only the deferred rules of `filter` are used.
    pub fn new(out: C, filter: Filter) -> Pruner<C> {
        let rules = Rules {
            selection: Selection::default(),
            has_deferred_triggers: !filter.deferred_triggers.is_empty(),
            decoder: Emitter::new(thread::NoSink),
        };
        let threads = FxHashMap::default();
        Pruner { out, filter, definitions: Definitions::default(), rules, threads, held_words: 0 }
    }

    /// What the stream goes to.
    pub fn out(&mut self) -> &mut C {
        &mut self.out
    }

    /// Says that every record up to `time` has been given, and passes on the calls that have by
    /// then lasted too long to be taken out.
    pub fn catch_up(&mut self, time: Nanos) -> io::Result<()> {
        for held in self.threads.values_mut() {
            self.held_words -= held.pass_on_kept(time, &self.rules, &mut self.out)?;
        }
        Ok(())
    }

    /// Passes on everything that it holds.
    pub fn release(&mut self) -> io::Result<()> {
        for held in self.threads.values_mut() {
            self.held_words -= held.pass_on_all(&mut self.out)?;
        }
        Ok(())
    }

    /// Passes on everything that it holds, and gives back what the stream goes to.
    pub fn finish(mut self) -> io::Result<C> {
        self.release()?;
        Ok(self.out)
    }

    fn prunes(&self) -> bool {
        let Selection { depth, min_time, .. } = self.rules.selection;
        depth.is_some() || min_time.is_some() || self.rules.has_deferred_triggers
    }

    /// Passes on what a thread holds, which must come before its next item.
    fn release_thread(&mut self, thread: Thread) -> io::Result<&mut HeldRecords> {
        let held = self.threads.entry(thread).or_insert_with(|| HeldRecords::new(thread));
        self.held_words -= held.pass_on_all(&mut self.out)?;
        Ok(held)
    }

    fn add_records(&mut self, thread: Thread, words: &[u64]) -> io::Result<()> {
        let held = self.threads.entry(thread).or_insert_with(|| HeldRecords::new(thread));
        self.held_words -= held.len();
        held.add(words, &self.definitions, &mut self.rules);
        self.held_words += held.len();
        self.held_words -= if self.held_words > MAX_HELD_WORDS {
            held.pass_on_all(&mut self.out)?
        } else {
            held.pass_on_kept(Nanos(0), &self.rules, &mut self.out)?
        };
        Ok(())
    }
}

impl<C: Consumer> Consumer for Pruner<C> {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        if let Item::Start(start) = &item {
            self.rules.selection = start.selection;
            self.rules.decoder.registers = callscope_arch::Registers::of(start.architecture);
        }
        if !self.prunes() {
            return self.out.accept(item);
        }
        match item {
            Item::Records { thread, words } => return self.add_records(thread, words),
            Item::Function(id, ref function) => {
                self.definitions.add_function(id, function.clone(), &self.filter);
            }
            Item::Site(ref site) => self.definitions.add_site(site),
            Item::Object(ref object) => self.rules.decoder.symbols.add_object(object.clone()),
            Item::Mapped { pid, object, bias, ref range } => {
                self.rules.decoder.symbols.map(pid, object, bias, range.clone());
            }
            Item::Named { thread, comm } => self.release_thread(thread)?.rename(comm),
            Item::Repeat { thread, site, stack_pointer } => {
                self.release_thread(thread)?.expect_repeat(site, stack_pointer);
            }
            Item::Inherited { thread, .. } => self.release_thread(thread)?.inherit_trigger(),
            Item::Milestone { thread, .. } => {
                if self.threads.contains_key(&thread) {
                    self.release_thread(thread)?;
                }
            }
            Item::Ended { thread, .. } => {
                self.release_thread(thread)?;
                self.threads.remove(&thread);
            }
            Item::Lost { thread, .. } if thread != Thread::UNKNOWN => {
                self.release_thread(thread)?.forget_depth();
            }
            Item::Lost { .. } => {
                self.release()?;
                self.threads.values_mut().for_each(HeldRecords::forget_depth);
            }
            Item::Skipped(ref refusal) if refusal.reason == Reason::OverBudget => {
                self.release()?;
                self.threads.values_mut().for_each(HeldRecords::forget_depth);
            }
            Item::Start(_) | Item::Skipped(_) | Item::Crashed(_) => {}
            _ => self.release()?,
        }
        self.out.accept(item)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
