//! Reads the counters that stubs keep in place of records, when calls are only counted.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use callscope_model::{
    CallTotals, Consumer, Function, FunctionId, Item, Reason, Refusal, Role, Site, Thread,
};
use rustc_hash::FxHashMap;

use crate::thread::Traced;

/// How often the counters of running threads are read, if that takes little time.
const PERIOD: Duration = Duration::from_millis(50);

/// What a site's counter is to its function's figures.
#[derive(Clone, Copy)]
enum Meaning {
    Calls,
    /// Jumps into a part that the compiler split off, whose entry counts them as calls.
    FalseCalls,
    Hits,
}

#[derive(Clone, Copy, Default)]
struct Figures {
    calls: i64,
    hits: i64,
}

pub struct Counts {
    /// Each site's id, in the order of their definitions.
    sites: Vec<(usize, FunctionId, Meaning)>,
    /// What the stream has been told of each thread.
    reported: FxHashMap<Thread, FxHashMap<FunctionId, Figures>>,
    next_reading: Instant,
}

impl Counts {
    pub fn new() -> Counts {
        Counts { sites: Vec::new(), reported: FxHashMap::default(), next_reading: Instant::now() }
    }

    pub fn define(&mut self, site: &Site) {
        let meaning = match site.role {
            Role::Entry | Role::LibraryCall => Meaning::Calls,
            Role::Loop => Meaning::FalseCalls,
            Role::Hit { .. } => Meaning::Hits,
            _ => return,
        };
        self.sites.extend(site.function.map(|function| (site.id.0 as usize, function, meaning)));
    }

    /// Reports what is new. The threads that have ended must be closed next.
    pub fn report(&mut self, threads: Vec<&mut Traced>, out: &mut dyn Consumer) -> io::Result<()> {
        let start = Instant::now();
        let is_due = start >= self.next_reading;
        for traced in threads {
            if traced.end.is_some() {
                self.report_thread(traced, out)?;
                self.reported.remove(&traced.id());
            } else if is_due {
                self.report_thread(traced, out)?;
            }
        }
        if is_due {
            self.next_reading = start + PERIOD.max(20 * start.elapsed());
        }
        Ok(())
    }

    fn report_thread(&mut self, traced: &mut Traced, out: &mut dyn Consumer) -> io::Result<()> {
        let counters = traced.counters();
        let mut now: FxHashMap<FunctionId, Figures> = FxHashMap::default();
        // A false call is counted before the entry that it leads to. Reading the entries first
        // means that no figure is ever too high.
        for is_second_round in [false, true] {
            for (site, function, meaning) in &self.sites {
                if matches!(meaning, Meaning::FalseCalls) != is_second_round {
                    continue;
                }
                let count = counters.get(*site).map_or(0, |counter| counter.load(Relaxed) as i64);
                if count == 0 {
                    continue;
                }
                let figures = now.entry(*function).or_default();
                match meaning {
                    Meaning::Calls => figures.calls = figures.calls.wrapping_add(count),
                    Meaning::FalseCalls => figures.calls = figures.calls.wrapping_sub(count),
                    Meaning::Hits => figures.hits = figures.hits.wrapping_add(count),
                }
            }
        }
        let thread = traced.id();
        let reported = self.reported.entry(thread).or_default();
        let mut news = Vec::new();
        for (function, now) in now {
            let before = reported.entry(function).or_default();
            let calls = now.calls.saturating_sub(before.calls).max(0);
            let hits = now.hits.saturating_sub(before.hits).max(0);
            before.calls += calls;
            before.hits += hits;
            if calls > 0 || hits > 0 {
                news.push((function, calls as u64, hits as u64));
            }
        }
        if news.is_empty() {
            return Ok(());
        }
        let comm = traced.current_comm();
        for (function, calls, hits) in news {
            let comm = comm.as_str().into();
            out.accept(Item::Totals(&CallTotals {
                function,
                thread,
                comm,
                calls,
                hits,
                durations: None,
            }))?;
        }
        Ok(())
    }
}

/// For a library function that the program may call through a pointer. Such a call is seen only in
/// the callee, where nothing but the open calls tells it from the library's own.
pub fn not_counted(function: &Function) -> Refusal {
    Refusal {
        function: function.name.to_string(),
        object: function.object.to_string(),
        reason: Reason::CallsMayBeMissed,
        message: "its calls through pointers are not counted".to_owned(),
        remedy: "leave out --count, or name it as a probe".to_owned(),
    }
}
