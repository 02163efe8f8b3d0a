//! One thread's Python frames, and what each raw record does to them.

use std::io;
use std::rc::Rc;

use callscope_model::dynamic::{self, Heap};
use callscope_model::record::{self, HEADER_WORDS};
use callscope_model::{Consumer, Ids, Item, Nanos, Record, Thread, Value};
use callscope_probe::RecordedCall;
use rustc_hash::FxHashMap;

use super::functions::{Description, Functions, Kind, PythonFunction};
use crate::raw::{DESCRIPTION, RESUMED, Words};

/// An exit belongs to the innermost frame, unless its entry was not seen, or records were lost.
/// Then it is sought among this many.
const FRAMES_SEARCHED: usize = 64;
/// A thread that has more frames than this is writing nonsense.
const MOST_FRAMES: usize = 1 << 22;
/// The frames of triggers are remembered for forked children, and forgotten at this many.
const MOST_TRIGGER_FRAMES: usize = 1 << 16;

/// A frame whose entry was recorded.
#[derive(Clone)]
pub(super) struct Frame {
    /// That of its `_PyInterpreterFrame`.
    address: u64,
    /// That of the C function which interprets it.
    pub stack_pointer: u64,
    /// `None` if its call is not shown.
    function: Option<Rc<PythonFunction>>,
    /// It is a trigger in the standard library, or is inside one.
    is_beneath_library: bool,
}

#[derive(Default)]
pub(super) struct ThreadState {
    pub comm: String,
    /// By the address of the code object. A thread describes each before it uses it.
    code: FxHashMap<u64, Rc<PythonFunction>>,
    /// Outermost first.
    pub frames: Vec<Frame>,
    /// How many of those were open when records were lost, and so may have ended.
    pub doubtful: usize,
    /// It may have run the JIT's code, so nothing more is known of its frames.
    pub is_given_up: bool,
}

/// What all the threads share.
#[derive(Default)]
pub(super) struct Shared {
    pub functions: Functions,
    /// The latest trigger at each frame's address.
    pub trigger_frames: FxHashMap<u64, Frame>,
    /// The records that are to be passed on.
    pub pending: Vec<u64>,
    /// The values of the record that is being made.
    values: Vec<u64>,
    heap: Heap,
}

/// A raw record.
#[derive(Clone, Copy)]
pub(super) struct Raw<'a> {
    pub record: Record<'a>,
    pub frame: u64,
    pub words: Words<'a>,
}

/// Translates one batch of a thread's records.
pub(super) struct Batch<'a> {
    pub thread: Thread,
    pub state: &'a mut ThreadState,
    pub shared: &'a mut Shared,
    pub ids: &'a mut Ids,
    pub out: &'a mut dyn Consumer,
}

