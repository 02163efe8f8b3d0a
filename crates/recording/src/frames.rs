//! Which records belong to frames that are still open.
//!
//! This does not build the tree. It keeps the records from which the tree builder would arrive at
//! the same open frames, and has to do so in a nanosecond or two for each record.

use std::collections::BTreeMap;

use callscope_model::Record;
use rustc_hash::FxHashMap;

use crate::sites::Effect;

/// A stack pointer this near to a stack's frames is taken to be on that stack. Guessing that one
/// stack is two loses no frame, as the opposite mistake would, so this errs on the small side.
const REACH: u64 = 16 << 10;
/// Deeper frames are not kept. A default stack overflows well before this.
const MAX_FRAMES: usize = 1 << 20;
/// Coroutines that are abandoned never return, so there is a limit to how many are remembered.
const MAX_STACKS: usize = 1 << 14;

struct Frame {
    stack_pointer: u64,
    /// Where its record starts: in `Stack::words` if it is settled, and in the batch if not.
    at: usize,
    /// An entry at the same stack pointer nests in it, and does not replace it.
    waiting: bool,
}

/// The entries of one stack, and the `Tail` and `Loop` records between them.
///
/// Most calls return within the batch of records in which they began. So a record is not copied
/// until the batch ends and its frame is found to be open still: it is then settled.
#[derive(Default)]
struct Stack {
    frames: Vec<Frame>,
    settled: usize,
    words: Vec<u64>,
}

impl Stack {
    #[inline(always)]
    fn observe(&mut self, stack_pointer: u64, effect: Effect, at: usize) {
        let here = |frame: &Frame| frame.stack_pointer == stack_pointer;
        let below = |frame: &Frame| frame.stack_pointer < stack_pointer;
        match effect {
            Effect::Open | Effect::OpenWaiting => {
                self.pop_while(below);
                if self.frames.last().is_some_and(|top| here(top) && !top.waiting) {
                    self.pop_while(here);
                }
                self.push(Frame { stack_pointer, at, waiting: effect == Effect::OpenWaiting });
            }
            Effect::Wait => {
                self.pop_while(below);
                if self.frames.last().is_some_and(here) {
                    self.push(Frame { stack_pointer, at, waiting: true });
                }
            }
            Effect::Close => self.pop_while(|frame| frame.stack_pointer <= stack_pointer),
            Effect::Land => self.pop_while(below),
            Effect::None => {}
        }
    }

    /// For the stacks whose records are not part of a batch that is settled later.
    fn observe_and_settle(&mut self, stack_pointer: u64, effect: Effect, record: Record<'_>) {
        self.observe(stack_pointer, effect, 0);
        self.settle(record.words());
    }

    #[inline(always)]
    fn push(&mut self, frame: Frame) {
        if self.frames.len() < MAX_FRAMES {
            self.frames.push(frame);
        }
    }

    #[inline(always)]
    fn pop_while(&mut self, is_gone: impl Fn(&Frame) -> bool) {
        while self.pop_if(&is_gone) {}
    }

    #[inline(always)]
    fn pop_if(&mut self, is_gone: impl Fn(&Frame) -> bool) -> bool {
        let Some(frame) = self.frames.pop_if(|top| is_gone(top)) else { return false };
        if self.frames.len() < self.settled {
            self.settled -= 1;
            self.words.truncate(frame.at);
        }
        true
    }

    fn settle(&mut self, batch: &[u64]) {
        for frame in &mut self.frames[self.settled..] {
            let record = Record::split(&batch[frame.at..]).map(|(record, _)| record.words());
            frame.at = self.words.len();
            self.words.extend_from_slice(record.unwrap_or_default());
        }
        self.settled = self.frames.len();
    }

    /// The stack pointers of its innermost and outermost frames.
    #[inline(always)]
    fn span(&self) -> Option<(u64, u64)> {
        Some((self.frames.last()?.stack_pointer, self.frames.first()?.stack_pointer))
    }

    #[inline(always)]
    fn reaches(&self, stack_pointer: u64) -> bool {
        self.span().is_some_and(|(inner, outer)| {
            (inner.saturating_sub(REACH)..=outer.saturating_add(REACH)).contains(&stack_pointer)
        })
    }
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
        let has_left = |sp| sp < stack_pointer || sp == stack_pointer && effect == Effect::Close;
        self.inherited.take_if(|inherited| has_left(*inherited));
        if self.current.reaches(stack_pointer) {
            return;
        }
        let above = self.others.range(stack_pointer..).next();
        let below = self.others.range(..stack_pointer).next_back();
        let found = above.into_iter().chain(below).find(|(_, stack)| stack.reaches(stack_pointer));
        let next = found.map(|(key, _)| *key).and_then(|key| self.others.remove(&key));
        if next.is_none() && self.current.frames.is_empty() {
            return;
        }
        let mut left = std::mem::replace(&mut self.current, next.unwrap_or_default());
        if let Some((_, outer)) = left.span().filter(|_| self.others.len() < MAX_STACKS) {
            left.settle(batch);
            self.others.insert(outer, left);
        }
    }

    pub fn observe_kernel(&mut self, record: Record<'_>, effect: Effect) {
        let stack_pointer = record.stack_pointer();
        let stack = self.kernel.entry(record.context()).or_default();
        if effect == Effect::Close {
            // Each of the kernel's frames at one stack pointer has a return of its own.
            stack.pop_while(|frame| frame.stack_pointer < stack_pointer);
            stack.pop_if(|frame| frame.stack_pointer == stack_pointer);
        } else {
            stack.observe_and_settle(stack_pointer, effect, record);
        }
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
        let mut user: Vec<_> = stacks.flat_map(|stack| Record::all(&stack.words)).collect();
        if !self.others.is_empty() {
            user.sort_by_key(|record| record.time_ns());
        }
        words.extend(user.iter().flat_map(|record| record.words()));
        words.extend(self.kernel.values().flat_map(|stack| &stack.words));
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
        stack.observe_and_settle(frame, effect, record);
        if stack.frames.is_empty() {
            self.stacks.remove(&id);
        }
    }

    /// Appends the records of the goroutines that this thread was the last to run.
    pub fn copy_to(&self, tid: u32, words: &mut Vec<u64>) {
        let stacks = self.stacks.values().filter(|(last_tid, _)| *last_tid == tid);
        words.extend(stacks.flat_map(|(_, stack)| &stack.words));
    }
}
