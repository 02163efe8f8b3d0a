//! Turns raw records into a call tree with decoded values.
//!
//! Internal to callscope: no stable API.

use std::io;

use callscope_model::{Consumer, Item, Sink, Summary};

/// What a reader of the trace leaves out, on top of the trace's own selection.
#[derive(Clone, Debug, Default)]
pub struct Filter {}

/// Builds the call tree of a stream, and hands it to a sink.
pub struct Builder<S> {
    sink: S,
}

impl<S: Sink> Builder<S> {
    pub fn new(sink: S, _filter: Filter) -> Self {
        Builder { sink }
    }

    /// Ends the calls that are still open, and finishes the sink.
    pub fn finish(mut self) -> io::Result<Summary> {
        let summary = Summary::default();
        self.sink.finish(&summary)?;
        Ok(summary)
    }
}

impl<S: Sink> Consumer for Builder<S> {
    fn accept(&mut self, _item: Item<'_>) -> io::Result<()> {
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}
