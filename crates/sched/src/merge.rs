//! Joins a thread's switches into spans, and puts each among that thread's records by its time.

use std::collections::VecDeque;
use std::io;

use callscope_model::{
    Consumer, Ids, Item, Nanos, Record, SiteId, Span, Thread, ThreadState, Waker,
};
use callscope_sys::{clock, procfs};
use rustc_hash::FxHashMap;

use crate::Events;
use crate::events::{Change, Event};

/// A span waits at least this long for the records that came before it.
const PATIENCE: Nanos = Nanos(50_000_000);
/// A thread has no more spans waiting than this. Any others are lost, and counted.
const MAX_WAITING: usize = 1 << 18;

#[derive(Default)]
struct Followed {
    /// Known once it has written a record. Until then it is inside no call, and its spans are dropped.
    thread: Option<Thread>,
    /// The time of the last record that was passed on.
    latest: Nanos,
    /// Oldest first.
    ended: VecDeque<Span>,
    /// The span that it is in. Its end means nothing yet.
    current: Option<Span>,
}

impl Followed {
    /// Passes on the spans that came before `time`, which is the next record's.
    ///
    /// Records and switches are timed by different clocks. So a span is placed by its middle, and
    /// then trimmed to lie between its neighbours.
    fn pass_on_before(
        &mut self,
        time: Nanos,
        site: SiteId,
        out: &mut dyn Consumer,
    ) -> io::Result<()> {
        while let Some(mut span) = self.ended.pop_front_if(|span| middle_of(span) < time) {
            span.start = span.start.max(self.latest);
            span.end = span.end.min(time);
            if let Some(thread) = self.thread
                && span.start < span.end
            {
                self.latest = span.end;
                out.accept(Item::Records { thread, words: &span.to_words(site) })?;
            }
        }
        Ok(())
    }

    /// Ends the current span at `time`. What is left of it is a span of its own.
    fn cut_at(&mut self, time: Nanos) {
        if let Some(current) = self.current.as_mut().filter(|current| current.start < time) {
            self.ended.push_back(Span { end: time, ..current.clone() });
            current.start = time;
        }
    }
}

fn middle_of(span: &Span) -> Nanos {
    span.start + Nanos(span.duration().0 / 2)
}

/// Adds the spans of a trace's threads to its stream.
pub struct Spans {
    events: Events,
    site: SiteId,
    /// By thread id.
    threads: FxHashMap<u32, Followed>,
    /// Every event up to this time has been applied.
    read_until: Nanos,
    /// When the stream was idle, a while ago.
    idle_at: Nanos,
    /// The names of the threads that have woken others since then.
    names: FxHashMap<u32, String>,
}

impl Spans {
    /// Defines the site that spans will have.
    pub fn new(events: Events, ids: &mut Ids, out: &mut dyn Consumer) -> io::Result<Spans> {
        let site = ids.site();
        out.accept(Item::Site(Span::site(site).into()))?;
        let threads = FxHashMap::default();
        let names = FxHashMap::default();
        Ok(Spans { events, site, threads, read_until: Nanos(0), idle_at: Nanos(0), names })
    }

    /// Passes on an item of the stream, and the spans that belong before it or within it.
    pub fn pass_on(&mut self, item: Item<'_>, out: &mut dyn Consumer) -> io::Result<()> {
        match item {
            Item::Records { thread, words } => return self.pass_on_records(thread, words, out),
            Item::Ended { thread, time, .. } => {
                self.read(time, out)?;
                if let Some(followed) = self.threads.get_mut(&thread.tid) {
                    followed.cut_at(time);
                    followed.pass_on_before(time, self.site, out)?;
                    followed.thread = None;
                }
            }
            Item::Finish(ref finish) => self.pass_on_all(finish.time, out)?,
            _ => {}
        }
        out.accept(item)
    }

    /// For a dump, which shows open calls as lasting until `now`: passes on the spans of the threads
    /// that have been off the CPU for a while. Others may have written records that are still to come.
    pub fn pass_on_blocked(&mut self, now: Nanos, out: &mut dyn Consumer) -> io::Result<()> {
        self.read(now, out)?;
        for followed in self.threads.values_mut() {
            if followed.current.as_ref().is_some_and(|span| span.start + PATIENCE < now) {
                followed.cut_at(now);
                followed.pass_on_before(now, self.site, out)?;
            }
        }
        Ok(())
    }

