//! The open frames of one stack.

use callscope_model::Record;

use crate::sites::Effect;

/// A stack pointer this near to a stack's frames is taken to be on that stack. Taking one stack
/// for two loses no frame, as the opposite mistake would, so this errs on the small side.
const REACH: u64 = 4 << 10;
/// Deeper frames are not kept. A stack of the usual size overflows before this.
const MAX_FRAMES: usize = 1 << 20;

/// An entry, or a `Tail` or `Loop` record that follows one.
struct Frame {
    stack_pointer: u64,
    /// Where its record starts: in `Stack::words` if it is settled, and in the batch if not.
    at: usize,
    effect: Effect,
}

/// Most calls return within the batch of records in which they began. So a record is not copied
/// until the batch ends and its frame is found to be open still: it is then settled.
#[derive(Default)]
pub struct Stack {
    frames: Vec<Frame>,
    settled: usize,
    words: Vec<u64>,
    /// The thread has left it for an older stack, so it is a coroutine's and not just what lies
    /// beyond a large frame.
    pub was_suspended: bool,
}

impl Stack {
    /// The record starts at index `at` of the batch.
    #[inline(always)]
    pub fn observe(&mut self, stack_pointer: u64, effect: Effect, at: usize) {
        let top = self.frames.last().map_or(u64::MAX, |top| top.stack_pointer);
        if effect == Effect::Entry && stack_pointer < top {
            self.push(Frame { stack_pointer, at, effect });
        } else if effect == Effect::Return && stack_pointer == top {
            self.pop_while(|frame| frame.stack_pointer == stack_pointer);
        } else {
            self.observe_unusual(Frame { stack_pointer, at, effect });
        }
    }

    #[inline(never)]
    fn observe_unusual(&mut self, new: Frame) {
        let here = |frame: &Frame| frame.stack_pointer == new.stack_pointer;
        let below = |frame: &Frame| frame.stack_pointer < new.stack_pointer;
        let met = self.frames.iter().rev().find(|frame| !below(frame));
        let met = met.filter(|frame| here(frame)).map(|frame| frame.effect);
        if matches!(
            (new.effect, met),
            (Effect::None, _) | (Effect::Return | Effect::Tail | Effect::Loop, None)
        ) {
            return;
        }
        self.pop_while(below);
        match (new.effect, met) {
            (Effect::Landing, _) => {}
            (Effect::Return, _) => self.pop_while(here),
            (Effect::Entry, Some(Effect::Loop)) => {
                self.pop_while(|frame| frame.effect == Effect::Loop)
            }
            (Effect::Tail | Effect::Loop, _) => self.push(new),
            (_, Some(Effect::Tail))
            | (
                Effect::Entry | Effect::LibraryEntry,
                Some(Effect::LibraryCall | Effect::LibraryEntry),
            ) => {
                self.push(new);
            }
            _ => {
                self.pop_while(here);
                self.push(new);
            }
        }
    }

    /// For a stack whose batch is not going to be settled.
    pub fn observe_alone(&mut self, stack_pointer: u64, effect: Effect, record: Record<'_>) {
        self.observe(stack_pointer, effect, 0);
        self.settle(record.words());
    }

    /// The kernel's frames at one stack pointer nest, and each has a return of its own.
    pub fn observe_kernel(&mut self, effect: Effect, record: Record<'_>) {
        let stack_pointer = record.stack_pointer();
        let here = |frame: &Frame| frame.stack_pointer == stack_pointer;
        if effect == Effect::Entry || effect == Effect::Return && self.frames.iter().rev().any(here)
        {
            // A system call is inside no other kernel frame.
            let is_system_call = effect == Effect::Entry && stack_pointer == u64::MAX;
            self.pop_while(|frame| frame.stack_pointer < stack_pointer || is_system_call);
        }
        if effect == Effect::Entry {
            self.push(Frame { stack_pointer, at: 0, effect });
            self.settle(record.words());
        } else if effect == Effect::Return {
            self.pop_if(here);
        }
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

    pub fn settle(&mut self, batch: &[u64]) {
        for frame in &mut self.frames[self.settled..] {
            let record = Record::split(&batch[frame.at..]).map(|(record, _)| record.words());
            frame.at = self.words.len();
            self.words.extend_from_slice(record.unwrap_or_default());
        }
        self.settled = self.frames.len();
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// The records of the frames that are settled, outermost first.
    pub fn words(&self) -> &[u64] {
        &self.words
    }

    /// The stack pointers of its innermost and outermost frames.
    #[inline(always)]
    pub fn span(&self) -> Option<(u64, u64)> {
        Some((self.frames.last()?.stack_pointer, self.frames.first()?.stack_pointer))
    }

    #[inline(always)]
    pub fn reaches(&self, stack_pointer: u64) -> bool {
        self.span().is_some_and(|(inner, outer)| {
            (inner.saturating_sub(REACH)..=outer.saturating_add(REACH)).contains(&stack_pointer)
        })
    }
}
