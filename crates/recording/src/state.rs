//! What a block must restate to be read alone: mappings, thread names and open frames.

use std::io;

use callscope_model::{Item, KERNEL_PID, Thread};
use callscope_tree::{OpenFrames, Run};
use rustc_hash::FxHashMap;

use crate::events::{Events, Mapping, Step};
use crate::sites::Sites;

#[derive(Default)]
struct ProcessState {
    /// The last block that mentioned it.
    block: Option<u32>,
    mappings: Vec<Mapping>,
    threads: usize,
    /// Its last thread has ended, and nothing has been mapped since.
    ended: bool,
}

#[derive(Default)]
struct ThreadState {
    /// The last block that mentioned it.
    block: Option<u32>,
    comm: Option<String>,
}

/// All that the stream has said so far, and that still holds.
#[derive(Default)]
pub struct State {
    /// The calls that have begun.
    pub calls: u64,
    /// Every record goes through the general rules for open frames.
    pub without_fast_paths: bool,
    /// The number of the block that is being filled. A continuation is not a block of its own here.
    block: u32,
    sites: Sites,
    frames: OpenFrames,
    processes: FxHashMap<u32, ProcessState>,
    threads: FxHashMap<Thread, ThreadState>,
}

impl State {
    pub fn next_block(&mut self) {
        // A process that has just ended may only have called exec.
        self.processes.retain(|_, process| !process.ended || process.block == Some(self.block));
        self.block += 1;
    }

    pub fn define(&mut self, definition: Item<'_>) -> io::Result<()> {
        if let Item::Site(site) = &definition {
            self.sites.define(site);
        }
        self.frames.observe(definition)
    }

    /// Adds a step that counts off no records.
    pub fn add_step(&mut self, step: &Step, events: &mut Events) -> io::Result<()> {
        match *step {
            Step::Mapped { pid, ref mapping } => {
                let process = self.mention_process(pid, events);
                let new = &mapping.range;
                process
                    .mappings
                    .retain(|old| old.range.end <= new.start || new.end <= old.range.start);
                process.mappings.push(mapping.clone());
                process.ended = false;
            }
            Step::Named { thread, ref comm } => {
                self.mention(thread, events).comm = Some(comm.clone())
            }
            Step::Inherited { thread, stack_pointer } => {
                self.mention(thread, events);
                self.frames.observe(Item::Inherited { thread, stack_pointer })?;
            }
            Step::Ended { thread, time, cause } => {
                self.mention(thread, events);
                self.threads.remove(&thread);
                let process = self.processes.entry(thread.pid).or_default();
                process.threads -= 1;
                process.ended = process.threads == 0 && thread.pid != KERNEL_PID;
                self.frames.observe(Item::Ended { thread, time, cause })?;
            }
            Step::Milestone { thread, .. } => {
                if self.threads.contains_key(&thread) {
                    self.mention(thread, events);
                }
            }
            Step::Repeat { thread, site, stack_pointer } => {
                self.calls = self.calls.saturating_sub(self.sites.begins_call(site).into());
                self.mention(thread, events);
                self.frames.observe(Item::Repeat { thread, site, stack_pointer })?;
            }
            Step::Lost { thread, time, count } => {
                if self.threads.contains_key(&thread) {
                    self.mention(thread, events);
                    self.frames.observe(Item::Lost { thread, time, count })?;
                }
            }
            Step::Records { .. } | Step::ProcessState { .. } | Step::ThreadState { .. } => {}
        }
        events.step(step);
        Ok(())
    }

    /// Adds a run of records from the start of `words`, and returns how many words they took.
    pub fn add_run(
        &mut self,
        thread: Thread,
        words: &[u64],
        events: &mut Events,
    ) -> io::Result<usize> {
        self.mention(thread, events);
        let Some(coded) = events.add_run(thread, words, &self.sites) else { return Ok(0) };
        let words = &words[..coded.end.words];
        let starts = &coded.starts[..coded.end.records];
        let is_native = coded.end.counts.are_native();
        self.calls += coded.end.counts.calls();
        if self.without_fast_paths {
            self.frames.observe(Item::Records { thread, words })?;
        } else {
            let stack_pointers = &coded.stack_pointers[..coded.end.records];
            self.frames.observe_run(thread, Run { words, starts, stack_pointers, is_native })?;
        }
        Ok(words.len())
    }

    /// The number of the last block that mentioned a thread.
    pub fn last_mention(&self, thread: Thread) -> Option<u32> {
        self.threads.get(&thread)?.block
    }

    /// Takes an [`Item::Skimmed`], which changes what is open and adds nothing to a block.
    pub fn skim(&mut self, skimmed: Item<'_>) -> io::Result<()> {
        self.frames.observe(skimmed)
    }

    /// Restates the threads that no block from number `block` on mentions.
    pub fn restate_quiet_since(&self, block: u32, events: &mut Events) {
        let quiet = self.threads.iter().filter(|(_, state)| state.block < Some(block));
        let mut quiet: Vec<Thread> = quiet.map(|(thread, _)| *thread).collect();
        quiet.sort_unstable();
        self.restate_process(KERNEL_PID, events);
        for threads in quiet.chunk_by(|a, b| a.pid == b.pid) {
            self.restate_process(threads[0].pid, events);
            for thread in threads {
                self.restate_thread(*thread, events);
            }
        }
    }

    fn restate_process(&self, pid: u32, events: &mut Events) {
        if let Some(process) = self.processes.get(&pid) {
            events.step(&Step::ProcessState { pid, mappings: process.mappings.clone() });
        }
    }

    fn restate_thread(&self, thread: Thread, events: &mut Events) {
        let open_records = events.add_open_records(&self.frames.records_of(thread), &self.sites);
        let comm = self.threads.get(&thread).and_then(|state| state.comm.clone());
        let inherited = self.frames.inherited_trigger(thread);
        events.step(&Step::ThreadState { thread, comm, inherited, open_records });
    }

    /// Restates what the process has mapped, unless this block has done so.
    fn mention_process(&mut self, pid: u32, events: &mut Events) -> &mut ProcessState {
        let last_mention = self.processes.entry(pid).or_default().block.replace(self.block);
        if last_mention != Some(self.block) {
            self.restate_process(pid, events);
        }
        self.processes.entry(pid).or_default()
    }

    /// Restates the thread and what it has mapped, unless this block has done so.
    fn mention(&mut self, thread: Thread, events: &mut Events) -> &mut ThreadState {
        let last_mention = self.threads.entry(thread).or_default().block.replace(self.block);
        if last_mention != Some(self.block) {
            self.mention_process(KERNEL_PID, events);
            let process = self.mention_process(thread.pid, events);
            if last_mention.is_none() {
                process.threads += 1;
                process.ended = false;
            }
            self.restate_thread(thread, events);
        }
        self.threads.entry(thread).or_default()
    }
}