    /// Passes on the spans up to `time`, with the part so far of those that have not ended.
    fn pass_on_all(&mut self, time: Nanos, out: &mut dyn Consumer) -> io::Result<()> {
        self.read(time, out)?;
        for followed in self.threads.values_mut() {
            followed.cut_at(time);
            followed.pass_on_before(time, self.site, out)?;
        }
        Ok(())
    }

    /// Call when the engines have nothing more. It passes on the spans that no record has followed.
    pub fn catch_up(&mut self, out: &mut dyn Consumer) -> io::Result<()> {
        let now = clock::now();
        self.read(now, out)?;
        if now < self.idle_at + PATIENCE {
            return Ok(());
        }
        // The engines have been read since then, so no older record is to come.
        let settled = std::mem::replace(&mut self.idle_at, now);
        for followed in self.threads.values_mut() {
            let count = followed.ended.partition_point(|span| span.end <= settled);
            if let Some(last) = followed.ended.get(count.wrapping_sub(1)) {
                followed.pass_on_before(last.end, self.site, out)?;
            }
        }
        self.threads.retain(|_, followed| {
            let is_recent = followed.current.as_ref().is_some_and(|span| span.start > settled);
            followed.thread.is_some() || !followed.ended.is_empty() || is_recent
        });
        self.names.clear();
        Ok(())
    }

    fn pass_on_records(
        &mut self,
        thread: Thread,
        mut words: &[u64],
        out: &mut dyn Consumer,
    ) -> io::Result<()> {
        let Some(last) = Record::all(words).last() else { return Ok(()) };
        self.read(last.time(), out)?;
        let followed = self.threads.entry(thread.tid).or_default();
        while let Some((first, _)) = Record::split(words) {
            followed.pass_on_before(first.time(), self.site, out)?;
            followed.thread = Some(thread);
            let until = followed.ended.front().map_or(Nanos(u64::MAX), middle_of);
            let mut length = 0;
            for record in Record::all(words).take_while(|record| record.time() <= until) {
                length += record.words().len();
                followed.latest = followed.latest.max(record.time());
            }
            let (run, rest) = words.split_at(length);
            out.accept(Item::Records { thread, words: run })?;
            words = rest;
        }
        Ok(())
    }

    /// Makes sure that the events up to `time` have been applied.
    fn read(&mut self, time: Nanos, out: &mut dyn Consumer) -> io::Result<()> {
        if time + Nanos(1000) < self.read_until {
            return Ok(());
        }
        self.read_until = clock::now();
        let events = self.events.take_until(self.read_until);
        let count = std::mem::take(&mut self.events.lost);
        if count == 0 {
            events.into_iter().for_each(|event| self.apply(event));
            return Ok(());
        }
        // A switch that is missing would make one long span of two short ones.
        self.threads.values_mut().for_each(|followed| followed.current = None);
        let count = count + events.len() as u64;
        out.accept(Item::Lost { thread: Thread::UNKNOWN, time: self.read_until, count })
    }

    fn apply(&mut self, Event { time, tid, change }: Event) {
        match change {
            // The idle tasks all have the id 0, as do those of other pid namespaces.
            Change::Left(_) if tid == 0 => {}
            Change::Left(state) => {
                let span = Span { start: time, end: time, state, waker: None };
                self.threads.entry(tid).or_default().current = Some(span);
            }
            Change::Woken(mut waker) => {
                let current = self.threads.get_mut(&tid).and_then(|it| it.current.as_mut());
                let Some(span) = current.filter(|it| it.state == ThreadState::Blocked) else {
                    return;
                };
                if let Waker::Thread(Thread { tid, .. }, comm) = &mut waker {
                    let read = || procfs::comm(*tid).unwrap_or_default();
                    comm.clone_from(self.names.entry(*tid).or_insert_with(read));
                }
                span.waker.get_or_insert(waker);
            }
            Change::CameBack => {
                let Some(followed) = self.threads.get_mut(&tid) else { return };
                let Some(span) = followed.current.take() else { return };
                if followed.ended.len() < MAX_WAITING {
                    followed.ended.push_back(Span { end: time, ..span });
                } else {
                    self.events.lost += 1;
                }
            }
        }
    }
}
