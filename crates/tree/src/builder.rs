//! Takes a stream's items to the stage that deals with each.

use std::io;

use callscope_model::{Cause, Consumer, Item, Milestone, Nanos, ProbeCost, Reason, Summary};

use crate::Sink;
use crate::definitions::Definitions;
use crate::filter::Filter;
use crate::nesting::Nesting;
use crate::selection::Selector;

/// Each takes memory, and only a forged stream has more.
const MAX_THREADS: usize = 1 << 18;

/// Builds the call tree of a stream, and hands it to a sink.
pub struct Builder<S> {
    definitions: Definitions,
    nesting: Nesting<Selector<S>>,
    summary: Summary,
    fast_paths: bool,
}

impl<S: Sink> Builder<S> {
    /// Shows what passes both `filter` and the stream's own selection.
    pub fn new(sink: S, filter: Filter) -> Self {
        Builder {
            definitions: Definitions::default(),
            nesting: Nesting::new(Selector::new(sink, filter)),
            summary: Summary::default(),
            fast_paths: true,
        }
    }

    /// Sends every record the general way. The events must be the same, which tests check.
    #[must_use]
    pub fn without_fast_paths(self) -> Self {
        Builder { fast_paths: false, ..self }
    }

    /// The sink, for one that collects events to be taken out between items.
    pub fn sink(&mut self) -> &mut S {
        &mut self.nesting.listener.emitter.sink
    }

    /// Says that every record up to `time` has been given. Calls that are still open, and have by
    /// then lasted long enough to be shown, need not wait for their thread's next record.
    pub fn catch_up(&mut self, time: Nanos) -> io::Result<()> {
        self.nesting.listener.release_all(time)
    }

    /// Ends the calls that are still open, and finishes the sink.
    pub fn finish(self) -> io::Result<Summary> {
        Ok(self.finish_with_sink()?.1)
    }

    /// As [`Builder::finish`], and gives the sink back.
    pub fn finish_with_sink(mut self) -> io::Result<(S, Summary)> {
        self.nesting.end_all()?;
        let lost = self.nesting.lost.saturating_add(self.nesting.listener.dropped);
        let emitter = &mut self.nesting.listener.emitter;
        let summary = Summary { calls: emitter.calls, lost, ..self.summary };
        emitter.sink.finish(&summary)?;
        Ok((self.nesting.listener.emitter.sink, summary))
    }
}

impl<S: Sink> Consumer for Builder<S> {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        let Builder { definitions, nesting, summary, fast_paths } = self;
        let selector = &mut nesting.listener;
        match item {
            Item::Start(start) => selector.start(&start)?,
            Item::Object(object) => selector.emitter.symbols.add_object(object),
            Item::Function(id, function) => {
                // This stands if the stream is cut off before it says how many there were.
                summary.probed += 1;
                definitions.add_function(id, function, &selector.filter);
            }
            Item::Site(site) => definitions.add_site(&site),
            Item::Mapped { pid, object, bias, range } => {
                selector.emitter.symbols.map(pid, object, bias, range);
            }
            Item::Records { thread, words } if *fast_paths => {
                nesting.read_quickly(thread, words, definitions)?;
            }
            Item::Skipped(refusal) => {
                if refusal.reason == Reason::ExitNotObserved {
                    selector.partly_observed.insert(refusal.function.as_str().into());
                }
                summary.skipped.push(refusal.clone());
                nesting.accept(Item::Skipped(refusal), definitions)?;
            }
            Item::Crashed(crash) => summary.crashes.push(crash),
            Item::Finish(finish) => {
                nesting.latest = nesting.latest.max(finish.time);
                summary.probed = finish.probed;
                summary.probe_cost =
                    ProbeCost { call: finish.probe_cost, reading: finish.reading_cost };
                summary.exit = finish.exit;
                nesting.last_cause = if finish.is_dump { Cause::Dump } else { Cause::Detach };
            }
            Item::Milestone { thread, time, milestone } => {
                if let Milestone::Exit { is_command: true, .. } = milestone {
                    summary.command_pid = Some(thread.pid);
                }
                let (owner, slot) = nesting.whereabouts(thread);
                nesting.listener.add_milestone(owner, slot, time, milestone)?;
            }
            of_thread => nesting.accept(of_thread, definitions)?,
        }
        if nesting.thread_count() > MAX_THREADS {
            let why = format!("the trace has more than {MAX_THREADS} threads alive at once");
            return Err(io::Error::other(why));
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink().flush()
    }
}
