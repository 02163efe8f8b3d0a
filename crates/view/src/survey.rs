//! One pass over the whole recording, in the background, for what no single block can tell.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};

use callscope_model::{FunctionId, Nanos, Summary, Thread};
use callscope_recording::Reader;
use callscope_report::{escape, milestone_text};
use callscope_tree::{
    self as tree, Builder, Event, EventKind, Filter, Happening, Loss, OffCpu, PerCall, Sink,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::page::{CallKey, End};

/// Where to find a call's row.
#[derive(Clone, Copy)]
pub struct Bookmark {
    pub key: CallKey,
    /// The block to try first.
    pub block: usize,
}

#[derive(Default)]
pub struct ThreadInfo {
    pub comm: String,
    pub calls: u64,
    /// The blocks that have its events, in order.
    pub blocks: Vec<usize>,
}

/// What is known of some run of blocks.
#[derive(Default)]
pub struct Findings {
    /// How many blocks have been read, from the first.
    pub blocks_read: usize,
    pub threads: BTreeMap<Thread, ThreadInfo>,
    /// The ends of the calls that began in an earlier block.
    pub ends: FxHashMap<CallKey, End>,
    /// Those of them that have nothing inside.
    pub leaves: FxHashSet<CallKey>,
    /// The longest call of each function.
    pub longest: FxHashMap<FunctionId, Bookmark>,
    /// The call with the most time of its own, outside its callees.
    pub slowest: Option<Bookmark>,
    /// What is wrong with the recording.
    pub warning: Option<String>,
}

impl Findings {
    fn append(&mut self, later: Findings) {
        for (thread, new) in later.threads {
            let known = self.threads.entry(thread).or_default();
            known.comm = new.comm;
            known.calls += new.calls;
            known.blocks.extend(new.blocks);
        }
        self.blocks_read = self.blocks_read.max(later.blocks_read);
        self.ends.extend(later.ends);
        self.leaves.extend(later.leaves);
        self.longest.extend(later.longest);
        self.slowest = later.slowest.or(self.slowest);
        self.warning = later.warning.or(self.warning.take());
    }
}

pub struct Survey {
    pub findings: Findings,
    /// `None` once it is complete.
    updates: Option<Receiver<Findings>>,
}

impl Survey {
    pub fn start(reader: Arc<Reader>) -> Survey {
        let (sender, updates) = channel();
        std::thread::spawn(move || {
            let warning =
                read_all(&reader, &sender).unwrap_or_else(|error| Some(error.to_string()));
            // Nobody listens once the user has quit.
            let _ = sender.send(Findings { warning, ..Findings::default() });
        });
        Survey::from_updates(updates)
    }

    /// It is complete once the sender is gone.
    pub fn from_updates(updates: Receiver<Findings>) -> Survey {
        Survey { findings: Findings::default(), updates: Some(updates) }
    }

    pub fn is_complete(&self) -> bool {
        self.updates.is_none()
    }

    /// Takes in what has been found since the last time.
    pub fn update(&mut self) {
        while let Some(updates) = &self.updates {
            match updates.try_recv() {
                Ok(later) => self.findings.append(later),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => self.updates = None,
            }
        }
    }

    /// `false` only if the block is known to have none of the thread's events.
    pub fn may_have(&self, block: usize, thread: Thread) -> bool {
        let known = self.findings.threads.get(&thread);
        block >= self.findings.blocks_read
            || known.is_some_and(|thread| thread.blocks.binary_search(&block).is_ok())
    }
}

/// Gives a description of any damage.
fn read_all(
    reader: &Reader,
    sender: &Sender<Findings>,
) -> Result<Option<String>, callscope_recording::Error> {
    let block = Cell::new(0);
    let mut builder = Builder::new(Surveyor::new(&block, sender), Filter::default());
    let mut playback = reader.play()?;
    while playback.advance(&mut builder)? {
        block.set(playback.blocks_done());
    }
    let damage = playback.finish(&mut builder)?;
    builder.finish()?;
    Ok((!damage.is_empty()).then(|| damage.to_string()))
}

struct OpenCall {
    block: usize,
    is_leaf: bool,
}

pub struct Surveyor<'a> {
    /// The block that is being read.
    block: &'a Cell<usize>,
    sender: &'a Sender<Findings>,
    /// Of the block after its `blocks_read`.
    unsent: Findings,
    open: PerCall<OpenCall>,
    /// By function id.
    longest: Vec<Option<Nanos>>,
    slowest: Nanos,
}

