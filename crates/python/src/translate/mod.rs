//! Turns the raw records of an interpreter's sites into records of Python functions.

mod functions;
mod thread;

use std::io;
use std::sync::Arc;

use callscope_model::record::Status;
use callscope_model::{
    Consumer, FunctionId, Ids, Item, Provider, Record, Refusal, SiteId, Thread, Walk,
};
use callscope_probe::Request;
use rustc_hash::FxHashMap;

use self::functions::Kind;
use self::thread::{Batch, Raw, Shared, ThreadState};
use crate::raw::{Event, Words};
use crate::resolver::jit_is_on;
use crate::wishes::Wishes;

/// Stands between the patch engine and the rest of a trace.
#[derive(Default)]
pub struct Translator {
    /// By id: what the records of the interpreters' sites say. Empty until there is such a site.
    raw_sites: Vec<Option<RawSite>>,
    /// The file of each interpreter, by the function that stands for all its sites.
    interpreters: FxHashMap<FunctionId, Arc<str>>,
    threads: FxHashMap<Thread, ThreadState>,
    shared: Shared,
    has_reported_jit: bool,
}

#[derive(Clone, Copy)]
struct RawSite {
    event: Event,
    interpreter: FunctionId,
}

impl Translator {
    /// Puts a request's `python:` specs in force.
    pub fn switch(&mut self, request: &Request) {
        self.shared.functions.switch(Wishes::of(request));
    }

    /// A consumer that translates what it is given, and passes that on to `out`. Without `ids` it
    /// takes only definitions.
    pub fn before<'a>(
        &'a mut self,
        ids: Option<&'a mut Ids>,
        out: &'a mut dyn Consumer,
    ) -> impl Consumer + 'a {
        Stage { translator: self, ids, out }
    }

    /// Says that the stream has ended every open frame, though the threads run on.
    pub fn forget_frames(&mut self) {
        for state in self.threads.values_mut() {
            state.frames.clear();
            state.doubtful = 0;
        }
    }

    /// Corrects an engine's count of the functions probed, in which an interpreter is one.
    pub fn probed(&self, by_engine: u64) -> u64 {
        by_engine.saturating_sub(self.interpreters.len() as u64) + self.shared.functions.defined()
    }

    /// The probes that had an interpreter, and matched nothing that it ran.
    pub fn unmatched(&self) -> Vec<Refusal> {
        if self.interpreters.is_empty() {
            return Vec::new();
        }
        self.shared.functions.wishes.unmatched()
    }

    #[inline]
    fn raw_site(sites: &[Option<RawSite>], id: SiteId) -> Option<RawSite> {
        *sites.get(id.0 as usize)?
    }

    fn translate(
        &mut self,
        thread: Thread,
        words: &[u64],
        ids: &mut Ids,
        out: &mut dyn Consumer,
    ) -> io::Result<()> {
        let state = self.threads.entry(thread).or_default();
        let mut batch = Batch { thread, state, shared: &mut self.shared, ids, out };
        for record in Record::all(words) {
            let Some(site) = Self::raw_site(&self.raw_sites, record.site()) else {
                batch.shared.pending.extend_from_slice(record.words());
                continue;
            };
            if batch.state.is_given_up {
                continue;
            }
            let &[frame, extent, ref words @ ..] = record.payload() else { continue };
            if extent >> 32 == Status::NoAddress as u64 {
                batch.lose(record.time())?;
                continue;
            }
            let raw = Raw { record, frame, words: Words(words) };
            match site.event {
                Event::Begin => batch.begin(raw)?,
                Event::Leave => batch.end(raw, Kind::Return)?,
                Event::Unwind => batch.end(raw, Kind::Unwind)?,
                Event::Compiled => {
                    batch.give_up(record.time())?;
                    if !std::mem::replace(&mut self.has_reported_jit, true) {
                        let object = self.interpreters.get(&site.interpreter);
                        let refusal = jit_is_on(object.map_or("", |name| name));
                        batch.out.accept(Item::Skipped(refusal.into()))?;
                    }
                }
            }
        }
        batch.pass_on()
    }

    /// A forked child is inside the frame that its parent's gate was opened for. Gives the stack
    /// pointer of that frame, unless it turned out to be no trigger.
    fn inherit(&mut self, thread: Thread, address: u64) -> Option<u64> {
        let frame = self.shared.trigger_frames.get(&address)?;
        self.threads.entry(thread).or_default().frames = vec![frame.clone()];
        Some(frame.stack_pointer)
    }
}

struct Stage<'a> {
    translator: &'a mut Translator,
    ids: Option<&'a mut Ids>,
    out: &'a mut dyn Consumer,
}

impl Consumer for Stage<'_> {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        let translator = &mut *self.translator;
        match &item {
            Item::Records { thread, words }
                if !translator.raw_sites.is_empty()
                    && let Some(ids) = &mut self.ids =>
            {
                return translator.translate(*thread, words, ids, self.out);
            }
            Item::Function(id, function) if function.provider == Provider::Python => {
                translator.interpreters.insert(*id, function.object.clone());
                return Ok(());
            }
            Item::Site(site) if let Some(walk) = site.capture.plan.walk() => {
                let index = site.id.0 as usize;
                let sites = &mut translator.raw_sites;
                sites.resize(sites.len().max(index + 1), None);
                let known = Event::of_label(walk.label).zip(site.function);
                sites[index] = known.map(|(event, interpreter)| RawSite { event, interpreter });
                return Ok(());
            }
            // Raw records that come twice are recognised as such.
            Item::Repeat { site, .. }
                if Translator::raw_site(&translator.raw_sites, *site).is_some() =>
            {
                return Ok(());
            }
            &Item::Inherited { thread, stack_pointer } if stack_pointer & Walk::GATE_MARK != 0 => {
                return match translator.inherit(thread, stack_pointer & !Walk::GATE_MARK) {
                    Some(stack_pointer) => {
                        self.out.accept(Item::Inherited { thread, stack_pointer })
                    }
                    None => Ok(()),
                };
            }
            Item::Named { thread, comm } => {
                translator.threads.entry(*thread).or_default().comm = (*comm).to_owned();
            }
            Item::Lost { thread, .. } if *thread == Thread::UNKNOWN => {
                translator.threads.values_mut().for_each(|it| it.doubtful = it.frames.len());
            }
            Item::Lost { thread, .. } => {
                if let Some(state) = translator.threads.get_mut(thread) {
                    state.doubtful = state.frames.len();
                }
            }
            Item::Ended { thread, .. } => {
                translator.threads.remove(thread);
            }
            _ => {}
        }
        self.out.accept(item)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
