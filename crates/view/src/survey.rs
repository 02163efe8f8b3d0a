//! One pass over the whole recording, in the background, for what no single block can tell.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};

use callscope_model::{FunctionId, Summary, Thread};
use callscope_recording::Reader;
use callscope_report::{Lanes, escape};
use callscope_tree::{Builder, Event, EventKind, Filter, Sink};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::page::{CallKey, End, duration_ns};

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
            (known.comm, known.calls) = (new.comm, known.calls + new.calls);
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
    news: Option<Receiver<Findings>>,
}

impl Survey {
    pub fn start(reader: Arc<Reader>) -> Survey {
        let (sender, news) = channel();
        std::thread::spawn(move || {
            let warning =
                read_all(&reader, &sender).unwrap_or_else(|error| Some(error.to_string()));
            // Nobody listens once the user has quit.
            let _ = sender.send(Findings { warning, ..Findings::default() });
        });
        Survey { findings: Findings::default(), news: Some(news) }
    }

    pub fn is_complete(&self) -> bool {
        self.news.is_none()
    }

    /// Takes in what has been found since the last time.
    pub fn update(&mut self) {
        while let Some(news) = &self.news {
            match news.try_recv() {
                Ok(later) => self.findings.append(later),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => self.news = None,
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
    let sink = Surveyor {
        block: &block,
        sender,
        unsent: Findings::default(),
        open: Lanes::default(),
        longest_ns: Vec::new(),
        slowest_ns: 0,
    };
    let mut builder = Builder::new(sink, Filter::default());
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
    callees_ns: u64,
    is_leaf: bool,
}

struct Surveyor<'a> {
    /// The block that is being read.
    block: &'a Cell<usize>,
    sender: &'a Sender<Findings>,
    /// Of the block after its `blocks_read`.
    unsent: Findings,
    open: Lanes<OpenCall>,
    /// By function id.
    longest_ns: Vec<Option<u64>>,
    slowest_ns: u64,
}

impl Surveyor<'_> {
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

    fn end(&mut self, event: &Event<'_>, duration_ns: u64) {
        let stack = self.open.stack(event.lane);
        let Some(call) = stack.pop() else { return };
        if let Some(caller) = stack.last_mut() {
            caller.callees_ns = caller.callees_ns.saturating_add(duration_ns);
        }
        let bookmark = Bookmark { key: CallKey::of(event), block: call.block };
        if call.block != self.block.get() {
            self.unsent.ends.extend(End::of(event).map(|end| (bookmark.key, end)));
            self.unsent.leaves.extend(call.is_leaf.then_some(bookmark.key));
        }
        let function = event.function_id.0 as usize;
        self.longest_ns.resize(self.longest_ns.len().max(function + 1), None);
        if self.longest_ns[function] < Some(duration_ns) {
            self.longest_ns[function] = Some(duration_ns);
            self.unsent.longest.insert(event.function_id, bookmark);
        }
        let own_ns = duration_ns.saturating_sub(call.callees_ns);
        if own_ns > self.slowest_ns {
            (self.slowest_ns, self.unsent.slowest) = (own_ns, Some(bookmark));
        }
    }
}

impl Sink for Surveyor<'_> {
    fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        let thread = self.note_thread(event.thread, event.comm)?;
        if let Some(duration_ns) = duration_ns(event) {
            self.end(event, duration_ns);
            return Ok(());
        }
        let is_call = matches!(event.kind, EventKind::Call);
        thread.calls += u64::from(is_call);
        let stack = self.open.stack(event.lane);
        if let Some(caller) = stack.last_mut() {
            caller.is_leaf = false;
        }
        stack.extend(is_call.then(|| OpenCall {
            block: self.block.get(),
            callees_ns: 0,
            is_leaf: true,
        }));
        Ok(())
    }

    fn lost(&mut self, thread: Thread, comm: &str, _time_ns: u64, _count: u64) -> io::Result<()> {
        self.note_thread(thread, comm).map(drop)
    }

    fn split(&mut self, lane: u64, calls: usize, new_lane: u64) -> io::Result<()> {
        self.open.split(lane, calls, new_lane);
        Ok(())
    }

    fn finish(&mut self, _summary: &Summary) -> io::Result<()> {
        self.send()
    }
}
