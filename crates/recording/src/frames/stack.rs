//! The open frames of one stack.

use std::cmp::Ordering;

use callscope_model::Record;

use crate::sites::Effect;

/// A stack pointer this near to a stack's frames is taken to be on that stack. Taking one stack
/// for two loses no frame, as the opposite mistake would, so this errs on the small side.
pub const REACH: u64 = 4 << 10;
/// Deeper frames are not kept. A stack of the usual size overflows before this.
const MAX_WORDS: usize = 1 << 22;

/// An entry, or a `Tail` or `Loop` record that follows one.
struct Frame {
    stack_pointer: u64,
    /// Where its record starts in `Stack::words`.
    start: usize,
    effect: Effect,
}

#[derive(Default)]
pub struct Stack {
    frames: Vec<Frame>,
    words: Vec<u64>,
    /// The thread has left it for an older stack, so it is a coroutine's and not just what lies
    /// beyond a large frame.
    pub was_suspended: bool,
}

impl Stack {
    pub fn observe(&mut self, stack_pointer: u64, effect: Effect, record: Record<'_>) {
        use Effect::{Entry, Landing, LibraryCall, LibraryEntry, Loop, Return, Tail};
        let here = |frame: &Frame| frame.stack_pointer == stack_pointer;
        let met = self.innermost_at(stack_pointer);
        if matches!((effect, met), (Effect::None, _) | (Return | Tail | Loop, None)) {
            return;
        }
        self.unwind_to(stack_pointer);
        match (effect, met) {
            (Landing, _) => {}
            (Return, _) => self.pop_while(here),
            (Entry, Some(Loop)) => self.pop_while(|frame| frame.effect == Loop),
            (Tail | Loop, _)
            | (_, Some(Tail))
            | (Entry | LibraryEntry, Some(LibraryCall | LibraryEntry)) => {
                self.push(stack_pointer, effect, record);
            }
            _ => {
                self.pop_while(here);
                self.push(stack_pointer, effect, record);
            }
        }
    }

    /// The kernel's frames at one stack pointer nest, and each has a return of its own.
    pub fn observe_kernel<'a>(&mut self, records: impl Iterator<Item = (Record<'a>, Effect)>) {
        // Most calls end within the run, so entries are copied only once something else comes.
        let mut pending: Vec<Record<'a>> = Vec::with_capacity(16);
        for (record, effect) in records {
            let stack_pointer = record.stack_pointer();
            match (effect, pending.last().map(|entry| entry.stack_pointer().cmp(&stack_pointer))) {
                (Effect::Entry, Some(Ordering::Greater)) => pending.push(record),
                (Effect::Return, Some(Ordering::Equal)) => drop(pending.pop()),
                (Effect::Entry, _) => {
                    self.push_entries(&mut pending);
                    // A system call is inside no other kernel frame.
                    let is_system_call = stack_pointer == u64::MAX;
                    self.pop_while(|frame| frame.stack_pointer < stack_pointer || is_system_call);
                    pending.push(record);
                }
                (Effect::Return, _) => {
                    self.push_entries(&mut pending);
                    if self.innermost_at(stack_pointer).is_some() {
                        self.unwind_to(stack_pointer);
                        self.pop_if(|_| true);
                    }
                }
                _ => {}
            }
        }
        self.push_entries(&mut pending);
    }

    fn push_entries(&mut self, entries: &mut Vec<Record<'_>>) {
        entries.drain(..).for_each(|entry| self.push(entry.stack_pointer(), Effect::Entry, entry));
    }

    /// Ends the frames below a stack pointer.
    pub fn unwind_to(&mut self, stack_pointer: u64) {
        self.pop_while(|frame| frame.stack_pointer < stack_pointer);
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// The records of its frames, outermost first.
    pub fn words(&self) -> &[u64] {
        &self.words
    }

    /// The stack pointers of its innermost and outermost frames.
    pub fn span(&self) -> Option<(u64, u64)> {
        Some((self.frames.last()?.stack_pointer, self.frames.first()?.stack_pointer))
    }

    pub fn reaches(&self, stack_pointer: u64) -> bool {
        self.span().is_some_and(|(inner, outer)| {
            (inner.saturating_sub(REACH)..=outer.saturating_add(REACH)).contains(&stack_pointer)
        })
    }

    fn innermost_at(&self, stack_pointer: u64) -> Option<Effect> {
        let frame = self.frames.iter().rfind(|frame| frame.stack_pointer >= stack_pointer)?;
        (frame.stack_pointer == stack_pointer).then_some(frame.effect)
    }

    fn push(&mut self, stack_pointer: u64, effect: Effect, record: Record<'_>) {
        if self.words.len() < MAX_WORDS {
            self.frames.push(Frame { stack_pointer, start: self.words.len(), effect });
            self.words.extend_from_slice(record.words());
        }
    }

    fn pop_while(&mut self, is_gone: impl Fn(&Frame) -> bool) {
        while self.pop_if(&is_gone) {}
    }

    fn pop_if(&mut self, is_gone: impl Fn(&Frame) -> bool) -> bool {
        let popped = self.frames.pop_if(|top| is_gone(top));
        popped.inspect(|frame| self.words.truncate(frame.start)).is_some()
    }
}
