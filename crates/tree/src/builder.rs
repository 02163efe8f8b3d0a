//! Takes a stream's items to the stage that deals with each.

use std::io;

use crate::Sink;
use callscope_arch::Registers;
use callscope_model::{Consumer, Item, Reason, Summary};

use crate::definitions::Definitions;
use crate::filter::Filter;
use crate::nesting::Nesting;
use crate::selection::Selector;

/// Builds the call tree of a stream, and hands it to a sink.
pub struct Builder<S> {
    definitions: Definitions,
    nesting: Nesting<S>,
    summary: Summary,
}

impl<S: Sink> Builder<S> {
    pub fn new(sink: S, filter: Filter) -> Self {
        let nesting = Nesting::new(Selector::new(sink, filter));
        Builder { definitions: Definitions::default(), nesting, summary: Summary::default() }
    }

    /// Ends the calls that are still open, and finishes the sink.
    pub fn finish(mut self) -> io::Result<Summary> {
        self.nesting.end_all()?;
        let emitter = &mut self.nesting.selector.emitter;
        let summary = Summary { calls: emitter.calls, lost: self.nesting.lost, ..self.summary };
        emitter.sink.finish(&summary)?;
        Ok(summary)
    }
}

impl<S: Sink> Consumer for Builder<S> {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        let Builder { definitions, nesting, summary } = self;
        let selector = &mut nesting.selector;
        match item {
            Item::Start(start) => {
                selector.start(start.time.0, start.selection);
                selector.emitter.registers = Registers::of(start.architecture);
                selector.emitter.sink.start(&start.host, start.unix_time.0)?;
            }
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
            Item::Named { thread, comm } => nesting.rename(thread, comm),
            Item::Records { thread, words } => nesting.read(thread, words, definitions)?,
            Item::Repeat { thread, site, stack_pointer } => {
                if let Some(known) = definitions.site(site) {
                    nesting.expect_repeat(thread, &known.site, stack_pointer);
                }
            }
            Item::Inherited { thread, stack_pointer } => nesting.inherit(thread, stack_pointer),
            Item::Lost { thread, time, count } => nesting.lose(thread, time.0, count)?,
            Item::Open { thread, words } => nesting.reopen(thread, words, definitions)?,
            Item::Ended { thread, time } => nesting.end_thread(thread, time.0)?,
            Item::Skipped(refusal) => {
                if refusal.reason == Reason::ExitNotObserved {
                    selector.partly_observed.insert(refusal.function.as_str().into());
                }
                summary.skipped.push(refusal);
            }
            Item::Finish(finish) => {
                nesting.latest_ns = nesting.latest_ns.max(finish.time.0);
                summary.probed = finish.probed;
                summary.probe_cost = finish.probe_cost;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.nesting.selector.emitter.sink.flush()
    }
}