impl<'a> Surveyor<'a> {
    pub fn new(block: &'a Cell<usize>, sender: &'a Sender<Findings>) -> Surveyor<'a> {
        Surveyor {
            block,
            sender,
            unsent: Findings::default(),
            open: PerCall::default(),
            longest: Vec::new(),
            slowest: Nanos(0),
        }
    }

    fn send(&mut self) -> io::Result<()> {
        let blocks_read = self.block.get();
        let found =
            std::mem::replace(&mut self.unsent, Findings { blocks_read, ..Findings::default() });
        self.sender
            .send(Findings { blocks_read, ..found })
            .map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn note_thread(&mut self, thread: Thread, comm: &str) -> io::Result<&mut ThreadInfo> {
        if self.unsent.blocks_read != self.block.get() {
            self.send()?;
        }
        let blocks = || vec![self.block.get()];
        let new = || ThreadInfo { comm: escape(comm).into_owned(), calls: 0, blocks: blocks() };
        Ok(self.unsent.threads.entry(thread).or_insert_with(new))
    }

    fn end(&mut self, event: &Event<'_>, end: &tree::End) {
        let Some(call) = self.open.remove(end.call) else { return };
        let bookmark = Bookmark { key: CallKey::of(event), block: call.block };
        if call.block != self.block.get() {
            self.unsent.ends.insert(bookmark.key, End::of(event, end));
            if call.is_leaf {
                self.unsent.leaves.insert(bookmark.key);
            }
        }
        let function = event.function_id.0 as usize;
        self.longest.resize(self.longest.len().max(function + 1), None);
        if self.longest[function] < Some(end.duration) {
            self.longest[function] = Some(end.duration);
            self.unsent.longest.insert(event.function_id, bookmark);
        }
        if end.own > self.slowest {
            self.slowest = end.own;
            self.unsent.slowest = Some(bookmark);
        }
    }
}

impl Sink for Surveyor<'_> {
    fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        let thread = self.note_thread(event.thread, event.comm)?;
        match &event.kind {
            EventKind::Call(call) => {
                thread.calls += 1;
                self.open.insert(*call, OpenCall { block: self.block.get(), is_leaf: true });
            }
            EventKind::End(end) => self.end(event, end),
            EventKind::Hit { .. } => {}
        }
        if let Some(caller) = event.parent.and_then(|parent| self.open.get_mut(parent)) {
            caller.is_leaf = false;
        }
        Ok(())
    }

    fn milestone(&mut self, happening: Happening<'_>) -> io::Result<()> {
        if milestone_text(happening.milestone).is_none() {
            return Ok(());
        }
        if let Some(caller) = happening.parent.and_then(|parent| self.open.get_mut(parent)) {
            caller.is_leaf = false;
        }
        self.note_thread(happening.thread, happening.comm).map(drop)
    }

    fn off_cpu(&mut self, off: OffCpu<'_>) -> io::Result<()> {
        if let Some(caller) = self.open.get_mut(off.parent) {
            caller.is_leaf = false;
        }
        self.note_thread(off.thread, off.comm).map(drop)
    }

    fn lost(&mut self, loss: Loss<'_>) -> io::Result<()> {
        self.note_thread(loss.thread, loss.comm).map(drop)
    }

    fn finish(&mut self, _summary: &Summary) -> io::Result<()> {
        self.send()
    }
}