impl Batch<'_> {
    #[inline]
    pub fn begin(&mut self, raw: Raw<'_>) -> io::Result<()> {
        let Raw { record, frame: address, mut words } = raw;
        let Some(function) = self.function(&mut words)? else { return self.lose(record.time()) };
        let stack_pointer = record.stack_pointer();
        if self.state.doubtful > 0 {
            self.drop_ended_frames(address, stack_pointer);
        }
        let caller = self.state.frames.last();
        // One handler may hand over to another, or a signal may have sent the thread back to it.
        if caller.is_some_and(|caller| caller.address == address) {
            return Ok(());
        }
        if self.state.frames.len() == MOST_FRAMES {
            return self.lose(record.time());
        }
        let is_beneath_library = caller.is_some_and(|caller| caller.is_beneath_library);
        let mut frame = Frame { address, stack_pointer, function: None, is_beneath_library };

        let is_resumed = words.word() == Some(RESUMED);
        if let Some(is_trigger) = self.select(&function, is_resumed, words, &mut frame) {
            let mut kind = Kind::Call;
            if is_resumed {
                kind = Kind::Resumption;
                self.shared.values.push(dynamic::TRUE);
            } else {
                for parameter in &function.description.parameters {
                    self.add_value(&mut words, parameter.is_in_cell);
                }
            }
            self.write(&function, kind, is_trigger, record.time(), stack_pointer)?;
            frame.function = Some(function);
            if is_trigger {
                self.remember_trigger(&frame);
            }
        }
        self.state.frames.push(frame);
        Ok(())
    }

    /// `kind` is a return or an unwind.
    #[inline]
    pub fn end(&mut self, mut raw: Raw<'_>, kind: Kind) -> io::Result<()> {
        let Some(frame) = self.take_frame(raw.frame) else { return Ok(()) };
        let Some(function) = frame.function else { return Ok(()) };
        if kind == Kind::Return {
            self.add_value(&mut raw.words, false);
        } else {
            let name = raw.words.type_name().map_or_else(unreadable, Value::Name);
            self.shared.values.push(self.shared.heap.add(&name));
        }
        self.write(&function, kind, false, raw.record.time(), frame.stack_pointer)
    }

    /// Ends all the frames. As records are said to be lost first, their ends show no values.
    pub fn give_up(&mut self, time: Nanos) -> io::Result<()> {
        self.lose(time)?;
        self.state.is_given_up = true;
        while let Some(frame) = self.state.frames.pop() {
            if let Some(function) = frame.function {
                self.shared.values.push(self.shared.heap.add(&unreadable()));
                self.write(&function, Kind::Return, false, time, frame.stack_pointer)?;
            }
        }
        Ok(())
    }

    pub fn lose(&mut self, time: Nanos) -> io::Result<()> {
        self.pass_on()?;
        self.state.doubtful = self.state.frames.len();
        self.out.accept(Item::Lost { thread: self.thread, time, count: 1 })
    }

    pub fn pass_on(&mut self) -> io::Result<()> {
        if !self.shared.pending.is_empty() {
            self.out.accept(Item::Records { thread: self.thread, words: &self.shared.pending })?;
            self.shared.pending.clear();
        }
        Ok(())
    }

    /// Reads which code object an entry is of, and its description if it has one.
    #[inline]
    fn function(&mut self, words: &mut Words<'_>) -> io::Result<Option<Rc<PythonFunction>>> {
        if words.word_if(|word| word == DESCRIPTION).is_none() {
            return Ok(words.word().and_then(|code| self.state.code.get(&code)).cloned());
        }
        let Some((description, code)) = Description::read(words).zip(words.word()) else {
            // It may have taken the address of any other.
            self.state.code.clear();
            return Ok(None);
        };
        let function = self.shared.functions.of(description, self.out)?;
        self.state.code.insert(code, function.clone());
        Ok(Some(function))
    }

    /// `None` if a call is not shown, and else whether it is a trigger.
    #[inline]
    fn select(
        &self,
        function: &PythonFunction,
        is_resumed: bool,
        arguments: Words<'_>,
        frame: &mut Frame,
    ) -> Option<bool> {
        let verdict = function.verdict.borrow();
        let mut args = None;
        for wish in &verdict.wishes {
            if let Some(condition) = &wish.condition {
                let args = args.get_or_insert_with(|| decoded(function, is_resumed, arguments));
                let comm = &self.state.comm;
                let call = RecordedCall { args, shapes: &[], result: None, duration: None, comm };
                if !condition.holds(&call) {
                    continue;
                }
            }
            frame.is_beneath_library |= wish.is_trigger && verdict.is_library;
            return Some(wish.is_trigger);
        }
        (frame.is_beneath_library && verdict.is_shown_beneath_library).then_some(false)
    }

    /// After a loss, a new frame shows which of the old ones are gone: the one whose memory it has,
    /// and those that were further in on the C stack.
    fn drop_ended_frames(&mut self, address: u64, stack_pointer: u64) {
        let ThreadState { frames, doubtful, .. } = self.state;
        if frames.len() > *doubtful {
            return;
        }
        while frames.pop_if(|frame| frame.stack_pointer < stack_pointer).is_some() {}
        *doubtful = frames.len();
        self.take_frame(address);
    }

    /// Takes off the frame at this address, and any inside it.
    #[inline]
    fn take_frame(&mut self, address: u64) -> Option<Frame> {
        let frames = &mut self.state.frames;
        let mut nearest = frames.iter().rev().take(FRAMES_SEARCHED + self.state.doubtful);
        let inner = nearest.position(|frame| frame.address == address)?;
        frames.truncate(frames.len() - inner);
        self.state.doubtful = self.state.doubtful.min(frames.len() - 1);
        frames.pop()
    }

    fn remember_trigger(&mut self, frame: &Frame) {
        let known = &mut self.shared.trigger_frames;
        if known.len() == MOST_TRIGGER_FRAMES {
            known.clear();
        }
        known.insert(frame.address, frame.clone());
    }

    #[inline]
    fn add_value(&mut self, words: &mut Words<'_>, is_in_cell: bool) {
        let word = match words.word_if(dynamic::is_in_place) {
            Some(word) => word,
            None => self.shared.heap.add(&value(words, is_in_cell)),
        };
        self.shared.values.push(word);
    }

    /// Makes a record of the values that were added, for the frame inside all those that are open.
    #[inline]
    fn write(
        &mut self,
        function: &PythonFunction,
        kind: Kind,
        is_trigger: bool,
        time: Nanos,
        stack_pointer: u64,
    ) -> io::Result<()> {
        let Shared { pending, values, heap, .. } = self.shared;
        let site = function.site(kind, is_trigger, !heap.is_empty(), self.ids, self.out)?;
        let key = u64::from(u32::MAX) - self.state.frames.len() as u64;
        let start = pending.len();
        // The lane is this run of the interpreter's loop, and is known by its stack pointer.
        pending.extend_from_slice(&[0, time.0, stack_pointer, stack_pointer, key]);
        pending.append(values);
        if !heap.is_empty() {
            heap.move_to(pending);
        }
        debug_assert!((HEADER_WORDS..=record::MAX_WORDS).contains(&(pending.len() - start)));
        pending[start] = record::header(site, pending.len() - start, 0);
        Ok(())
    }
}

/// After a value that cannot be read, it is not known where the next one starts.
fn value(words: &mut Words<'_>, is_in_cell: bool) -> Value {
    words.value(is_in_cell).unwrap_or_else(|| {
        *words = Words(&[]);
        unreadable()
    })
}

fn unreadable() -> Value {
    Value::Unavailable("it could not be read".to_owned())
}

/// The arguments of a call, as its event will have them.
fn decoded<'a>(
    function: &'a PythonFunction,
    is_resumed: bool,
    mut words: Words<'_>,
) -> Vec<(&'a str, Value)> {
    if is_resumed {
        return vec![(dynamic::RESUMED, Value::Bool(true))];
    }
    let parameters = function.description.parameters.iter();
    parameters.map(|it| (it.name.as_str(), value(&mut words, it.is_in_cell))).collect()
}
