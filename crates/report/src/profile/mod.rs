//! Statistics for each function: collected by a [`Profile`], and printed as a [`Table`].

mod histogram;
mod table;

use std::io;
use std::sync::Arc;

use callscope_model::{Function, Nanos, Summary};
use callscope_tree::{CallId, End, Event, EventKind, PerCall, Sink};
use rustc_hash::FxHashMap;

use self::histogram::Histogram;
pub use self::table::{Column, Table};

/// Stands for the caller of an outermost call.
const NO_CALLER: &str = "(top level)";

/// Which calls are counted, and under which function's name.
pub enum Grouping {
    /// Every call, under its own function.
    Functions,
    /// The calls of the functions that pass a test, under their callers.
    CallersOf(Box<dyn Fn(&Function) -> bool>),
    /// The calls made by the functions that pass a test, under their own functions.
    CalleesOf(Box<dyn Fn(&Function) -> bool>),
}

/// The calls counted under one name. Compiled copies of a function share a row.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Row {
    pub function: Box<str>,
    pub object: Arc<str>,
    pub calls: u64,
    /// A call inside another of the same row adds nothing, so recursion counts once.
    pub total_ns: u64,
    /// The time not spent in traced callees.
    pub self_ns: u64,
    pub p50_ns: u64,
    pub p90_ns: u64,
    pub p99_ns: u64,
    pub max_ns: u64,
    /// An estimate of how much of `total_ns` the probes themselves took.
    pub probe_ns: u64,
}

#[derive(Default)]
struct Tally {
    row: Row,
    durations: Histogram,
    min_ns: u64,
    /// How many probes ran within `total_ns`.
    probes: u64,
    /// The lane that last made one of these calls, and how many it has open.
    lane: u64,
    open: u32,
}

#[derive(Clone, Copy)]
struct Known {
    tally: u32,
    /// It passes the grouping's test.
    chosen: bool,
}

struct OpenCall {
    function: Known,
    counted_in: Option<u32>,
}

/// A sink that adds up calls, in memory that depends only on the number of functions.
pub struct Profile {
    grouping: Grouping,
    /// By function id.
    functions: Vec<Option<Known>>,
    by_name: FxHashMap<(Box<str>, Arc<str>), u32>,
    /// The first is for [`NO_CALLER`].
    tallies: Vec<Tally>,
    /// The open calls of a tally in lanes other than its latest.
    open_elsewhere: FxHashMap<(u32, u64), u32>,
    open: PerCall<OpenCall>,
    probe_cost_ns: u32,
}

impl Profile {
    pub fn new(grouping: Grouping) -> Profile {
        Profile {
            grouping,
            functions: Vec::new(),
            by_name: FxHashMap::default(),
            tallies: vec![Tally::new(NO_CALLER.into(), Arc::default())],
            open_elsewhere: FxHashMap::default(),
            open: PerCall::default(),
            probe_cost_ns: 0,
        }
    }

    pub fn into_rows(self) -> Vec<Row> {
        let finish = |Tally { row, durations, min_ns, probes, .. }| {
            let percentile = |percent| durations.percentile(percent).max(min_ns).min(row.max_ns);
            let probe_ns = (probes.saturating_mul(self.probe_cost_ns.into()) / 2).min(row.total_ns);
            let [p50_ns, p90_ns, p99_ns] = [50, 90, 99].map(percentile);
            Row { p50_ns, p90_ns, p99_ns, probe_ns, ..row }
        };
        self.tallies.into_iter().filter(|tally| tally.row.calls != 0).map(finish).collect()
    }

    #[cold]
    fn learn(&mut self, index: usize, function: &Function) -> Known {
        let key = (function.name.clone(), function.object.clone());
        let tally = *self.by_name.entry(key).or_insert_with_key(|(name, object)| {
            self.tallies.push(Tally::new(name.clone(), object.clone()));
            self.tallies.len() as u32 - 1
        });
        let chosen = match &self.grouping {
            Grouping::Functions => true,
            Grouping::CallersOf(test) | Grouping::CalleesOf(test) => test(function),
        };
        self.functions.resize(self.functions.len().max(index + 1), None);
        *self.functions[index].insert(Known { tally, chosen })
    }

    /// A tally whose `open` counts the calls in `lane`.
    #[inline(always)]
    fn tally_in(&mut self, index: u32, lane: u64) -> &mut Tally {
        if self.tallies[index as usize].lane != lane {
            self.change_lane(index, lane);
        }
        &mut self.tallies[index as usize]
    }

    fn change_lane(&mut self, index: u32, lane: u64) {
        let tally = &mut self.tallies[index as usize];
        if tally.open != 0 {
            self.open_elsewhere.insert((index, tally.lane), tally.open);
        }
        (tally.lane, tally.open) = (lane, self.open_elsewhere.remove(&(index, lane)).unwrap_or(0));
    }

    #[inline(always)]
    fn begin(&mut self, event: &Event<'_>, call: CallId) {
        let index = event.function_id.0 as usize;
        let known = self.functions.get(index).copied().flatten();
        let function = known.unwrap_or_else(|| self.learn(index, event.function));
        let mut caller = || Some(self.open.get_mut(event.parent?)?.function);
        let counted_in = match self.grouping {
            Grouping::Functions => Some(function.tally),
            Grouping::CallersOf(_) => {
                function.chosen.then(|| caller().map_or(0, |known| known.tally))
            }
            Grouping::CalleesOf(_) => caller().filter(|known| known.chosen).map(|_| function.tally),
        };
        self.open.insert(call, OpenCall { function, counted_in });
        if let Some(index) = counted_in {
            let tally = self.tally_in(index, event.lane);
            tally.row.calls += 1;
            tally.open += 1;
        }
    }

    #[inline(always)]
    fn end(&mut self, event: &Event<'_>, end: &End) {
        let Some(index) = self.open.remove(end.call).and_then(|call| call.counted_in) else {
            return;
        };
        let Nanos(duration_ns) = end.duration;
        let tally = self.tally_in(index, event.lane);
        let row = &mut tally.row;
        tally.open -= 1;
        if tally.open == 0 {
            row.total_ns = row.total_ns.saturating_add(duration_ns);
            tally.probes += end.probes;
        }
        row.self_ns = row.self_ns.saturating_add(end.own.0);
        row.max_ns = row.max_ns.max(duration_ns);
        tally.min_ns = tally.min_ns.min(duration_ns);
        tally.durations.add(duration_ns);
    }
}

impl Tally {
    fn new(function: Box<str>, object: Arc<str>) -> Tally {
        Tally {
            row: Row { function, object, ..Row::default() },
            min_ns: u64::MAX,
            ..Tally::default()
        }
    }
}

impl Sink for Profile {
    fn wants_values(&self) -> bool {
        false
    }

    #[inline(always)]
    fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        match &event.kind {
            EventKind::Call(call) => self.begin(event, *call),
            EventKind::End(end) => self.end(event, end),
            EventKind::Hit { .. } => {}
        }
        Ok(())
    }

    fn split(&mut self, lane: u64, calls: &[CallId], new_lane: u64) -> io::Result<()> {
        for call in calls {
            let Some(index) = self.open.get_mut(*call).and_then(|call| call.counted_in) else {
                continue;
            };
            self.tally_in(index, lane).open -= 1;
            self.tally_in(index, new_lane).open += 1;
        }
        Ok(())
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        self.probe_cost_ns = summary.probe_cost.0 as u32;
        Ok(())
    }
}
