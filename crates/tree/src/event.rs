//! Decoded events: the call tree, as outputs see it.

use std::io;
use std::sync::Arc;

use callscope_model::{Function, FunctionId, Summary, Thread, Value};

#[derive(Clone, Debug, PartialEq)]
pub enum EventKind {
    Call,
    Return {
        duration_ns: u64,
        value: Option<Value>,
    },
    /// The frame ended without returning.
    Unwind {
        duration_ns: u64,
    },
    Hit {
        file: Option<Arc<str>>,
        line: Option<u32>,
        inlined: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Event<'a> {
    pub kind: EventKind,
    /// Since the trace started.
    pub time_ns: u64,
    pub thread: Thread,
    pub comm: &'a str,
    /// Unique within the trace. Calls nest properly within a lane: one stack of one thread, a
    /// goroutine or an interrupt context.
    pub lane: u64,
    pub goroutine: Option<u64>,
    pub function_id: FunctionId,
    pub function: &'a Function,
    /// 0 is the outermost call shown.
    pub depth: u32,
    pub args: &'a [(&'a str, Value)],
}

/// Takes the call tree: a printer, a report or an export.
pub trait Sink {
    /// If not, `args` is empty and no return has a value, which is much faster.
    fn wants_values(&self) -> bool {
        true
    }

    /// Comes first. `unix_ns` is the wall-clock time at which the trace started.
    fn start(&mut self, _host: &str, _unix_ns: u64) -> io::Result<()> {
        Ok(())
    }

    fn event(&mut self, event: &Event<'_>) -> io::Result<()>;

    fn lost(&mut self, thread: Thread, comm: &str, time_ns: u64, count: u64) -> io::Result<()>;

    /// The innermost `calls` open calls of `lane` belong to `new_lane` from here on: they have
    /// turned out to be on a stack of their own, or to have ended where records are missing.
    fn split(&mut self, _lane: u64, _calls: usize, _new_lane: u64) -> io::Result<()> {
        Ok(())
    }

    /// Nothing more is ready just now. What is finally written must not depend on these calls.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()>;
}

/// Forwards every method, so that a sink can be boxed or lent.
macro_rules! forward_sink {
    ($pointer:ty) => {
        impl<S: Sink + ?Sized> Sink for $pointer {
            fn wants_values(&self) -> bool {
                (**self).wants_values()
            }

            fn start(&mut self, host: &str, unix_ns: u64) -> io::Result<()> {
                (**self).start(host, unix_ns)
            }

            #[inline(always)]
            fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
                (**self).event(event)
            }

            fn lost(&mut self, thread: Thread, comm: &str, at: u64, count: u64) -> io::Result<()> {
                (**self).lost(thread, comm, at, count)
            }

            fn split(&mut self, lane: u64, calls: usize, new_lane: u64) -> io::Result<()> {
                (**self).split(lane, calls, new_lane)
            }

            fn flush(&mut self) -> io::Result<()> {
                (**self).flush()
            }

            fn finish(&mut self, summary: &Summary) -> io::Result<()> {
                (**self).finish(summary)
            }
        }
    };
}
forward_sink!(Box<S>);
forward_sink!(&mut S);
