//! Which records belong to frames that are still open.
//!
//! This does not build the tree. It keeps the records from which the tree builder would arrive at
//! the same open frames, and has to do so in a nanosecond or two for each record.

mod stack;

use std::collections::BTreeMap;

use callscope_model::Record;
use rustc_hash::FxHashMap;

use self::stack::{REACH, Stack};
use crate::sites::Effect;

/// An exception or a `longjmp` is not taken to have unwound more of a stack than this.
const LONGEST_JUMP: u64 = 4 << 20;
/// Coroutines that are abandoned never return, so there is a limit to how many are remembered.
const MAX_STACKS: usize = 1 << 14;

/// Whether each of these stack pointers is near enough to the last to be on the same stack.
pub fn is_one_stack(stack_pointers: &[u64]) -> bool {
    let step = |[from, to]: &[u64; 2]| to.wrapping_sub(*from).wrapping_add(REACH);
    stack_pointers.array_windows().map(step).fold(0, |bits, step| bits | step) < 2 * REACH
}

/// The open frames of one thread.
#[derive(Default)]
pub struct Frames {
    /// The user stack that the thread is on.
    current: Stack,
    /// Its signal stack and coroutines, by the stack pointer of their outermost frames.
    others: BTreeMap<u64, Stack>,
    /// By [`Record::context`].
    kernel: BTreeMap<u16, Stack>,
    inherited: Option<u64>,
}

impl Frames {
    /// Observes a run of user records that [`is_one_stack`], of which `record` gives any one.
    ///
    /// A record is over once a later one is further out, or returns at the same place. What is
    /// left of a run is a few records, which have the effect of them all.
    pub fn observe_run<'a>(
        &mut self,
        stack_pointers: &[u64],
        record: impl Fn(usize) -> Option<(Record<'a>, Effect)>,
    ) {
        let mut left = Vec::with_capacity(32);
        let (mut end, mut bar) = (stack_pointers.len(), 0);
        while let Some(index) = stack_pointers[..end].iter().rposition(|sp| *sp >= bar)
            && let Some((record, effect)) = record(index)
        {
            left.push((record, effect));
            bar = record.stack_pointer().saturating_add(u64::from(effect == Effect::Return));
            end = index;
        }
        let (Some((first, effect)), Some((outermost, _))) = (record(0), left.last()) else {
            return;
        };
        self.arrive(first.stack_pointer(), effect);
        if self.current.reaches(first.stack_pointer()) {
            self.current.unwind_to(outermost.stack_pointer());
        }
        left.into_iter().rev().for_each(|(record, effect)| self.observe_user(record, effect));
    }

    pub fn observe_user(&mut self, record: Record<'_>, effect: Effect) {
        let stack_pointer = record.stack_pointer();
        self.arrive(stack_pointer, effect);
        self.current.observe(stack_pointer, effect, record);
    }

    /// Leaves the kernel, and makes the stack that a user record is on the current one.
    fn arrive(&mut self, stack_pointer: u64, effect: Effect) {
        self.kernel.clear();
        let has_left = |sp| sp < stack_pointer || sp == stack_pointer && effect == Effect::Return;
        self.inherited.take_if(|inherited| has_left(*inherited));
        if self.current.reaches(stack_pointer) {
            return;
        }
        let above = self.others.range(stack_pointer..).next();
        let below = self.others.range(..stack_pointer).next_back();
        let found = above.into_iter().chain(below).find(|(_, stack)| stack.reaches(stack_pointer));
        let next = found.map(|(key, _)| *key).and_then(|key| self.others.remove(&key));
        // The exit of a call that was not recorded says nothing about where the thread is.
        let is_exit = matches!(effect, Effect::Return | Effect::Tail | Effect::Loop);
        if next.is_none() && (self.current.is_empty() || is_exit) {
            return;
        }
        self.current.was_suspended |= next.is_some() && effect != Effect::Landing;
        let left = std::mem::replace(&mut self.current, next.unwrap_or_default());
        if let Some((_, outer)) = left.span().filter(|_| self.others.len() < MAX_STACKS) {
            self.others.insert(outer, left);
        }
        if effect == Effect::Landing {
            let unwound = stack_pointer.saturating_sub(LONGEST_JUMP)..stack_pointer;
            self.others.extract_if(unwound, |_, stack| !stack.was_suspended).for_each(drop);
        }
    }

    /// Observes kernel records that are all of this context.
    pub fn observe_kernel<'a>(
        &mut self,
        context: u16,
        records: impl Iterator<Item = (Record<'a>, Effect)>,
    ) {
        self.kernel.entry(context).or_default().observe_kernel(records);
    }

    /// The thread is a forked child that starts inside a trigger.
    pub fn inherit(&mut self, stack_pointer: u64) {
        self.inherited = Some(stack_pointer);
    }

    pub fn inherited(&self) -> Option<u64> {
        self.inherited
    }

    /// Appends the records, oldest first.
    pub fn copy_to(&self, words: &mut Vec<u64>) {
        let stacks = self.others.values().chain([&self.current]);
        let mut user: Vec<_> = stacks.flat_map(|stack| Record::all(stack.words())).collect();
        if !self.others.is_empty() {
            user.sort_by_key(|record| record.time());
        }
        words.extend(user.iter().flat_map(|record| record.words()));
        words.extend(self.kernel.values().flat_map(|stack| stack.words()));
    }
}

/// The open frames of a Go process, which move from thread to thread.
#[derive(Default)]
pub struct Goroutines {
    /// By id: the thread that last ran it, and its frames.
    stacks: FxHashMap<u64, (u32, Stack)>,
}

impl Goroutines {
    pub fn observe(
        &mut self,
        tid: u32,
        (id, frame): (u64, u64),
        record: Record<'_>,
        effect: Effect,
    ) {
        let (last_tid, stack) = self.stacks.entry(id).or_default();
        *last_tid = tid;
        stack.observe(frame, effect, record);
        if stack.is_empty() {
            self.stacks.remove(&id);
        }
    }

    /// Appends the records of the goroutines that this thread was the last to run.
    pub fn copy_to(&self, tid: u32, words: &mut Vec<u64>) {
        let stacks = self.stacks.values().filter(|(last_tid, _)| *last_tid == tid);
        words.extend(stacks.flat_map(|(_, stack)| stack.words()));
    }
}
