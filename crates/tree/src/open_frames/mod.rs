//! The records of the frames that are open, from which a reader can start in the middle.
//!
//! The rules are those of the tree builder, as this is its first stage with another listener. That
//! stage takes too long for every record of a recording, so [`shortcuts`] first leaves out the
//! calls that begin and end within a run.

mod entries;
mod shortcuts;

use std::io;

use callscope_model::{Item, Thread};

use self::entries::Entries;
use crate::Filter;
use crate::definitions::Definitions;
use crate::nesting::Nesting;

/// Some records of one thread, with what their writer already knows about them.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    /// The records, and nothing after them.
    pub words: &'a [u64],
    /// The index of each one's first word.
    pub starts: &'a [usize],
    /// Each one's stack pointer.
    pub stack_pointers: &'a [u64],
    /// All are user records of known sites, and none is a runtime's.
    pub is_native: bool,
}

/// Follows a stream, and keeps the records of its open frames.
pub struct OpenFrames {
    definitions: Definitions,
    nesting: Nesting<Entries>,
}

impl Default for OpenFrames {
    fn default() -> OpenFrames {
        OpenFrames {
            definitions: Definitions::default(),
            nesting: Nesting::new(Entries::default()),
        }
    }
}

impl OpenFrames {
    /// Takes the next item of the stream.
    pub fn observe(&mut self, item: Item<'_>) -> io::Result<()> {
        match item {
            Item::Function(id, function) => {
                self.definitions.add_function(id, function, &Filter::default());
            }
            Item::Site(site) => self.definitions.add_site(&site),
            Item::Skimmed { thread, returned, words } => {
                if returned != 0 {
                    let end = returned.saturating_add(1);
                    self.nesting
                        .with_thread(thread, |it, state| it.end_frames_below(state, end))?;
                }
                self.nesting.accept(Item::Records { thread, words }, &self.definitions)?;
            }
            other => self.nesting.accept(other, &self.definitions)?,
        }
        Ok(())
    }

    /// A fast path, with the effect of observing the run as [`Item::Records`].
    pub fn observe_run(&mut self, thread: Thread, run: Run<'_>) -> io::Result<()> {
        let known = &self.definitions;
        self.nesting
            .with_thread(thread, |nesting, state| shortcuts::apply(nesting, state, run, known))
    }

    /// The records of a thread's open frames, oldest first, as [`Item::Open`] takes them. A stack
    /// that moves between threads counts as that of the last to run it.
    pub fn records_of(&self, thread: Thread) -> Vec<u64> {
        let entries = &self.nesting.listener;
        let movable = self.nesting.movable_slots(thread.pid);
        let own = movable.filter(|slot| entries.thread_of(*slot) == thread);
        entries.merged(self.nesting.slots_of(thread).chain(own), &self.definitions)
    }

    /// What [`Item::Inherited`] would have to say about a thread here.
    pub fn inherited_trigger(&self, thread: Thread) -> Option<u64> {
        self.nesting.inherited_trigger(thread)
    }
}
