//! Holds back the start of the stream, so that time zero is when the probes go in, and not when
//! callscope began to analyse the target.

use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use callscope_model::{
    Architecture, Consumer, Item, Nanos, Record, Selection, Start, Summary, Thread,
};
use callscope_sys::clock;

use super::{Options, Output};
use crate::rules::Deferred;

enum Held {
    Item(Item<'static>),
    Named(Thread, String),
}

pub struct Opening<O> {
    output: O,
    command: Vec<String>,
    selection: Selection,
    deferred: Deferred,
    has_scheduling: bool,
    /// `None` once the stream has started.
    held: Option<Vec<Held>>,
}

impl<O: Output> Opening<O> {
    pub fn new(output: O, options: &Options) -> Self {
        let command =
            options.command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
        Opening {
            output,
            command,
            selection: options.selection(),
            deferred: options.deferred(),
            has_scheduling: options.sched,
            held: Some(Vec::new()),
        }
    }

    /// Starts the stream at this time, unless it has started.
    fn open(&mut self, time: Nanos) -> io::Result<()> {
        let Some(held) = self.held.take() else { return Ok(()) };
        let unix_now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64);
        let system = rustix::system::uname();
        let out = self.output.consumer();
        out.accept(Item::Start(Arc::new(Start {
            time,
            unix_time: Nanos(unix_now).since(clock::now().since(time)),
            host: system.nodename().to_string_lossy().into_owned(),
            architecture: Architecture::HOST,
            command: self.command.clone(),
            selection: self.selection,
            deferred_triggers: self.deferred.triggers.clone(),
            deferred_probes: self.deferred.probes.clone(),
            has_scheduling: self.has_scheduling,
        })))?;
        held.into_iter().try_for_each(|held| match held {
            Held::Item(item) => out.accept(item),
            Held::Named(thread, comm) => out.accept(Item::Named { thread, comm: &comm }),
        })
    }
}

impl<O: Output> Consumer for Opening<O> {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        let Some(held) = &mut self.held else { return self.output.consumer().accept(item) };
        held.push(match item {
            Item::Named { thread, comm } => Held::Named(thread, comm.to_owned()),
            Item::Object(object) => Held::Item(Item::Object(object)),
            Item::Function(id, function) => Held::Item(Item::Function(id, function)),
            Item::Site(site) => Held::Item(Item::Site(site)),
            Item::Skipped(refusal) => Held::Item(Item::Skipped(refusal)),
            Item::Mapped { pid, object, bias, range } => {
                Held::Item(Item::Mapped { pid, object, bias, range })
            }
            event => {
                let first = if let Item::Records { words, .. } = event {
                    Record::all(words).next()
                } else {
                    None
                };
                self.open(first.map_or_else(clock::now, Record::time))?;
                return self.output.consumer().accept(event);
            }
        });
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.held.is_some() { Ok(()) } else { self.output.consumer().flush() }
    }
}

impl<O: Output> Output for Opening<O> {
    fn consumer(&mut self) -> &mut dyn Consumer {
        self
    }

    /// The definitions take a while to store, which is best done while the target still waits.
    fn begin(&mut self) -> Result<()> {
        Ok(self.open(clock::now())?)
    }

    fn started(&mut self, time_ns: u64) -> Result<()> {
        self.open(Nanos(time_ns))?;
        self.output.started(time_ns)
    }

    fn dump(&mut self) -> Result<()> {
        self.output.dump()
    }

    fn close(self) -> Result<Summary> {
        self.output.close()
    }
}
