//! What a block must restate to be read alone: mappings, thread names and open frames.

use callscope_model::{KERNEL_PID, Record, SiteId, Thread};
use rustc_hash::FxHashMap;

use crate::events::{Events, Mapping, Step};
use crate::frames::{self, Frames, Goroutines};
use crate::sites::{Effect, Sites};

#[derive(Default)]
struct ProcessState {
    /// The last block that mentioned it.
    block: Option<u32>,
    mappings: Vec<Mapping>,
    threads: usize,
    /// Its last thread has ended, and nothing has been mapped since.
    ended: bool,
    goroutines: Goroutines,
}

#[derive(Default)]
struct ThreadState {
    /// The last block that mentioned it.
    block: Option<u32>,
    comm: Option<String>,
    frames: Frames,
}

impl ProcessState {
    fn restate(&self, pid: u32, events: &mut Events) {
        events.step(&Step::ProcessState { pid, mappings: self.mappings.clone() });
    }
}

impl ThreadState {
    fn restate(&self, thread: Thread, process: &ProcessState, events: &mut Events, sites: &Sites) {
        let mut open = Vec::new();
        self.frames.copy_to(&mut open);
        process.goroutines.copy_to(thread.tid, &mut open);
        let open_records = events.add_open_records(&open, sites);
        let (comm, inherited) = (self.comm.clone(), self.frames.inherited());
        events.step(&Step::ThreadState { thread, comm, inherited, open_records });
    }
}

#[derive(Default)]
pub struct State {
    /// The number of the block that is being filled.
    block: u32,
    /// The calls that have begun.
    pub calls: u64,
    processes: FxHashMap<u32, ProcessState>,
    threads: FxHashMap<Thread, ThreadState>,
}

impl State {
    pub fn next_block(&mut self) {
        // A process that has just ended may only have called exec.
        self.processes.retain(|_, process| !process.ended || process.block == Some(self.block));
        self.block += 1;
    }

    pub fn add_step(&mut self, step: &Step, events: &mut Events, sites: &Sites) {
        if let Step::Repeat { site, .. } = *step {
            self.calls = self.calls.saturating_sub(sites.brief(site).begins_call.into());
        }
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
                self.mention(thread, events, sites).0.comm = Some(comm.clone());
            }
            Step::Inherited { thread, stack_pointer } => {
                self.mention(thread, events, sites).0.frames.inherit(stack_pointer);
            }
            Step::Ended { thread, .. } => {
                let (_, process) = self.mention(thread, events, sites);
                process.threads -= 1;
                if process.threads == 0 {
                    process.ended = thread.pid != KERNEL_PID;
                    process.goroutines = Goroutines::default();
                }
                self.threads.remove(&thread);
            }
            Step::Repeat { thread, .. } | Step::Lost { thread, .. } => {
                if self.threads.contains_key(&thread) {
                    self.mention(thread, events, sites);
                }
            }
            Step::Records { .. } | Step::ProcessState { .. } | Step::ThreadState { .. } => {}
        }
        events.step(step);
    }

    /// Adds a run of records from the start of `words`, and returns how many words they took.
    pub fn add_run(
        &mut self,
        thread: Thread,
        words: &[u64],
        events: &mut Events,
        sites: &Sites,
    ) -> usize {
        let (ThreadState { frames, .. }, process) = self.mention(thread, events, sites);
        let Some(run) = events.add_run(thread, words, sites) else { return 0 };
        let (starts, stack_pointers) =
            (&run.starts[..run.end.records], &run.stack_pointers[..run.end.records]);
        let record =
            |index: usize| Record::split(&words[starts[index]..]).map(|(record, _)| record);
        let (mut calls, mut on_user_stacks) = (0, true);
        for start in starts {
            let site = sites.brief(SiteId(words[*start] as u32));
            calls += u64::from(site.begins_call);
            on_user_stacks &= site.is_on_user_stack;
        }
        if on_user_stacks && frames::is_one_stack(stack_pointers) {
            frames.observe_run(stack_pointers, |index| {
                record(index).map(|record| (record, sites.of(record).effect))
            });
        } else {
            observe_each(&words[..run.end.words], thread, frames, &mut process.goroutines, sites);
        }
        self.calls += calls;
        run.end.words
    }

    /// Restates the threads that no block from number `block` on mentions.
    pub fn restate_quiet_since(&self, block: u32, events: &mut Events, sites: &Sites) {
        let mut quiet: Vec<_> =
            self.threads.iter().filter(|(_, state)| state.block < Some(block)).collect();
        quiet.sort_by_key(|(thread, _)| **thread);
        if let Some(kernel) = self.processes.get(&KERNEL_PID) {
            kernel.restate(KERNEL_PID, events);
        }
        for threads in quiet.chunk_by(|a, b| a.0.pid == b.0.pid) {
            let pid = threads[0].0.pid;
            let Some(process) = self.processes.get(&pid) else { continue };
            process.restate(pid, events);
            threads.iter().for_each(|(id, state)| state.restate(**id, process, events, sites));
        }
    }

    fn mention_process(&mut self, pid: u32, events: &mut Events) -> &mut ProcessState {
        let process = self.processes.entry(pid).or_default();
        if process.block.replace(self.block) != Some(self.block) {
            process.restate(pid, events);
        }
        process
    }

    /// Restates the thread and what it has mapped, unless this block has done so.
    fn mention(
        &mut self,
        thread: Thread,
        events: &mut Events,
        sites: &Sites,
    ) -> (&mut ThreadState, &mut ProcessState) {
        let is_new = self.threads.get(&thread).is_none_or(|state| state.block != Some(self.block));
        if is_new {
            self.mention_process(KERNEL_PID, events);
            self.mention_process(thread.pid, events);
        }
        let process = self.processes.entry(thread.pid).or_default();
        let state = self.threads.entry(thread).or_insert_with(|| {
            process.threads += 1;
            process.ended = false;
            ThreadState::default()
        });
        if is_new {
            state.block = Some(self.block);
            state.restate(thread, process, events, sites);
        }
        (state, process)
    }
}

/// Follows the open frames through records of any kind.
fn observe_each(
    mut words: &[u64],
    thread: Thread,
    frames: &mut Frames,
    goroutines: &mut Goroutines,
    sites: &Sites,
) {
    while let Some((record, after)) = Record::split(words) {
        let facts = sites.of(record);
        if facts.is_kernel {
            frames
                .observe_kernel(record.context(), kernel_run(&mut words, record.context(), sites));
            continue;
        }
        words = after;
        if sites.brief(record.site()).is_on_user_stack {
            frames.observe_user(record, facts.effect);
        } else if let Some(place) = facts.goroutine_place(record) {
            goroutines.observe(thread.tid, place, record, facts.effect);
        }
    }
}

/// Takes records from the start of `words` for as long as they are the kernel's, in this context.
fn kernel_run<'a>(
    words: &mut &'a [u64],
    context: u16,
    sites: &Sites,
) -> impl Iterator<Item = (Record<'a>, Effect)> {
    std::iter::from_fn(move || {
        let (record, after) = Record::split(words)?;
        let facts = sites.of(record);
        (facts.is_kernel && record.context() == context).then(|| {
            *words = after;
            (record, facts.effect)
        })
    })
}
