//! Which records belong to frames that are still open.
//!
//! This does not build the tree. It keeps the records from which the tree builder would arrive at
//! the same open frames, and has to do so in a nanosecond or two for each record.

mod stack;

use std::collections::BTreeMap;

use callscope_model::Record;
use rustc_hash::FxHashMap;

use self::stack::Stack;
use crate::sites::Effect;

/// An exception or a `longjmp` is not taken to have unwound more of a stack than this.
const LONGEST_JUMP: u64 = 4 << 20;
/// Coroutines that are abandoned never return, so there is a limit to how many are remembered.
const MAX_STACKS: usize = 1 << 14;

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
    /// `record` starts at index `at` of `batch`, which must be settled before it is gone.
    #[inline(always)]
    pub fn observe_user(&mut self, record: Record<'_>, effect: Effect, batch: &[u64], at: usize) {
        let stack_pointer = record.stack_pointer();
        if !(self.current.reaches(stack_pointer) && self.kernel.is_empty()) {
            self.arrive(stack_pointer, effect, batch);
        }
        self.current.observe(stack_pointer, effect, at);
    }

    /// The thread has come from the kernel or from another stack, or had no frame open.
    #[inline(never)]
    fn arrive(&mut self, stack_pointer: u64, effect: Effect, batch: &[u64]) {
        if !self.kernel.is_empty() {
            self.kernel.clear();
        }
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
        let mut left = std::mem::replace(&mut self.current, next.unwrap_or_default());
        if let Some((_, outer)) = left.span().filter(|_| self.others.len() < MAX_STACKS) {
            left.settle(batch);
            self.others.insert(outer, left);
        }
        if effect == Effect::Landing {
            let unwound = stack_pointer.saturating_sub(LONGEST_JUMP)..stack_pointer;
            self.others.extract_if(unwound, |_, stack| !stack.was_suspended).for_each(drop);
        }
    }

    pub fn observe_kernel(&mut self, record: Record<'_>, effect: Effect) {
        self.kernel.entry(record.context()).or_default().observe_kernel(effect, record);
    }

    pub fn settle(&mut self, batch: &[u64]) {
        self.current.settle(batch);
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
            user.sort_by_key(|record| record.time_ns());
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
        stack.observe_alone(frame, effect, record);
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
