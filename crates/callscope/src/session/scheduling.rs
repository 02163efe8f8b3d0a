//! `--sched`: adds the times for which threads were off the CPU to the stream.

use std::io;

use anyhow::{Context, Result};
use callscope_kernel::running_tracepoint_format;
use callscope_model::{Consumer, Item, Summary};
use callscope_sched::{Events, Spans, Waking};
use callscope_sys::clock;

use super::Output;
use crate::say;

const CANNOT: &str = "--sched cannot follow context switches";

/// Follows these processes, or every process if there are none.
pub fn follow(pids: &[u32]) -> Result<Events> {
    let open = |waking| -> io::Result<Events> {
        let mut events = Events::new(waking)?;
        if pids.is_empty() {
            events.follow_all()?;
        }
        pids.iter().try_for_each(|pid| events.follow_process(*pid))?;
        Ok(events)
    };
    if !rustix::process::geteuid().is_root() {
        return open(None).context(CANNOT);
    }
    let why = match waking().and_then(|waking| Ok(open(Some(waking))?)) {
        Ok(events) => return Ok(events),
        Err(why) => why,
    };
    let events = open(None).context(CANNOT)?;
    say(format_args!("warning: --sched will name no wakers: {why:#}"));
    Ok(events)
}

/// Follows these processes too.
pub fn follow_more(events: &mut Events, pids: &[u32]) -> Result<()> {
    pids.iter().try_for_each(|pid| events.follow_process(*pid)).context(CANNOT)
}

fn waking() -> Result<Waking> {
    Waking::new(&running_tracepoint_format("sched", "sched_waking")?).map_err(anyhow::Error::msg)
}

/// An output whose stream gets the spans, if there are any.
pub struct Scheduled<O> {
    pub output: O,
    pub spans: Option<Spans>,
}

impl<O: Output> Consumer for Scheduled<O> {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        match &mut self.spans {
            Some(spans) => spans.pass_on(item, self.output.consumer()),
            None => self.output.consumer().accept(item),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        if let Some(spans) = &mut self.spans {
            spans.catch_up(self.output.consumer())?;
        }
        self.output.consumer().flush()
    }
}

impl<O: Output> Output for Scheduled<O> {
    fn consumer(&mut self) -> &mut dyn Consumer {
        self
    }

    fn begin(&mut self) -> Result<()> {
        self.output.begin()
    }

    fn started(&mut self, time_ns: u64) -> Result<()> {
        self.output.started(time_ns)
    }

    fn dump(&mut self) -> Result<()> {
        if let Some(spans) = &mut self.spans {
            spans.pass_on_blocked(clock::now(), self.output.consumer())?;
        }
        self.output.dump()
    }

    fn close(self) -> Result<Summary> {
        self.output.close()
    }
}
